"""The identity adapter."""

from torch import Tensor

from fusekit import Adapter


class Identity(Adapter):
    """Returns the encoding unchanged."""

    def __init__(self, in_width: int) -> None:
        super().__init__()
        self.width = in_width

    def forward(self, encoding: Tensor) -> Tensor:
        return encoding
