"""The loss, targets and adapter fitting that the solvers share."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from fusekit.core.errors import FusekitError
from fusekit.core.fitting import thin
from fusekit.core.interfaces.tasks import Task
from fusekit.models.heads import FusionHead, HeadOutput
from fusekit.training.feature_store import FeatureStore

MAX_ADAPTER_FIT_ROWS = 10_000


def compute_weighted_loss(task: Task, output: HeadOutput, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the task's loss plus the fusion's auxiliary losses, summed with `weights` of shape [batch]."""
    loss = task.loss(output.outputs, targets) @ weights
    for auxiliary_loss in output.fused.losses.values():
        loss = loss + weights.sum() * (
            auxiliary_loss(targets) if callable(auxiliary_loss) else auxiliary_loss
        )
    return loss


def compute_page_targets(features: FeatureStore, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Return the target and weight of every row. A sample's weight is divided by its page count."""
    labels, indices = [sample.label for sample in features.samples], features.sample_indices
    weights = task.weights(labels) / np.bincount(indices)
    return task.targets(labels)[indices], weights.astype(np.float32)[indices]


def compute_dropout_probabilities(
    present: Mapping[str, np.ndarray], modalities: Sequence[Sequence[str]], rate: float
) -> np.ndarray:
    """Return [rows, modalities + 1]: the probability of masking a modality, and lastly of masking none.

    At most one modality of a row is masked, and never its only one.
    """
    has_modality = np.stack([np.any([present[name] for name in names], 0) for names in modalities], axis=1)
    counts = has_modality.sum(1, keepdims=True)
    probabilities = has_modality * (counts > 1) * rate / np.maximum(counts, 1)
    return np.hstack([probabilities, 1 - probabilities.sum(1, keepdims=True)]).astype(np.float32)


def fit_adapters(head: FusionHead, features: FeatureStore, rows: np.ndarray) -> None:
    """Fit the adapter of every frozen branch on the encodings of `rows`."""
    for name, stored in features.branch_features.items():
        if stored.branch.frozen and len(present_rows := rows[stored.present[rows]]):
            encodings = stored.encodings[thin(present_rows, MAX_ADAPTER_FIT_ROWS)]
            head.get_adapter(name).fit(stored.branch.hardware.to_device(encodings))


def create_divergence_error(phase: str, remedy: str) -> FusekitError:
    return FusekitError(f"the loss became NaN or infinite {phase}, so no run was saved. {remedy}")
