"""Query the held-out metrics and predictions of a run."""

from typing import NamedTuple

import numpy as np

from fusekit.core.metrics import FALLBACK_THRESHOLD, TARGET_PRECISION
from fusekit.evaluation.statistics import compute_mean_interval
from fusekit.inference.run.directory import Run

SPLIT_TITLES = {"test": "test", "cross_validation": "cross-validated", "val": "validation"}
"""Display names of the held-out splits, in order of preference for reporting."""


class Misprediction(NamedTuple):
    id: str
    identity: str
    label: str
    answer: str
    score: float
    confidence: float | None = None


def get_primary_split(run: Run) -> str | None:
    return next((split for split in SPLIT_TITLES if split in run.metrics), None)


def compute_metric_interval(run: Run, split: str) -> tuple[float, float]:
    """Return the 95% confidence interval of the run's metric on `split`."""
    metric = run.manifest.metric
    if bounds := run.metrics[split].get(f"{metric.name}_bounds"):
        return bounds
    scores, groups = (np.array(run.predictions[split][key]) for key in ("score", "group"))
    return compute_mean_interval(scores[None], groups, is_proportion=metric.is_share)


def has_fitted_threshold(run: Run) -> bool:
    """Return whether the abstention threshold was fitted to `TARGET_PRECISION`, and is not a fallback."""
    return run.manifest.calibrated and run.manifest.threshold not in (FALLBACK_THRESHOLD, TARGET_PRECISION)


def is_segmentation_only(run: Run) -> bool:
    return run.manifest.metric.name == "cut_right"


def list_mispredictions(run: Run) -> list[Misprediction]:
    """Return the primary split's errors, by descending confidence if available, or else worst score first."""
    if (split := get_primary_split(run)) is None or is_segmentation_only(run) or run.manifest.is_bundle:
        return []
    predictions = run.predictions[split]
    columns = [predictions[key] for key in ("id", "identity", "label", "answer", "score")]
    if "thresholds" in run.metrics[split]:
        errors = [row for row in map(Misprediction, *columns, predictions["confidence"]) if not row.score]
        return sorted(errors, key=lambda row: row.confidence or 0, reverse=True)
    # `answer` orders its labels by probability and `label` by name, so they are compared as sets.
    rows = map(Misprediction, *columns)
    errors = [row for row in rows if set(row.answer.split("; ")) != set(row.label.split("; "))]
    return sorted(errors, key=lambda row: row.score, reverse=not run.manifest.metric.higher_is_better)
