"""Cross-attention from each branch to the tokens and patches of the other branches."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fusekit import Fusion, TokenLimits, Tokens
from fusekit.builtin.fusions.weighting import apply_masked_softmax, stack_branches

# An L2 penalty regularizes two stacked layers less than a single layer. Unscaled, the attention overfits a
# small training split before the head has learned from the encodings.
OUTPUT_SCALE = 0.2


class CrossAttention(Fusion):
    """Attends from each branch to the other branches' tokens, and concatenates the result to the encodings.

    A branch without a token sequence counts as one token. With one branch present, this equals `concat`.

    Args:
        heads: The number of attention heads.
        head_width: The width of each head's queries, keys and values.
        max_tokens: Longer sequences are average-pooled to this length.
        token_width: Wider tokens are reduced to this width.
    """

    def __init__(
        self,
        widths: Mapping[str, int],
        token_widths: Mapping[str, int] | None = None,
        *,
        heads: PositiveInt = 2,
        head_width: PositiveInt = 16,
        max_tokens: PositiveInt = 16,
        token_width: PositiveInt = 64,
    ) -> None:
        super().__init__()
        self.branches = list(widths)
        self.heads, self.head_width = heads, head_width
        inner_width = heads * head_width
        self.width = sum(widths.values()) + inner_width * len(widths)
        source_widths = {**widths, **(token_widths or {})}
        self.queries = nn.ModuleList(nn.Linear(width, inner_width) for width in widths.values())
        # L-BFGS does not penalize biases, so a bias here would let the head's weights shrink unboundedly.
        self.keys_and_values = nn.ModuleList(
            nn.Linear(source_widths[name], 2 * inner_width, False) for name in widths
        )

    @classmethod
    def token_limits(cls, options: Mapping[str, Any]) -> TokenLimits:
        return TokenLimits(options["max_tokens"], options["token_width"])

    def forward(
        self,
        encodings: Mapping[str, Tensor],
        present: Mapping[str, Tensor],
        tokens: Mapping[str, Tokens] | None = None,
    ) -> Tensor:
        """Map [batch, width] per branch to [batch, sum of the widths + branches * heads * head_width]."""
        queries, sources, masks = [], [], []
        for name, query, projection in zip(self.branches, self.queries, self.keys_and_values, strict=True):
            # Bound the norm: large encodings would saturate the attention from the first step.
            pooled = encodings[name] * (1 + encodings[name].square().sum(1, keepdim=True)).rsqrt()
            values, mask = (tokens or {}).get(name) or Tokens(pooled[:, None], present[name][:, None])
            queries.append(query(pooled))
            sources.append(projection(values))
            is_attended = stack_branches({**present, name: torch.zeros_like(present[name])}, self.branches)
            masks.append(is_attended[:, :, None] & mask[:, None])
        # `query` is [batch, heads, branches, head_width]. `key` and `value` have tokens for branches.
        query = torch.stack(queries, 1).unflatten(2, (self.heads, self.head_width)).transpose(1, 2)
        key, value = torch.cat(sources, 1).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Unit-norm inputs give small dot products, so the 1 / sqrt(head_width) factor is omitted.
        attended = apply_masked_softmax(query @ key.transpose(2, 3), torch.cat(masks, 2)[:, None]) @ value
        return torch.cat(
            [*(encodings[name] for name in self.branches), OUTPUT_SCALE * attended.flatten(1)], dim=1
        )
