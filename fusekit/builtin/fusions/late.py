"""Late fusion of per-branch classifiers."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fusekit import Fused, Fusion
from fusekit.builtin.fusions.weighting import average_branches, stack_branches

CROSS_ENTROPY = partial(nn.functional.cross_entropy, reduction="none")


class Late(Fusion):
    """Applies a linear classifier per branch, and averages the logits with learned weights.

    No head follows. An auxiliary loss per classifier keeps a strong branch from leaving others untrained.

    Args:
        branch_loss: The weight of the mean auxiliary loss, relative to the loss of the fused logits.
    """

    gives_logits = True

    def __init__(
        self,
        widths: Mapping[str, int],
        classes: int,
        loss: Callable[[Tensor, Tensor], Tensor] = CROSS_ENTROPY,
        *,
        branch_loss: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__()
        self.branches = list(widths)
        self.width = classes
        self.loss, self.branch_loss = loss, branch_loss
        self.classifiers = nn.ModuleList(nn.Linear(width, classes) for width in widths.values())
        self.scores = nn.Parameter(torch.zeros(len(widths)))

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Fused:
        """Map `encodings` of shape [batch, width] per branch to logits of shape [batch, classes]."""
        names = self.branches
        logits = {name: layer(encodings[name]) for name, layer in zip(names, self.classifiers, strict=True)}
        fused = average_branches(stack_branches(logits, names), self.scores, present, names)
        fused.losses = {name: partial(self._compute_loss, logits[name], present[name]) for name in names}
        return fused

    def _compute_loss(self, logits: Tensor, present: Tensor, targets: Tensor) -> Tensor:
        # Absent rows count in the mean, so the total loss does not depend on the batch boundaries.
        losses = self.loss(logits, targets) * present
        return losses.mean() * self.branch_loss / len(self.branches)
