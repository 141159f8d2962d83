"""The design matrix of the ridge solver: the adapted encodings of all branches, concatenated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.training.feature_store import FeatureStore, open_scratch_file
from fusekit.training.solvers.ridge_regression import BLOCK_SIZE

BIAS_WEIGHT = 1.0


@dataclass
class DesignMatrix:
    """A row per page, with a last column of ones for the bias.

    Attributes:
        spans: The column range of every branch.
        squared_norms: The mean squared norm of every branch's rows.
    """

    rows: np.ndarray
    spans: dict[str, slice]
    squared_norms: dict[str, float]

    @classmethod
    @torch.no_grad()
    def from_features(cls, model: TorchNetwork, features: FeatureStore, pages: np.ndarray) -> "DesignMatrix":
        """Build the matrix for the feature rows `pages`. The adapters of `model` must be fitted."""
        spans, width = {}, 0
        for name in model.branches:
            spans[name] = slice(width, width := width + model.top.get_adapter(name).width)
        with open_scratch_file() as file:
            rows = np.asarray(np.memmap(file, np.float32, "w+", shape=(len(pages), width + 1)))
        rows[:, -1], present = 1, features.get_presence_masks(pages)
        for start in range(0, len(pages), BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            encodings = model.hardware.to_device(
                {name: features.get_encodings(name, pages[block]) for name in spans}
            )
            for name, adapted in model.top.apply_adapters(encodings).items():
                rows[block, spans[name]] = adapted.cpu().numpy() * present[name][block, None]
        squared_norms = {
            name: float(np.einsum("rw,rw->", rows[:, span], rows[:, span]) / max(present[name].sum(), 1))
            for name, span in spans.items()
        }
        return cls(rows, spans, squared_norms)

    def compute_inverse_penalties(self, weights: Mapping[str, float], penalty: float) -> np.ndarray:
        """Return [width] of inverse penalties. The branch `weights` are normalised to sum to 1."""
        inverse_penalties, total = np.zeros(self.rows.shape[1]), sum(weights.values())
        for name, weight in weights.items():
            inverse_penalties[self.spans[name]] = weight / total / (self.squared_norms[name] or 1)
        inverse_penalties[-1] = BIAS_WEIGHT
        return inverse_penalties / penalty
