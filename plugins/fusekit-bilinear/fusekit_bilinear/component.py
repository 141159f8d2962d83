"""Low-rank bilinear fusion."""

from collections.abc import Mapping
from itertools import combinations

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fusekit import Fusion


class BilinearFusion(Fusion):
    """Projects each branch to `rank` factors, and sums the factors and their pairwise products.

    The products model interactions between branches, which a weighted sum cannot.

    Args:
        rank: The number of factors, and the output width.
    """

    def __init__(self, widths: Mapping[str, int], *, rank: PositiveInt = 256) -> None:
        super().__init__()
        self.width = rank
        self.branches = list(widths)
        self.projections = nn.ModuleList(nn.Linear(width, rank) for width in widths.values())

    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Tensor:
        """Map `encodings` [batch, width] and boolean `present` [batch] per branch to [batch, rank]."""
        factors = [
            projection(encodings[branch]).tanh() * present[branch][:, None]
            for branch, projection in zip(self.branches, self.projections, strict=True)
        ]
        products = [first * second for first, second in combinations(factors, 2)]
        # The linear terms keep the output informative when only one branch is present.
        return torch.stack(factors + products).sum(dim=0)
