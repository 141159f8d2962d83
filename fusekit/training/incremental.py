"""Repeats the stages of `train` on changing labels, without reloading encoders or re-encoding pages."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusekit.core.config.resolve import Config
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.tasks import Answer
from fusekit.core.options import create
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Dataset, Record
from fusekit.core.storage.cache import compute_digest
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.reader import PAGE_OPENING, InputReader
from fusekit.inference.backends.torch_branch import TorchBranch, build_branches
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.encoding import EncodedDocument, encode_documents, open_documents
from fusekit.inference.postprocessing import format_branch_subset
from fusekit.models.device import Hardware
from fusekit.training.branch_inputs import match_branch_inputs
from fusekit.training.feature_extraction import extract_features, set_up_pretrained_branches
from fusekit.training.feature_store import FeatureStore
from fusekit.training.fitting import fit_calibrated_head
from fusekit.training.objective import fit_adapters
from fusekit.training.plan import TrainingPlan, fit_task
from fusekit.training.scoring import score_rows
from fusekit.training.solvers.design_matrix import DesignMatrix
from fusekit.training.solvers.ridge import RidgeSolver
from fusekit.training.unlabelled import UNLABELLED
from fusekit.training.zero_shot import compute_zero_shot_prior

PREDICT_SPLIT = "predict"
"""The value of `Sample.split` for a sample that is encoded and scored, but that nothing is fitted on."""


@dataclass(frozen=True)
class ExtractedFeatures:
    """Features that several fits can share.

    Attributes:
        plan: The plan that `store` was extracted for.
        encoder_key: A hash of all that the encoders' fitted states depend on.
        unreadable: The identities of the samples that were requested, but are not in `store`.
    """

    plan: TrainingPlan
    store: FeatureStore
    encoder_key: str
    unreadable: frozenset[str]

    def is_current(self, plan: TrainingPlan) -> bool:
        """Return whether these features equal those that `train` would extract for `plan`."""
        identities = {sample.identity for sample in self.store.samples} | self.unreadable
        has_samples = identities.issuperset(sample.identity for sample in plan.samples)
        return has_samples and self.encoder_key == _compute_encoder_key(plan)


class IncrementalFit(NamedTuple):
    """A fitted model's classes, abstention threshold, and answers by sample identity."""

    labels: Sequence[str]
    threshold: float
    answers: dict[str, Answer]


class IncrementalTrainer:
    """Holds the pretrained encoders of `config` in memory, with every branch frozen.

    Args:
        dataset: Its input kinds determine which branches apply.
    """

    def __init__(self, config: Config, dataset: Dataset, *, allow_remote: bool = False) -> None:
        config = match_branch_inputs(config, dataset, [])[0]
        frozen = {name: replace(branch, frozen=True) for name, branch in config.branches.items()}
        self._config, self._dataset = replace(config, branches=frozen), dataset
        self._hardware = Hardware.select_device(config.settings.train.device, "float32")
        self._branches = build_branches(self._config, self._hardware)
        input_specs = [branch.input_spec for branch in self._branches]
        self._reader = InputReader(
            input_specs, config.ocr, config.settings.documents, cache=True, allow_remote=allow_remote
        )
        self._pretrained = set_up_pretrained_branches(self._branches, config.settings.train.seed)
        self._shared_branches = {_get_branch_key(branch): branch for branch in self._pretrained}
        self._encoded_identities: set[str] = set()
        self._present_branches: set[str] = set()

    def map_documents[T](
        self, records: Sequence[Record], function: Callable[[EncodedDocument], T]
    ) -> Iterator[T]:
        """Cache the OCR text and pretrained encodings of `records`, and yield `function` of each in order."""

        def process_record(record: Record) -> T:
            with open_documents(self._reader, [record]) as [document]:
                document.preprocess_pages(self._pretrained)
                encode_documents(self._reader, [document], self._pretrained)
                with document.capture_input_error():
                    for branch in self._branches:
                        keys = [page.get_input_key(branch.input_spec) for page in document.pages]
                        if any(keys):
                            self._present_branches.add(branch.name)
                return function(document)

        return map_parallel(process_record, records, self._reader.get_thread_count(records))

    def supports_zero_shot(self, classes: Sequence[str]) -> bool:
        """Return whether an encoder can classify by the names in `classes`."""
        return any(
            compute_zero_shot_prior(
                branch, classes, np.ones((1, branch.width)), np.array([True]), self._reader.cache
            )
            for branch in self._pretrained
        )

    def extract_features(
        self,
        samples: Sequence[Sample],
        plan: TrainingPlan | None = None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> ExtractedFeatures | None:
        """Encode `samples` and the samples of `plan`. Return `None` if there are none, or if cancelled.

        Args:
            samples: Their records have been through `map_documents`, or are otherwise in the cache.
            plan: Encoders are fitted on its fitting splits or, without it, on all `samples`.
        """
        self._encoded_identities.update(sample.identity for sample in samples)
        if not (plan := plan or self._create_unlabelled_plan(samples)).samples:
            return None
        # Uncached OCR can take hours, and `extract_features` cannot be interrupted.
        uncached = [sample for sample in plan.samples if sample.identity not in self._encoded_identities]
        for sample, _ in zip(
            uncached, self.map_documents([sample.record for sample in uncached], id), strict=True
        ):
            self._encoded_identities.add(sample.identity)
            if is_cancelled():
                return None
        if is_cancelled():
            return None
        branches = [self._get_shared_branch(branch) for branch in plan.branches]
        requested = _append_samples(plan.samples, samples)
        extracted_plan, store = extract_features(replace(plan, branches=branches, samples=requested))
        unreadable = {sample.identity for sample in requested} - {sample.identity for sample in store.samples}
        return ExtractedFeatures(extracted_plan, store, _compute_encoder_key(plan), frozenset(unreadable))

    def _get_shared_branch(self, branch: TorchBranch) -> TorchBranch:
        if branch.encoder.needs_data:  # A fit in another thread may be using the previous state.
            return TorchBranch(branch.name, branch.config, branch.hardware, self._config.fusion)
        return self._shared_branches.setdefault(_get_branch_key(branch), branch)

    def _create_unlabelled_plan(self, samples: Sequence[Sample]) -> TrainingPlan:
        task = create("tasks", "classification")
        task_state = fit_task(task, ["a", "b"])  # The head is never fitted, but a model requires one.
        distinct = {sample.identity: replace(sample, split=UNLABELLED) for sample in samples}
        return TrainingPlan(
            config=self._config,
            dataset=self._dataset,
            samples=list(distinct.values()),
            unreadable={},
            notes=[],
            branches=[branch for branch in self._branches if branch.name in self._present_branches],
            reader=self._reader,
            task=task,
            task_state=task_state,
            solver=RidgeSolver,
            trains_on_all=False,
        )

    def compute_embeddings(self, features: ExtractedFeatures) -> dict[str, np.ndarray]:
        """Return, by sample identity, the mean row of the design matrix, with equal weight per branch."""
        plan, store = features.plan, features.store
        model, rows = (
            TorchNetwork(plan.config, plan.branches, plan.task),
            np.arange(len(store.sample_indices)),
        )
        fit_adapters(model.top, store, rows)
        design = DesignMatrix.from_features(model, store, rows)
        weights = {branch.name: 1.0 for branch in plan.branches if branch.input_spec != PAGE_OPENING}
        scales = np.sqrt(design.compute_inverse_penalties(weights, 1.0))[:-1]
        pages = np.split(design.rows[:, :-1], np.flatnonzero(np.diff(store.sample_indices)) + 1)
        return {
            sample.identity: (rows.mean(0) * scales)[scales > 0].astype(np.float32)
            for sample, rows in zip(store.samples, pages, strict=True)
        }

    def fit(self, plan: TrainingPlan, features: ExtractedFeatures) -> IncrementalFit:
        """Fit and calibrate the head of `plan`, and score all samples of `features`.

        The result equals that of `train` if `features.is_current(plan)`. Otherwise it approximates it, from
        the samples that `features` has. The answers of labelled samples are out-of-fold.
        """
        branches = features.plan.branches
        if list(map(_get_branch_key, branches)) != list(map(_get_branch_key, plan.branches)):
            raise FusekitError("plan.branches differ from those of features. Extract the features again.")
        identities = {sample.identity for sample in features.store.samples}
        samples = [sample for sample in plan.samples if sample.identity in identities]
        if len(samples) < len(plan.samples):
            plan = plan.with_samples(samples)
        store = _select_samples(features.store, _append_samples(samples, features.store.samples))
        head = fit_calibrated_head(replace(plan, branches=branches, samples=store.samples), store)
        names = list(head.model.branches)
        answers: dict[str, Answer] = {}
        rows = np.arange(len(store.sample_indices))
        all_scores = score_rows(head.model, plan.task, store, rows, {format_branch_subset(names): names})
        for scores in filter(None, (all_scores, head.out_of_fold)):
            scored_ids = [store.samples[index].identity for index in scores.sample_indices]
            answers.update(zip(scored_ids, scores.compute_answers(head.postprocessor, names), strict=True))
        return IncrementalFit(plan.task.outputs, head.threshold, answers)


def _get_branch_key(branch: TorchBranch) -> str:
    return compute_digest(branch.name, branch.config.to_dict())


def _compute_encoder_key(plan: TrainingPlan) -> str:
    fitting = [sample.identity for sample in plan.samples if sample.split in plan.solver.fitting_splits]
    needs_data = any(branch.encoder.needs_data for branch in plan.branches)
    return compute_digest(list(map(_get_branch_key, plan.branches)), sorted(fitting) if needs_data else None)


def _append_samples(samples: Sequence[Sample], candidates: Sequence[Sample]) -> list[Sample]:
    """Return `samples`, followed by the distinct `candidates` that are not among them, in `PREDICT_SPLIT`."""
    identities = {sample.identity for sample in samples}
    additions = {sample.identity: sample for sample in candidates if sample.identity not in identities}
    return [
        *samples,
        *(
            replace(sample, split=PREDICT_SPLIT, record=replace(sample.record, label=None))
            for sample in additions.values()
        ),
    ]


def _select_samples(store: FeatureStore, samples: list[Sample]) -> FeatureStore:
    """Return a store with the rows of `samples`, which are matched by identity, in their order."""
    ranges = np.split(np.arange(len(store.sample_indices)), np.flatnonzero(np.diff(store.sample_indices)) + 1)
    rows_by_identity = {sample.identity: rows for sample, rows in zip(store.samples, ranges, strict=True)}
    selected = [rows_by_identity[sample.identity] for sample in samples]
    rows, branch_features = np.concatenate(selected), {}
    for name, stored in store.branch_features.items():
        branch_features[name] = subset = copy(stored)
        subset.present, subset.encodings = stored.present[rows], stored.encodings[rows]
    return replace(
        store,
        samples=samples,
        sample_indices=np.repeat(np.arange(len(samples)), list(map(len, selected))),
        page_indices=store.page_indices[rows],
        branch_features=branch_features,
    )
