"""Scores samples during training, under every subset of branches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, combinations, compress

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from fusekit.core.console import progress
from fusekit.core.interfaces.tasks import Answer, Task
from fusekit.core.parallel import map_parallel
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.postprocessing import Postprocessor, format_branch_subset
from fusekit.models.heads import FusionHead
from fusekit.training.feature_store import FeatureStore

NamedArrays = Mapping[str, np.ndarray]
BranchSubsets = Mapping[str, Sequence[str]]
"""Branch names by subset name. The first subset has all branches."""

FROZEN_BATCH_SIZE = 512


def list_branch_subsets(model: TorchNetwork, exit_subsets: Sequence[Sequence[str]]) -> BranchSubsets:
    """Return the full set, `exit_subsets`, the subsets that lack one modality, and those with only one."""
    modalities = list(model.group_modalities().values())
    subsets = [list(model.branches), *exit_subsets]
    for size in (len(modalities) - 1, 1):
        subsets += [
            [name for names in selected for name in names] for selected in combinations(modalities, size)
        ]
    return {format_branch_subset(names): names for names in subsets if names}


@dataclass
class SampleScores:
    """The uncalibrated outputs of a model for some samples.

    Attributes:
        sample_indices: [samples] of ascending indices into `FeatureStore.samples`.
        outputs: By subset name, [samples, outputs] pooled over pages.
        present: By branch, [samples] of whether the sample has the branch's input.
        weights: By branch, [samples] of the fusion's weight, if the fusion reports weights.
        page_outputs: By index of a multi-page sample, its [pages, outputs] under the first subset.
    """

    sample_indices: np.ndarray
    outputs: dict[str, np.ndarray]
    present: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    page_outputs: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, parts: Sequence["SampleScores"]) -> "SampleScores":
        """Merge `parts`, sorted by sample index."""

        def concatenate_by_key(mappings: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
            return {name: np.concatenate([arrays[name] for arrays in mappings]) for name in mappings[0]}

        indices = np.concatenate([part.sample_indices for part in parts])
        return cls(
            indices,
            concatenate_by_key([part.outputs for part in parts]),
            concatenate_by_key([part.present for part in parts]),
            concatenate_by_key([part.weights for part in parts]),
            {index: outputs for part in parts for index, outputs in part.page_outputs.items()},
        ).select(np.argsort(indices))

    def select(self, selection: np.ndarray) -> "SampleScores":
        """Return the scores at `selection`, which is a boolean mask or an index array."""
        outputs, present, weights = (
            {name: values[selection] for name, values in arrays.items()}
            for arrays in (self.outputs, self.present, self.weights)
        )
        return SampleScores(self.sample_indices[selection], outputs, present, weights, self.page_outputs)

    def compute_answers(self, postprocessor: Postprocessor, branches: Sequence[str]) -> list[Answer]:
        """Return the answers from `branches`, calibrated for those of them that the sample has."""
        masks = list(zip(*(self.present[name].tolist() for name in branches), strict=True))
        subsets = {mask: format_branch_subset(compress(branches, mask)) for mask in set(masks)}
        outputs = self.outputs[format_branch_subset(branches)]
        return postprocessor.compute_answers(outputs, [subsets[mask] for mask in masks])


def pool_pages(
    task: Task, sample_indices: np.ndarray, outputs: NamedArrays, present: NamedArrays, weights: NamedArrays
) -> SampleScores:
    """Reduce per-page arrays to per-sample scores. Equal `sample_indices` must be consecutive."""
    starts = np.flatnonzero(np.diff(sample_indices, prepend=-1))
    page_counts = np.diff(starts, append=len(sample_indices))
    page_outputs = next(iter(outputs.values()))
    return SampleScores(
        sample_indices[starts],
        {subset: task.pool_batch(values, starts) for subset, values in outputs.items()},
        {name: np.logical_or.reduceat(mask, starts) for name, mask in present.items()},
        {
            name: np.add.reduceat(values, starts) / page_counts.astype(values.dtype)
            for name, values in weights.items()
        },
        {
            int(sample_indices[start]): page_outputs[start : start + count]
            for start, count in zip(starts[page_counts > 1], page_counts[page_counts > 1], strict=True)
        },
    )


def score_rows(
    model: TorchNetwork,
    task: Task,
    features: FeatureStore,
    rows: np.ndarray,
    branch_subsets: BranchSubsets,
    head: FusionHead | None = None,
) -> SampleScores:
    """Score the samples that `rows` belong to, sharded over processes. `head` replaces `model.top`."""
    model.eval()
    is_frozen = all(branch.frozen for branch in model.branches.values())

    def score_batch(batch_rows: np.ndarray) -> SampleScores:
        encodings = {name: features.get_encodings(name, batch_rows) for name in model.branches}
        present = features.get_presence_masks(batch_rows)
        results = {
            subset: model.score_encodings(
                encodings, {name: mask & (name in names) for name, mask in present.items()}, head
            )
            for subset, names in branch_subsets.items()
        }
        outputs = {subset: result.outputs.astype(np.float64) for subset, result in results.items()}
        weights = next(iter(results.values())).weights
        return pool_pages(task, features.sample_indices[batch_rows], outputs, present, weights)

    rows_by_sample = np.split(rows, np.flatnonzero(np.diff(features.sample_indices[rows])) + 1)
    batch_size = FROZEN_BATCH_SIZE if is_frozen else model.batch_size
    batches = [np.concatenate(batch) for batch in batched(rows_by_sample, batch_size)]
    state = PartialState()
    shard = batches[state.process_index :: state.num_processes]
    scores = list(progress((map if is_frozen else map_parallel)(score_batch, shard), "Scoring", len(shard)))
    return SampleScores.concatenate(gather_object(scores))
