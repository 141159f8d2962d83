"""Base class of the encoders that can freeze the early layers of a pretrained network."""

from collections.abc import Sequence
from typing import Self

from torch import nn

from fusekit import PreparedEncoder


class BackboneEncoder(PreparedEncoder):
    """Keeps `frozen_modules` in evaluation mode, so their dropout and batch statistics stay fixed."""

    frozen_modules: Sequence[nn.Module] = ()

    def freeze_modules(self, modules: list[nn.Module]) -> None:
        """Disable gradients for the direct parameters of `modules`, which may include parent modules."""
        self.frozen_modules = modules
        for module in modules:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen_modules:
            module.training = False
        return self
