"""Regression with conformal prediction intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fusekit import Answer, FusekitError, Metric, State, read_numbers
from fusekit.builtin.tasks.vectorized import VectorizedTask

if TYPE_CHECKING:
    from torch import Tensor

STRATUM_COUNT = 10
OUTLIER_FRACTION = 0.02
MIN_TOTAL_TERMS, MIN_SUBTOTAL_TERMS = 4, 10
MAX_TARGET_Z_SCORE = 4.0
MAX_LOG_Z_SCORE = 10.0
"""Outputs are clipped to this many standard deviations before the log transform is inverted."""


class Regression(VectorizedTask):
    """Predicts a `value` and a prediction `interval` per record. The metric is MAE.

    The interval is conformal: its width is a quantile of the held-out residuals.

    Args:
        transform: `log` fits the target's logarithm, so that errors and intervals scale with the value, as
            suits prices. `auto` selects it if it substantially reduces the skewness of the training targets.
        coverage: The fraction of true values that the interval should contain.
        decimal: The labels' decimal separator, if it is ambiguous.
        allow_total: Accept a label that equals the sum of the others, instead of rejecting it as a total.
    """

    metric = Metric("mae", "MAE", higher_is_better=False)
    outputs = ("value",)

    def __init__(
        self,
        *,
        transform: Literal["auto", "log", "none"] = "auto",
        coverage: Annotated[float, Field(gt=0, lt=1)] = 0.9,
        decimal: Literal[".", ","] | None = None,
        allow_total: bool = False,
    ) -> None:
        self.transform, self.coverage = transform, coverage
        self.decimal, self.allow_total = decimal, allow_total

    def read(self, labels: Sequence[str]) -> list[str | None]:
        try:
            numbers = read_numbers(labels, self.decimal)
        except ValueError as error:
            raise FusekitError(f"regression needs a number for each label, and {error}") from None
        values = np.array([number or 0.0 for number in numbers])
        if not self.allow_total and (index := _find_total_row(values)) is not None:
            position = (
                "the last label" if index == len(labels) - 1 else f"label {index + 1:,} of {len(labels):,}"
            )
            raise FusekitError(
                f'{position}, "{labels[index]}", is the sum of other rows, so its row looks like a total. '
                "Remove that row. If it is a record, set task.allow_total=true."
            )
        return [None if number is None else repr(number).removesuffix(".0") for number in numbers]

    def strata(self, labels: Sequence[str]) -> list[list[str]]:
        """Assign each label to its decile."""
        values = _parse_labels(labels)
        edges = np.unique(np.quantile(values, np.arange(STRATUM_COUNT) / STRATUM_COUNT, method="lower"))
        return [[f"from {edges[index - 1]:g}"] for index in np.searchsorted(edges, values, "right")]

    def fit(self, labels: Sequence[str]) -> State:
        from scipy.stats import skew

        values = _parse_labels(labels or ["0", "1"])
        if values.min() == values.max():
            raise FusekitError(f"every training label is {labels[0]}, so the target has no variance.")
        # Non-positive targets are shifted so that the minimum is a tenth of the median distance from it.
        distances = values[values > values.min()] - values.min()
        shift = 0.0 if values.min() > 0 else float(0.1 * np.median(distances) - values.min())
        logs = np.log(values + shift)
        is_skewed = skew(values) > 1 and abs(skew(logs)) < 0.6 * skew(values)
        log = self.transform == "log" or (self.transform == "auto" and bool(is_skewed))
        scaled = logs if log else values
        # Winsorize, so that outliers do not inflate the scale and compress all other targets.
        winsorized = scaled.clip(
            *np.quantile(scaled, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest")
        )
        scaled = winsorized if winsorized.min() < winsorized.max() else scaled
        return {"log": log, "shift": shift, "mean": float(scaled.mean()), "spread": float(scaled.std())}

    def setup(self, state: State) -> None:
        self.log, self.shift, self.mean, self.spread = (
            state[key] for key in ("log", "shift", "mean", "spread")
        )

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """Return the standardized targets, of shape [records, 1]."""
        values = _parse_labels(labels)
        if not self.log:
            return ((values - self.mean) / self.spread).astype(np.float32)[:, None]
        min_value = math.exp(self.mean - MAX_LOG_Z_SCORE * self.spread)
        logs = np.log(np.maximum(values + self.shift, min_value))
        return ((logs - self.mean) / self.spread).astype(np.float32)[:, None]

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Compute the smooth L1 loss, which is robust to outliers."""
        from torch.nn.functional import smooth_l1_loss

        return smooth_l1_loss(outputs, targets, reduction="none", beta=0.25)[:, 0]

    @property
    def least_squares(self) -> bool:
        return type(self).loss is Regression.loss

    def linear_targets(self, labels: Sequence[str]) -> np.ndarray:
        """Clip the targets to `MAX_TARGET_Z_SCORE`, since least squares is sensitive to outliers."""
        return self.targets(labels).clip(-MAX_TARGET_Z_SCORE, MAX_TARGET_Z_SCORE)

    def calibrate(self, outputs: np.ndarray, labels: Sequence[str]) -> State:
        errors = np.sort(np.abs(self.targets(labels) - outputs)[:, 0])
        rank = math.ceil((len(errors) + 1) * self.coverage)
        return {"reach": float(errors[rank - 1])} if rank <= len(errors) else {}

    def _compute_answers(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        scaled = outputs + self._get_half_width(calibration) * np.array([0, -1, 1])
        values = self.mean + self.spread * (
            scaled.clip(-MAX_LOG_Z_SCORE, MAX_LOG_Z_SCORE) if self.log else scaled
        )
        values = np.exp(values) - self.shift if self.log else values
        return [{"value": value, "interval": interval} for value, *interval in values.tolist()]

    def _get_half_width(self, calibration: State) -> float:
        """Return the interval's half-width in standard deviations, or Chebyshev's bound if uncalibrated."""
        return calibration.get("reach", (1 - self.coverage) ** -0.5)

    def describe(self, answer: Answer) -> str:
        value, low, high = (
            f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in (answer["value"], *answer["interval"])
        )
        return f"{value} ({low} to {high})"

    def scores(self, answers: Sequence[Answer], labels: Sequence[str]) -> np.ndarray:
        return np.abs([answer["value"] for answer in answers] - _parse_labels(labels))

    def metrics(self, answers: Sequence[Answer], labels: Sequence[str]) -> dict[str, Any]:
        from sklearn.metrics import r2_score, root_mean_squared_error

        expected, predicted = _parse_labels(labels), [answer["value"] for answer in answers]
        low, high = np.array([answer["interval"] for answer in answers]).T
        return {
            "r2": float(r2_score(expected, predicted)) if len(expected) > 1 else None,
            "rmse": float(root_mean_squared_error(expected, predicted)),
            "coverage": float(((low <= expected) & (expected <= high)).mean()),
        }

    def export(self, outputs: "Tensor", calibration: State) -> Mapping[str, "Tensor"]:
        scaled = outputs + self._get_half_width(calibration) * outputs.new_tensor([0, -1, 1])
        values = self.mean + self.spread * (
            scaled.clamp(-MAX_LOG_Z_SCORE, MAX_LOG_Z_SCORE) if self.log else scaled
        )
        values = values.exp() - self.shift if self.log else values
        return {"value": values[:, 0], "interval": values[:, 1:]}


def _find_total_row(values: np.ndarray) -> int | None:
    """Return the index of a value that is the sum of all other values, or of all preceding values."""
    counts, magnitudes = np.cumsum(values != 0), np.abs(values)
    if not len(values) or counts[-1] <= MIN_TOTAL_TERMS:
        return None
    # A spreadsheet sums its cells before it rounds them for CSV export.
    step = 1 if (values % 1 == 0).all() else 0.1
    tolerance = np.minimum(step * np.sqrt(counts[-1]), 1e-4 * min(counts[-1], 100) * magnitudes)
    is_total = (np.abs(values.sum() - 2 * values) <= tolerance) | (
        (np.abs(values.cumsum() - 2 * values) <= tolerance) & (counts > MIN_SUBTOTAL_TERMS)
    )
    if values.min() < 0 < values.max():
        # With mixed signs the values cancel, so an ordinary value often equals such a sum by chance.
        is_likely = magnitudes > 2 * np.sort(magnitudes)[-2]
        is_likely[-1] |= 2 * len(set(values)) > len(values)
        is_total &= is_likely
    return int(is_total.argmax()) if is_total.any() else None


def _parse_labels(labels: Sequence[str]) -> np.ndarray:
    return np.array(labels, np.float64)
