"""Pooling of token sequences and feature maps."""

import math

import torch
from torch import Tensor


def pool_bands(grid: Tensor, bands: int) -> Tensor:
    """Average `grid` [batch, rows, columns, width] to [batch, bands, width]. Boundary rows count twice."""
    rows = grid.mean(2, dtype=torch.float32)
    # The bounds of adaptive pooling, which on MPS rejects a height that is not a multiple of `bands`.
    row_count = rows.shape[1]
    bounds = [(band * row_count // bands, math.ceil((band + 1) * row_count / bands)) for band in range(bands)]
    return torch.stack([rows[:, start:end].mean(1) for start, end in bounds], dim=1)


def pool_tokens(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Pool right-padded `states` [batch, tokens, width] to [batch, width] with the given `mode`."""
    states, mask = states.float(), mask.unsqueeze(2)
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -math.inf).amax(1)
    if mode == "lasttoken":
        return states.gather(1, (mask.sum(1, keepdim=True) - 1).expand(-1, 1, states.shape[2]))[:, 0]
    weights = mask * mask.cumsum(1) if mode == "weightedmean" else mask
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
