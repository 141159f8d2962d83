"""The linear adapter."""

from pydantic import PositiveInt
from torch import Tensor, nn

from fusekit import Adapter


class Linear(Adapter):
    """Projects the encoding with one linear layer.

    Args:
        width: The output width. Defaults to the width that the fusion requires, then to the encoder's.
    """

    def __init__(
        self, in_width: int, out_width: int | None = None, *, width: PositiveInt | None = None
    ) -> None:
        super().__init__()
        self.width = width or out_width or in_width
        self.layer = nn.Linear(in_width, self.width)

    def forward(self, encoding: Tensor) -> Tensor:
        return self.layer(encoding)
