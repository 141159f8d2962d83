"""Self-attention over branches."""

from collections.abc import Mapping

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fusekit import Fused, Fusion
from fusekit.builtin.fusions.weighting import apply_masked_softmax, average_branches, stack_branches


class Attention(Fusion):
    """Applies residual self-attention with one token per present branch, then attention pooling.

    Args:
        heads: The number of attention heads.
        head_width: The width of each head's queries, keys and values.
    """

    equal_widths = True

    def __init__(
        self, widths: Mapping[str, int], *, heads: PositiveInt = 4, head_width: PositiveInt = 16
    ) -> None:
        super().__init__()
        self.branches = list(widths)
        self.width = widths[self.branches[0]]
        self.heads, self.head_width = heads, head_width
        inner_width = heads * head_width
        # Branches do not share a feature space, so they do not share projections.
        self.projections = nn.ModuleList(nn.Linear(width, 3 * inner_width) for width in widths.values())
        self.update = nn.Linear(inner_width, self.width)
        self.score = nn.Linear(self.width, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Fused:
        mask = stack_branches(present, self.branches)
        pairs = zip(self.branches, self.projections, strict=True)
        projected = torch.stack([projection(encodings[branch]) for branch, projection in pairs], dim=1)
        # Each has shape [batch, heads, branches, head_width].
        query, key, value = projected.unflatten(2, (3, self.heads, self.head_width)).permute(2, 0, 3, 1, 4)
        logits = query @ key.transpose(2, 3) * self.head_width**-0.5
        attended = apply_masked_softmax(logits, mask[:, None, None, :]) @ value
        rows = stack_branches(encodings, self.branches) + self.update(attended.transpose(1, 2).flatten(2))
        return average_branches(rows, self.score(rows).squeeze(2), present, self.branches)
