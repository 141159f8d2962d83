"""The multilayer perceptron adapter."""

from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fusekit import Adapter


class Mlp(Adapter):
    """Projects the encoding through one hidden layer with GELU.

    Args:
        width: The output width. Defaults to the width that the fusion requires, then to the encoder's.
        hidden: The hidden layer's width.
        dropout: The dropout probability of the hidden units.
    """

    def __init__(
        self,
        in_width: int,
        out_width: int | None = None,
        *,
        width: PositiveInt | None = None,
        hidden: PositiveInt = 512,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__()
        self.width = width or out_width or in_width
        self.layers = nn.Sequential(
            nn.Linear(in_width, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, self.width)
        )

    def forward(self, encoding: Tensor) -> Tensor:
        return self.layers(encoding)
