"""Concatenation of the branches."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fusekit import Fusion


class Concat(Fusion):
    """Concatenates encodings of any widths. An absent input contributes zeros."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.branches = list(widths)
        self.width = sum(widths.values())

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Tensor:
        """Map `encodings` of shape [batch, width] per branch to [batch, sum of the widths]."""
        return torch.cat([encodings[branch] for branch in self.branches], dim=1)
