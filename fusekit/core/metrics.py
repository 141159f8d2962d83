"""Task metrics, calibration error and precision thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusekit.core.errors import ConfigError
from fusekit.core.interfaces.tasks import Answer, Metric, Task

TARGET_PRECISION = 0.95
"""The precision that `sort` requires. It is also the confidence threshold if no threshold reaches it."""
FALLBACK_THRESHOLD = 0.8
PRECISION_TARGETS = (TARGET_PRECISION, 0.99)
SUFFICIENT_SAMPLE_FACTOR = 5
"""With this multiple of the minimum sample size, a missed precision is not attributed to lack of data."""


def confidence_metrics(confidence: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """Return the accuracy interval, calibration error and precision thresholds.

    Args:
        confidence: The confidence of every prediction, of shape [records].
        right: A boolean mask of the correct predictions, of shape [records].
    """
    return {
        "accuracy_bounds": compute_wilson_interval(int(right.sum()), len(right)),
        "calibration_error": compute_calibration_error(confidence, right),
        "thresholds": {
            f"{target:g}": find_precision_threshold(target, confidence, right) for target in PRECISION_TARGETS
        },
    }


def check_metric(task: Task) -> None:
    """Raise `ConfigError` if `task` renames an inherited metric without overriding `scores`."""
    defining_class = next(base for base in type(task).__mro__ if "scores" in vars(base))
    inherited = getattr(defining_class, "metric", None)
    if isinstance(inherited, Metric) and inherited.name != task.metric.name:
        raise ConfigError(
            f'{type(task).__name__}.metric is "{task.metric.name}", but it inherits `scores` from '
            f'{defining_class.__name__}, which computes "{inherited.name}". Override `scores`, or keep the '
            "metric."
        )


def compute_metrics(task: Task, answers: Sequence[Answer], labels: Sequence[str]) -> dict[str, Any]:
    """Return the mean of `task.scores`, the record count and `task.metrics`, in that order."""
    value = float(task.scores(answers, labels).mean())
    metrics = {task.metric.name: value, "count": len(labels), **task.metrics(answers, labels)}
    if not np.isclose(metrics[task.metric.name], value, equal_nan=True):
        raise ConfigError(
            f'{type(task).__name__}.metrics gives {metrics[task.metric.name]:.4g} for "{task.metric.name}", '
            f"but the mean of its `scores` is {value:.4g}. Make them agree, or rename one of the two."
        )
    return metrics


def compute_wilson_interval(success_count: float, count: float, z: float = 1.959964) -> list[float]:
    """Return the Wilson score interval of `success_count / count`. The default `z` gives 95% coverage."""
    center = success_count + z * z / 2
    margin = z * (success_count * (count - success_count) / count + z * z / 4) ** 0.5
    return [max(0.0, (center - margin) / (count + z * z)), min(1.0, (center + margin) / (count + z * z))]


def compute_reliability_bins(
    confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = 10
) -> list[tuple[float, float, int]]:
    """Return (mean confidence, accuracy, count) for the non-empty equal-width confidence bins."""
    bin_indices = np.minimum((confidence * bin_count).astype(int), bin_count - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return [
        (float(confidence[mask].mean()), float(is_correct[mask].mean()), int(mask.sum())) for mask in masks
    ]


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE) over ten equal-width bins."""
    bins = compute_reliability_bins(confidence, is_correct)
    return sum(abs(mean - accuracy) * count for mean, accuracy, count in bins) / len(is_correct)


def compute_precision_curve(
    confidence: np.ndarray, is_correct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct thresholds in descending order, with the accepted and correct counts at them."""
    order = np.argsort(-confidence, kind="stable")
    last_indices = np.flatnonzero(np.diff(confidence[order], append=-1))
    return confidence[order][last_indices], last_indices + 1, np.cumsum(is_correct[order])[last_indices]


def find_precision_threshold(target: float, confidence: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the lowest `threshold` that reaches `target` precision, or `None` and a `reason`."""
    thresholds, accepted_counts, correct_counts = compute_precision_curve(confidence, is_correct)
    # By the rule of three, a smaller sample cannot demonstrate `target` even with no errors.
    min_count = round(3 / (1 - target))
    [candidates] = np.nonzero((correct_counts >= target * accepted_counts) & (accepted_counts >= min_count))
    if not len(candidates):
        reason = f"too little data to say: that takes {min_count} answers this precise"
        if len(is_correct) >= SUFFICIENT_SAMPLE_FACTOR * min_count:
            reason = f"no threshold gives {min_count} answers this precise"
        return {"threshold": None, "reason": reason}
    accepted_count, correct_count = int(accepted_counts[candidates[-1]]), int(correct_counts[candidates[-1]])
    return {
        "threshold": float(thresholds[candidates[-1]]),
        "precision": correct_count / accepted_count,
        "precision_bounds": compute_wilson_interval(correct_count, accepted_count),
        "coverage": accepted_count / len(is_correct),
        "coverage_bounds": compute_wilson_interval(accepted_count, len(is_correct)),
    }
