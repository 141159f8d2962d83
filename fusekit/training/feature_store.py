"""Stores the features of every page of a data set, in memory that does not grow with their size."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.tasks import Task
from fusekit.core.parallel import map_parallel
from fusekit.core.storage.cache import cache_folder
from fusekit.data import splits
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import InputReader
from fusekit.inference.backends.interface import EncodingItem
from fusekit.inference.backends.torch_branch import TorchBranch


class BranchFeatures:
    """The features of one branch, with a row per page.

    A frozen branch's encodings go to an anonymous temporary file, so cache eviction cannot affect them.
    A trainable branch stores only cache keys, and evicted inputs are preprocessed again.
    """

    def __init__(self, branch: TorchBranch) -> None:
        self.branch = branch
        self.keys: list[str | None] = []
        self._file = open_scratch_file() if branch.frozen else None

    def extend(self, items: Sequence[EncodingItem | None]) -> None:
        """Append a row for every item. `None` marks an absent input."""
        if self._file is None:
            self.keys += [None if item is None else item.key for item in items]
        else:
            self.keys += [None if item is None else "" for item in items]
            self._file.write(self.branch.stack_encodings(items).tobytes())

    def finalize(self) -> None:
        """Set `present` of shape [rows] and, for a frozen branch, map `encodings` of shape [rows, width]."""
        self.present = np.array([key is not None for key in self.keys])
        if self._file:
            with self._file as file:
                file.flush()
                shape = len(self.keys), self.branch.width
                self.encodings = np.asarray(np.memmap(file, np.float32, "r", shape=shape))


def open_scratch_file() -> Any:
    """Open an anonymous temporary file, preferably in the cache, since /tmp may be in memory."""
    try:
        return tempfile.TemporaryFile(dir=cache_folder("scratch"))
    except OSError:
        return tempfile.TemporaryFile()


@dataclass
class FeatureStore:
    """The features of all branches, with a row per page. The rows of a sample are consecutive.

    Attributes:
        sample_indices: [rows] of indices into `samples`.
        page_indices: [rows] of page indices within the sample.
        text_sources: Page counts by the source of their text.
    """

    reader: InputReader
    samples: list[Sample]
    sample_indices: np.ndarray
    page_indices: np.ndarray
    branch_features: dict[str, BranchFeatures] = field(default_factory=dict)
    text_sources: dict[str, int] = field(default_factory=dict)

    def get_rows(self, *split_names: str) -> np.ndarray:
        is_selected = np.array([sample.split in split_names for sample in self.samples])
        return np.flatnonzero(is_selected[self.sample_indices])

    def get_sample(self, row: int) -> Sample:
        return self.samples[self.sample_indices[row]]

    def get_labels(self, sample_indices: Iterable[int]) -> list[str]:
        return [self.samples[index].label for index in sample_indices]

    def get_presence_masks(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: stored.present[rows] for name, stored in self.branch_features.items()}

    def assign_folds(self, task: Task, rows: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
        """Return the stratified fold index of every row in `rows`. A group stays in one fold."""
        indices, inverse = np.unique(self.sample_indices[rows], return_inverse=True)
        samples = [self.samples[index] for index in indices]
        return np.array(splits.assign_folds(samples, fold_count, seed, task.strata))[inverse]

    def load_input(self, branch: TorchBranch, row: int) -> Any:
        """Read the raw input of `branch` for `row`."""
        with RecordLoader(self.reader, self.get_sample(row).record) as loader:
            return Page(loader, int(self.page_indices[row])).get_input(branch.input_spec)

    def load_preprocessed(self, name: str, row: int) -> Any:
        """Return the preprocessed input of the trainable branch `name` for `row`, through the cache."""
        branch, key = self.branch_features[name].branch, self.branch_features[name].keys[row]
        assert key is not None
        return self.reader.cache.get_or_compute(
            "prepared", key, lambda: branch.encoder.prepare(self.load_input(branch, row))
        )

    def get_encodings(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return [rows, width] under the current weights of branch `name`, with zeros for absent inputs."""
        stored = self.branch_features[name]
        if stored.branch.frozen:
            return stored.encodings[rows]
        encodings = np.zeros((len(rows), stored.branch.encoder.width), np.float32)
        present = stored.present[rows]
        inputs = [self.load_preprocessed(name, row) for row in rows[present]]
        encodings[present] = stored.branch.encode_inputs(inputs)
        return encodings

    def encode_in_batches(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return `get_encodings(name, rows)`, computing a trainable branch's batches in parallel."""
        branch = self.branch_features[name].branch
        if branch.frozen:
            return self.get_encodings(name, rows)
        batches = np.array_split(rows, len(rows) // branch.hardware.batch_size + 1)
        return np.concatenate(list(map_parallel(partial(self.get_encodings, name), batches)))

    def load_batch(
        self, rows: np.ndarray, present: Mapping[str, np.ndarray], seed: Sequence[int]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the trainable branches' augmented, collated inputs, and the frozen branches' encodings."""
        inputs, encodings = {}, {}
        for index, (name, stored) in enumerate(self.branch_features.items()):
            encoder = stored.branch.encoder
            if stored.branch.frozen:
                encodings[name] = stored.encodings[rows]
                continue
            augmented = [
                encoder.augment(self.load_preprocessed(name, row), np.random.default_rng([*seed, index, row]))
                for row in rows[present[name]]
            ]
            inputs[name] = encoder.collate(augmented) if augmented else None
        return inputs, encodings

    def add_branch(self, stored: BranchFeatures, split_names: Sequence[str]) -> None:
        """Finalize and add `stored`. Raise `FusekitError` if no row in `split_names` has its input."""
        stored.finalize()
        name, inputs = stored.branch.name, ", ".join(stored.branch.input_spec.inputs)
        if not stored.present[self.get_rows(*split_names)].any():
            raise FusekitError(
                f"branches.{name}: no training record has {inputs}. Set branches.{name}.enabled = false."
            )
        self.branch_features[name] = stored
