"""Weighted sum of the branches, as in the side-tuning paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fusekit import Fused, Fusion
from fusekit.builtin.fusions.weighting import average_branches, stack_branches

# Accepts thirds written as 0.333.
SUM_TOLERANCE = 2e-3


class AlphaSum(Fusion):
    """Sums the branch encodings, weighted by `alphas`.

    If an input is absent, the alphas of the remaining branches are renormalized to sum to 1.

    Args:
        alphas: The weight per branch, summing to 1. Uniform by default. A branch whose alpha is 0 is skipped,
            and its input is not read.
        learn: Train the alphas, starting from those values. They stay positive and sum to 1.
    """

    equal_widths = True

    def __init__(
        self,
        widths: Mapping[str, int],
        *,
        alphas: dict[str, NonNegativeFloat] | None = None,
        learn: bool = False,
    ) -> None:
        super().__init__()
        # `alphas` may also name disabled branches, which are treated as always absent.
        weights = alphas or {}
        known_branches = {**widths, **weights} if weights.keys() >= widths.keys() else widths
        active_branches = self.uses(list(known_branches), {"alphas": alphas})
        self.branches = [branch for branch in active_branches if branch in widths]
        self.width = widths[self.branches[0]]
        scores = torch.tensor([alphas[branch] if alphas else 1.0 for branch in self.branches]).log()
        self.scores = nn.Parameter(scores) if learn else nn.Buffer(scores, persistent=False)

    @classmethod
    def uses(cls, branches: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        alphas = options.get("alphas")
        if alphas is None:
            return branches
        if unknown_names := [name for name in alphas if name not in branches]:
            raise ValueError(
                f'alphas names "{unknown_names[0]}", which is not a branch. '
                f"Set an alpha for exactly these branches: {', '.join(branches)}."
            )
        if missing_names := [name for name in branches if name not in alphas]:
            raise ValueError(f'alphas omits the branch "{missing_names[0]}". Add it, with 0 to skip it.')
        if abs((total := sum(alphas.values())) - 1) > SUM_TOLERANCE:
            example = ", ".join(
                f"{name} = {alpha / total if total else 1 / len(alphas):.4g}"
                for name, alpha in alphas.items()
            )
            raise ValueError(f"alphas must sum to 1, not {total:g}. For example: {{ {example} }}.")
        return [name for name in branches if alphas[name] > 0]

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Fused:
        return average_branches(stack_branches(encodings, self.branches), self.scores, present, self.branches)
