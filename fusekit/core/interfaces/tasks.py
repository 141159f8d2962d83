"""The `Task` interface: labels, loss, answers and metrics. Only `loss` and `export` use torch."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fusekit.core.console import format_number
from fusekit.core.interfaces.contracts import Component, State

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN_SHARE = 0.1
"""The assumed ratio of unknown-class documents to known-class documents at inference."""

Answer = Mapping[str, Any]
"""A task's result for one record, as JSON values."""

RESERVED_KEYS = {"path", "error", "reason", "page", "pages", "pages_read", "early_exit", "calibrated", "key"}
RESERVED_KEYS |= {"parts", "first_page", "last_page", "separators", "doubtful_pages"}
"""The keys that a prediction adds to a task's answer."""


class Metric(NamedTuple):
    """The primary metric, which selects the best epoch and compares runs.

    Attributes:
        name: The key in a run's metrics.
        title: The display name.
        higher_is_better: False for an error metric.
        is_share: Whether values lie in [0, 1] and are displayed as percentages.
    """

    name: str
    title: str
    higher_is_better: bool = True
    is_share: bool = False

    def show(self, value: float) -> str:
        """Format `value` for display, as a percentage if `is_share` is true."""
        return f"{value:.1%}" if self.is_share else format_number(value)


class Task(Component):
    """Converts labels to a loss, and network outputs to answers and scores.

    A label is the text of a record's label cell, or the name of its class directory. Training calls `read`,
    `strata`, `fit` and `setup`, in that order. Loading a run calls only `setup`.
    """

    metric: ClassVar[Metric]

    single_label: ClassVar[bool] = False
    """Whether answers have a `label` and a `confidence`, and score 1 or 0, as sorting and cascades need."""

    labelled: ClassVar[bool] = True
    """If false, records need no label and no head is trained. The run learns only document boundaries."""

    outputs: Sequence[str]
    """The names of the head's outputs, available after `setup`."""

    def read(self, labels: Sequence[str]) -> Sequence[str | None]:
        """Normalize a dataset's `labels`, with `None` for a missing label. May raise `FusekitError`."""
        return labels

    def join(self, labels: Sequence[str]) -> str | None:
        """Merge the different `labels` of duplicate records, or return `None` if they conflict."""
        return None

    def strata(self, labels: Sequence[str]) -> Sequence[Sequence[str]]:
        """Return one or more strata per label, for stratified splits and folds."""
        return [["all"]] * len(labels)

    def fit(self, labels: Sequence[str]) -> State:
        """Return the state fitted to the training `labels`, which may be empty. Must not modify `self`."""
        return {}

    def setup(self, state: State) -> None:
        """Initialize from `state`, which `fit` returned in this or an earlier process."""

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """Encode `labels` as the float32 or int64 targets of `loss`, of shape [records, ...]."""

    def weights(self, labels: Sequence[str]) -> np.ndarray:
        """Return the loss weights of shape [records]. 0 marks a label that the model cannot predict."""
        return np.ones(len(labels), np.float32)

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Map `outputs` [batch, outputs] and `targets` [batch, ...] to unreduced losses [batch]."""

    @property
    def least_squares(self) -> bool:
        """Whether a least-squares fit to `linear_targets` may replace minimizing `loss`."""
        return False

    def linear_targets(self, labels: Sequence[str]) -> np.ndarray:
        """Encode `labels` as least-squares targets of shape [records, outputs]."""
        return self.targets(labels)

    def pool(self, outputs: np.ndarray) -> np.ndarray:
        """Reduce one record's `outputs` from [pages, outputs] to [outputs]. The default is the mean."""
        return outputs.mean(0)

    def pool_batch(self, outputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Apply `pool` to a batch of records, and return an array of shape [records, outputs].

        Args:
            outputs: Shape [pages, outputs]. A record's pages are consecutive rows.
            starts: Shape [records]. The row index of each record's first page, in increasing order.
        """
        stops = np.append(starts[1:], len(outputs))
        pooled = outputs[starts]
        # The mean of a single page is that page, but an overridden `pool` may transform it.
        is_mean = type(self).pool is Task.pool
        for index in np.flatnonzero(stops - starts > 1) if is_mean else range(len(starts)):
            pooled[index] = self.pool(outputs[starts[index] : stops[index]])
        return pooled

    def calibrate(self, outputs: np.ndarray, labels: Sequence[str]) -> State:
        """Fit a calibration to held-out `outputs` of shape [records, outputs].

        Called once per subset of inputs that may be present. With `single_label` and `least_squares`, some
        `labels` are empty: those records belong to no known class.
        """
        return {}

    @abstractmethod
    def answer(self, outputs: np.ndarray, calibration: State) -> Answer:
        """Convert one record's `outputs` of shape [outputs] to an answer. `calibration` may be empty."""

    def answer_batch(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        """Apply `answer` to each row of `outputs`, of shape [records, outputs]. Override to vectorize."""
        return [self.answer(row, calibration) for row in outputs]

    def get_abstention_reason(self, answer: Answer, calibration: State) -> str | None:
        """Return the prediction's `reason` if the answer itself shows that it is unreliable."""
        return None

    def describe(self, answer: Answer) -> str:
        """Format `answer` as a short string for tables and reports."""
        return ", ".join(f"{key} {value}" for key, value in answer.items() if key not in RESERVED_KEYS)

    @abstractmethod
    def scores(self, answers: Sequence[Answer], labels: Sequence[str]) -> np.ndarray:
        """Return scores of shape [records], whose mean is the `metric`. Paired tests use them."""

    def metrics(self, answers: Sequence[Answer], labels: Sequence[str]) -> dict[str, Any]:
        """Return additional metrics as JSON values. The caller adds the `metric` and the `count`."""
        return {}

    def log_odds(self, outputs: np.ndarray, label: str, calibration: State) -> np.ndarray:
        """Map `outputs` [rows, outputs] to the log-odds [rows] of `label`, for `explain`."""
        raise NotImplementedError

    def export(self, outputs: "Tensor", calibration: State) -> Mapping[str, "Tensor"]:
        """Compute the numeric fields of `answer` as [batch, ...] tensors, for the exported ONNX graph."""
        return {}
