"""Reads the data, fits the encoders, and encodes every page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from accelerate import PartialState

from fusekit.core.console import progress
from fusekit.core.interfaces.contracts import State
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Record
from fusekit.core.storage.cache import compute_digest
from fusekit.inference import encoding
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.training.distributed import compute_on_main_process
from fusekit.training.feature_store import BranchFeatures, FeatureStore
from fusekit.training.plan import TrainingPlan, create_unreadable_error

InputKeys = dict[str, list[str | None]]
"""By branch, the content hash of every page's input, or `None` if it is absent."""

# Frozen branches whose state does not depend on the data. Plans that share one load its weights once.
_reusable_branches: WeakSet[TorchBranch] = WeakSet()


def extract_features(plan: TrainingPlan) -> tuple[TrainingPlan, FeatureStore]:
    """Return `plan` without its unreadable records, and the features of all remaining pages."""
    process_state = PartialState()
    # Encoders that need no fitting run in the first pass, so that pages are decoded only once for them.
    with process_state.main_process_first():
        pretrained = set_up_pretrained_branches(plan.branches, plan.config.settings.train.seed)
    data_dependent = [branch for branch in plan.branches if branch.encoder.needs_data]
    stores = {branch.name: BranchFeatures(branch) for branch in plan.branches}
    input_keys: InputKeys = {branch.name: [] for branch in data_dependent}
    page_indices, unreadable, text_sources = [], {}, Counter[str]()
    for document, document_keys in _encode_records(plan, pretrained, data_dependent, "Reading"):
        if document.error:
            unreadable[document.record.id] = document.error
            continue
        page_indices.append([page.index for page in document.pages])
        text_sources.update(page.text_source for page in document.pages if page.text_source)
        for branch in pretrained:
            stores[branch.name].extend(document.items[branch.name])
        for name, keys in document_keys.items():
            input_keys[name] += keys
    plan = plan.drop_unreadable(unreadable)
    sample_indices = np.repeat(np.arange(len(page_indices)), list(map(len, page_indices)))
    features = FeatureStore(
        plan.reader, plan.samples, sample_indices, np.concatenate(page_indices), {}, dict(text_sources)
    )

    for branch in data_dependent:
        fit_encoder = partial(_fit_encoder, plan, features, branch, input_keys.pop(branch.name))
        state = compute_on_main_process(fit_encoder)
        with process_state.main_process_first():
            _set_up_branch(branch, state, plan.config.settings.train.seed)
    unreadable = {}
    for document, _ in _encode_records(plan, data_dependent, [], "Encoding") if data_dependent else ():
        if document.error:
            unreadable[document.record.id] = document.error
        for branch in () if unreadable else data_dependent:
            stores[branch.name].extend(document.items[branch.name])
    if unreadable:
        raise create_unreadable_error(unreadable, "Repair or remove them.")
    for stored in stores.values():
        features.add_branch(stored, plan.solver.fitting_splits)
    return plan, features


def set_up_pretrained_branches(branches: Sequence[TorchBranch], seed: int) -> list[TorchBranch]:
    """Set up and return the `branches` whose encoders need no data. A frozen branch is set up only once."""
    pretrained = [branch for branch in branches if not branch.encoder.needs_data]
    for branch in pretrained:
        if branch not in _reusable_branches:
            _set_up_branch(branch, branch.encoder.fit([]), seed)
        if branch.frozen:
            _reusable_branches.add(branch)
    return pretrained


def _set_up_branch(branch: TorchBranch, state: State, seed: int) -> None:
    torch.manual_seed(int(compute_digest(seed, branch.name)[:8], 16))
    branch.setup(state, pretrained=True)
    branch.enable_onnx()


class _LazyInputs(Sequence[Any]):
    """The raw inputs of `branch` for `rows`, loaded on access."""

    def __init__(self, features: FeatureStore, branch: TorchBranch, rows: Sequence[int]) -> None:
        self.features, self.branch, self.rows = features, branch, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyInputs(self.features, self.branch, self.rows[index])
        return self.features.load_input(self.branch, self.rows[index])

    def __iter__(self) -> Iterator[Any]:
        mapper = map_parallel if self.branch.input_spec.takes == "image" else map
        return progress(mapper(self.__getitem__, range(len(self))), f"Fitting {self.branch.name}", len(self))


def _fit_encoder(
    plan: TrainingPlan, features: FeatureStore, branch: TorchBranch, keys: list[str | None]
) -> State:
    # Sorted by content hash, so that the fitted state does not depend on file or class names.
    present_rows = (row for row in features.get_rows(*plan.solver.fitting_splits) if keys[row])
    rows = sorted(present_rows, key=lambda row: keys[row])
    cache_key = compute_digest(branch.code_key, [keys[row] for row in rows])
    return plan.reader.cache.get_or_compute(
        "fitted", cache_key, lambda: branch.encoder.fit(_LazyInputs(features, branch, rows))
    )


def _encode_records(
    plan: TrainingPlan, branches: list[TorchBranch], hashed_branches: list[TorchBranch], title: str
) -> Iterator[tuple[encoding.EncodedDocument, InputKeys]]:
    """Encode every record with `branches`, and hash its inputs to `hashed_branches`."""
    reader, batch_size, process_state = plan.reader, plan.branches[0].hardware.batch_size, PartialState()

    def encode_batch(records: list[Record]) -> list[tuple[encoding.EncodedDocument, InputKeys]]:
        results = []
        with encoding.open_documents(reader, records) as documents:
            for document in documents:
                document.preprocess_pages(branches)
                keys = {}
                with document.capture_input_error():
                    keys = {
                        branch.name: [page.get_input_key(branch.input_spec) for page in document.pages]
                        for branch in hashed_branches
                    }
                results.append((document, keys))
        encoding.encode_documents(reader, documents, [branch for branch in branches if branch.frozen])
        return results

    def encode_in_parallel(records: list[Record]) -> Iterator[Any]:
        batches = encoding.batch_records(records, batch_size)
        results = map_parallel(encode_batch, batches, reader.get_thread_count(records))
        return progress(chain.from_iterable(results), title, len(records))

    records = [sample.record for sample in plan.samples]
    if process_state.num_processes > 1:
        # Every process fills the cache with its shard, and then all of them read all records from it.
        with process_state.split_between_processes(records) as shard:
            for _ in encode_in_parallel(shard):
                pass
        process_state.wait_for_everyone()
    return encode_in_parallel(records)
