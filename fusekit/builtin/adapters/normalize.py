"""Feature standardization, L2 normalization and PCA."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from fusekit import Adapter, principal_directions

# A row with a smaller norm is rounding noise, and is not scaled up to unit norm.
MIN_NORM = 1e-2
# The effect of `stretch = false` decays linearly to zero between these ratios of rows to features.
MIN_ROW_RATIO, MAX_ROW_RATIO = 2, 5


class Normalize(Adapter):
    """Standardizes each feature, then scales each row to a fixed L2 norm. It has no trainable parameters.

    Args:
        standardize: Subtract the training mean and divide by the standard deviation. A trainable encoder's
            statistics drift, so its rows are only scaled.
        length: The L2 norm of each row, which sets the branch's relative weight. 0 disables the scaling,
            which suits a low-dimensional encoding.
        components: Project onto this many principal components of a frozen encoder's training encodings,
            which speeds up training of the later layers.
        stretch: If `false` and there are few training rows, a row with a smaller norm than theirs keeps a
            proportionally smaller norm. `tfidf` fitted to few texts captures only part of a new text, and
            scaling that part up would make the model overconfident.
    """

    def __init__(
        self,
        in_width: int,
        *,
        standardize: bool = True,
        length: NonNegativeFloat = 1.0,
        components: PositiveInt | None = None,
        stretch: bool = True,
    ) -> None:
        super().__init__()
        self.width = min(in_width, components or in_width)
        self.standardize = standardize
        self.length = length
        self.mean = nn.Buffer(torch.zeros(in_width))
        self.deviation = nn.Buffer(torch.ones(in_width))
        self.directions = nn.Buffer(torch.eye(in_width, self.width)) if self.width < in_width else None
        self.shortest = None if stretch else nn.Buffer(torch.tensor([MIN_NORM]))

    @classmethod
    def needs_frozen(cls, options: Mapping[str, Any]) -> bool:
        return options["components"] is not None

    @torch.no_grad()
    def fit(self, encodings: Tensor) -> None:
        if self.standardize and len(encodings) > 1:
            self._fit_statistics(encodings)
        if self.shortest is not None:
            norms = ((encodings - self.mean) / self.deviation).norm(dim=1)
            if len(norms := norms[norms > MIN_NORM]):
                fraction = min(
                    1, (MAX_ROW_RATIO - len(encodings) / len(self.mean)) / (MAX_ROW_RATIO - MIN_ROW_RATIO)
                )
                self.shortest.fill_((fraction * norms.median()).clamp(min=MIN_NORM))
        if self.directions is not None:
            self.directions.copy_(principal_directions(self._normalize_rows(encodings), self.width))

    def _fit_statistics(self, encodings: Tensor) -> None:
        deviation, mean = torch.std_mean(encodings.float(), dim=0, correction=0)
        varying = deviation[deviation > 1e-6 * encodings.abs().max()]
        median_deviation = varying.median() if len(varying) else torch.tensor(1.0)
        # The lower bounds keep a nearly constant feature from being amplified to unit variance.
        self.deviation.copy_(deviation.maximum(0.01 * mean.abs()).maximum(0.1 * median_deviation))
        self.mean.copy_(mean)

    def forward(self, encoding: Tensor) -> Tensor:
        rows = self._normalize_rows(encoding)
        return rows if self.directions is None else rows @ self.directions

    def _normalize_rows(self, encoding: Tensor) -> Tensor:
        rows = (encoding - self.mean) / self.deviation
        min_norm = MIN_NORM if self.shortest is None else self.shortest
        return (
            rows / rows.norm(dim=1, keepdim=True).clamp(min=min_norm) * self.length if self.length else rows
        )
