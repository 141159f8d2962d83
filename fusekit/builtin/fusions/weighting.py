"""Masked softmax weighting of branches, shared by the fusions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusekit import Fused


def stack_branches(tensors: Mapping[str, Tensor], branches: Sequence[str]) -> Tensor:
    """Stack the [batch, ...] `tensors` of `branches` into [batch, branches, ...]."""
    return torch.stack([tensors[branch] for branch in branches], dim=1)


def apply_masked_softmax(scores: Tensor, present: Tensor) -> Tensor:
    """Apply a softmax over the last dimension where `present` is true. Fully masked rows become zeros."""
    # Masking with -inf would yield NaN for a sample with no branch present.
    return torch.where(present, scores, torch.finfo(scores.dtype).min).softmax(dim=-1) * present


def average_branches(
    rows: Tensor, scores: Tensor, present: Mapping[str, Tensor], branches: Sequence[str]
) -> Fused:
    """Average `rows` of shape [batch, branches, width], weighted by the masked softmax of `scores`."""
    weights = apply_masked_softmax(scores, stack_branches(present, branches))
    return Fused((rows * weights[..., None]).sum(dim=1), dict(zip(branches, weights.unbind(1), strict=True)))
