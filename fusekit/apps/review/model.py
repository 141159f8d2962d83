"""Fits, in memory, the model that finalising the review would save.

`fusekit.training` is imported lazily: it imports torch, and the page must start without that delay.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusekit.apps.review.active_learning import reduce_dimensions
from fusekit.apps.review.document_info import DocumentInfo, read_documents
from fusekit.apps.review.documents import ReviewSnapshot
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.suggestion_snapshot import MAX_GROUPED_DOCUMENTS, ReviewPredictions
from fusekit.apps.review.training_job import TrainingJob, create_training_job, find_missing_classes
from fusekit.core.config.resolve import Config, build_layers, load_config, resolve_config
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import Dataset, Record
from fusekit.data.deduplication.duplicates import Sample
from fusekit.inference.classifier import Classifier

if TYPE_CHECKING:
    from fusekit.training.datasets import ConfigLike
    from fusekit.training.incremental import ExtractedFeatures, IncrementalTrainer
    from fusekit.training.plan import TrainingPlan

MAX_UNREVIEWED_DOCUMENTS = MAX_GROUPED_DOCUMENTS + 500
"""Features cover more documents than are grouped, so that one action does not require a new extraction."""


@dataclass(frozen=True)
class ReviewFeatures:
    """The features of the documents that had been read at one time.

    Attributes:
        embeddings: A unit vector per document id, for clustering.
        extracted: `None` while a review that starts from a run has no labels.
    """

    embeddings: dict[str, np.ndarray]
    extracted: "ExtractedFeatures | None"


class TrainingSettings(NamedTuple):
    """A review's config, as the argument `source` of `train` and resolved.

    Attributes:
        probe_overrides: They replace gradient descent, which is too slow to refit, with frozen encoders.
    """

    source: "ConfigLike"
    config: Config
    solver_name: str
    probe_overrides: dict[str, Any]


class ReviewModel:
    """Applies the stages of `train` to snapshots of a review that may start from `classifier`."""

    def __init__(
        self, snapshot: ReviewSnapshot, options: ReviewOptions, classifier: Classifier | None
    ) -> None:
        self._root, self._options, self._classifier = snapshot.root, options, classifier
        records = [document.record for document in snapshot.documents.values()]
        input_kinds: Any = {name: name for record in records for name in record.inputs}
        self._dataset = Dataset(records, input_kinds)
        self._settings: TrainingSettings | None = None
        self._trainer: IncrementalTrainer | None = None
        self._trainer_lock = threading.Lock()
        if options.config is not None:
            load_config(options.config)  # Raises a config error before the server starts.

    def get_settings(self) -> TrainingSettings:
        """Return the config that `train` selects for the sorted directory."""
        if self._settings:
            return self._settings
        from fusekit.training.datasets import select_config
        from fusekit.training.solvers.selection import select_solver

        selected = select_config(self._options.config, self._root)
        layers = build_layers(None) if selected is None else selected
        config = resolve_config(build_layers(layers))
        solver_name = select_solver(config, config.task.build()).name
        frozen = {f"branches.{name}.frozen": True for name in config.branches}
        probe_overrides = {"train.optimizer": "auto", **frozen} if solver_name == "gradient" else {}
        settings = TrainingSettings(layers, config, solver_name, probe_overrides)
        if (
            selected is not None or not self._classifier
        ):  # The log names a starting run after the first action.
            self._settings = settings
        return settings

    def _get_trainer(self) -> "IncrementalTrainer":
        from fusekit.training.incremental import IncrementalTrainer

        with self._trainer_lock:
            if self._trainer is None:
                settings = self.get_settings()
                config = resolve_config(build_layers(settings.source, settings.probe_overrides))
                self._trainer = IncrementalTrainer(
                    config, self._dataset, allow_remote=self._options.allow_remote
                )
            return self._trainer

    def read_records(self, records: Sequence[Record]) -> Iterator[DocumentInfo | InputError]:
        return read_documents(self._classifier or self._get_trainer(), self._dataset, records)

    def create_job(self, snapshot: ReviewSnapshot, unusable_ids: Collection[str]) -> TrainingJob | None:
        """Return the arguments of `train` for `snapshot`, or `None` if there is nothing to train on."""
        labels = snapshot.reviewed_labels
        if self._classifier and not labels:
            return None
        use_class_names = (
            not (self._classifier or labels.issuperset(snapshot.classes))
            and len(snapshot.classes) > 1
            and self._get_trainer().supports_zero_shot(sorted(snapshot.classes))
        )
        settings = self.get_settings()
        job = create_training_job(
            snapshot,
            unusable_ids,
            settings.config.settings.data,
            supports_unlabelled=settings.solver_name == "ridge",
            use_class_names=use_class_names,
        )
        return job if self._classifier or len(labels) + len(job.overrides["data.classes"]) > 1 else None

    def create_plan(
        self, snapshot: ReviewSnapshot, infos: Mapping[str, DocumentInfo], unusable_ids: Collection[str]
    ) -> "TrainingPlan | None":
        """Return the training plan for `snapshot`. Unlabelled documents are left out until they are read."""
        if (job := self.create_job(snapshot, unusable_ids)) is None:
            return None
        unlabelled = None
        if job.overrides["data.unlabelled"] and snapshot.documents.keys() - infos.keys() - set(unusable_ids):
            samples = _select_samples(snapshot, infos, MAX_UNREVIEWED_DOCUMENTS)
            records = [
                sample.record for key, sample in samples.items() if not snapshot.documents[key].is_reviewed
            ]
            unlabelled = replace(self._dataset, records=records)
        from fusekit.training.plan import create_plan

        settings = self.get_settings()
        overrides = job.overrides | settings.probe_overrides
        return create_plan(
            settings.source,
            job.data,
            overrides,
            allow_remote=self._options.allow_remote,
            unlabelled=unlabelled,
        )

    def extract_features(
        self,
        snapshot: ReviewSnapshot,
        infos: Mapping[str, DocumentInfo],
        plan: "TrainingPlan | None",
        is_cancelled: Callable[[], bool],
    ) -> ReviewFeatures | None:
        """Extract features for `plan` and the documents in `infos`. Return `None` if there are none."""
        if not (samples := _select_samples(snapshot, infos, MAX_UNREVIEWED_DOCUMENTS)):
            return None
        extracted, rows = None, {key: scores.embedding for key in samples if (scores := infos[key].scores)}
        if plan or not self._classifier:
            trainer = self._get_trainer()
            if (extracted := trainer.extract_features(list(samples.values()), plan, is_cancelled)) is None:
                return None
            if not self._classifier:
                by_identity = trainer.compute_embeddings(extracted)
                rows = {
                    key: by_identity[sample.identity]
                    for key, sample in samples.items()
                    if sample.identity in by_identity
                }
        if not rows:
            return None
        return ReviewFeatures(
            dict(zip(rows, reduce_dimensions(np.stack([*rows.values()])), strict=True)), extracted
        )

    def predict_documents(
        self,
        snapshot: ReviewSnapshot,
        infos: Mapping[str, DocumentInfo],
        plan: "TrainingPlan | None",
        features: ReviewFeatures,
    ) -> ReviewPredictions | None:
        """Return the predictions of the model that would file the documents if the review ended now."""
        fit = None
        if plan and features.extracted:
            # Outdated features may lack the samples that a fit requires.
            with suppress(*() if features.extracted.is_current(plan) else (FusekitError,)):
                fit = self._get_trainer().fit(plan, features.extracted)
        by_identity = fit.answers if fit else {}
        answers = {
            key: by_identity[info.sample.identity]
            for key, info in infos.items()
            if info.sample.identity in by_identity
        }
        classifier = self._classifier
        if fit and not (
            classifier and find_missing_classes(fit.labels, classifier.labels, snapshot.class_renames)
        ):
            return ReviewPredictions(
                answers, fit.threshold, is_probe=bool(self.get_settings().probe_overrides)
            )
        if not classifier:
            return None
        answers = {key: info.scores.answer for key, info in infos.items() if info.scores}
        trained_ids = frozenset(key for key, info in infos.items() if info.is_training_sample)
        return ReviewPredictions(answers, classifier.threshold, trained_ids)


def needs_extraction(
    features: ReviewFeatures,
    snapshot: ReviewSnapshot,
    infos: Mapping[str, DocumentInfo],
    plan: "TrainingPlan | None",
) -> bool:
    """Return whether `features` lack a document, or differ from those that `train` extracts for `plan`."""
    if plan and not (features.extracted and features.extracted.is_current(plan)):
        return True
    return not _select_samples(snapshot, infos, MAX_GROUPED_DOCUMENTS).keys() <= features.embeddings.keys()


def _select_samples(
    snapshot: ReviewSnapshot, infos: Mapping[str, DocumentInfo], limit: int
) -> dict[str, Sample]:
    """Return by id the reviewed documents in `infos` and the first `limit` others, with current paths."""
    documents = [document for key, document in snapshot.documents.items() if key in infos]
    selected = [document for document in documents if document.is_reviewed]
    selected += islice((document for document in documents if not document.is_reviewed), limit)
    return {document.id: replace(infos[document.id].sample, record=document.record) for document in selected}
