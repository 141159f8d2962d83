"""Weighted sum of the branches, with per-sample weights."""

from collections.abc import Mapping

from pydantic import PositiveFloat
from torch import Tensor, nn

from fusekit import Fused, Fusion
from fusekit.builtin.fusions.weighting import average_branches, stack_branches


class Gated(Fusion):
    """Weights the branches per sample with a softmax gate over their encodings.

    Args:
        temperature: The softmax temperature. Above 1 the weights are more uniform; below 1, more peaked.
    """

    equal_widths = True

    def __init__(self, widths: Mapping[str, int], *, temperature: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.branches = list(widths)
        self.width = widths[self.branches[0]]
        self.temperature = temperature
        self.gate = nn.Linear(sum(widths.values()), len(widths))
        # A randomly initialized gate could suppress a branch before it has been trained.
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Fused:
        rows = stack_branches(encodings, self.branches)
        scores = self.gate(rows.flatten(1)) / self.temperature
        return average_branches(rows, scores, present, self.branches)
