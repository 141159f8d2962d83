"""Page stream segmentation without classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusekit import Answer, Metric, State, Task

if TYPE_CHECKING:
    from torch import Tensor


class SplitTask(Task):
    """Learns document boundaries from a directory of unlabelled documents.

    The metric is the fraction of held-out documents that are segmented exactly in a page stream.
    """

    metric = Metric("cut_right", "share of documents cut right", is_share=True)
    labelled = False
    outputs = ("documents",)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return np.zeros((len(labels), 1), np.float32)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs - targets).square().sum(1)

    @property
    def least_squares(self) -> bool:
        return True

    def answer(self, outputs: np.ndarray, calibration: State) -> Answer:
        return {}

    def describe(self, answer: Answer) -> str:
        return "document"

    def scores(self, answers: Sequence[Answer], labels: Sequence[str]) -> np.ndarray:
        return np.array([answer["cut_right"] for answer in answers], float)
