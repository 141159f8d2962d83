"""Subsampling and dimensionality reduction for components that are fitted to the training split."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

MAX_SAMPLE_ROWS = 2000


def thin(items: Any, most: int) -> Any:
    """Subsample the sequence or tensor `items` with a constant stride, to at most `most` elements."""
    return items[:: max(1, -(-len(items) // most))]


def principal_directions(rows: "Tensor", count: int) -> "Tensor":
    """Return the top `count` right singular vectors of `rows` [rows, width] as [width, count].

    Columns beyond the rank of `rows` are zero. The result is deterministic, and is computed from the Gram
    matrix of at most 2,000 rows, whose size does not depend on the width.
    """
    import torch

    sample = thin(rows, MAX_SAMPLE_ROWS).cpu()
    directions = torch.zeros(rows.shape[1], count)
    if sample.any():
        eigenvalues, eigenvectors = torch.linalg.eigh(sample @ sample.T)
        indices = eigenvalues.argsort(descending=True, stable=True)[:count]
        indices = indices[eigenvalues[indices] > 1e-5 * eigenvalues.max()]
        directions[:, : len(indices)] = sample.T @ (eigenvectors[:, indices] / eigenvalues[indices].sqrt())
    return directions.to(rows.device)
