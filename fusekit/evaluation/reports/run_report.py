"""Render the HTML report of a run from its saved metrics and predictions."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tomli_w

from fusekit.core.metrics import compute_precision_curve, compute_reliability_bins
from fusekit.evaluation import held_out
from fusekit.evaluation.reports.charts import (
    Chart,
    Series,
    create_axis,
    create_learning_chart,
    create_log_axis,
)
from fusekit.evaluation.reports.metric_format import MetricFormat
from fusekit.evaluation.reports.rendering import capitalize_first, map_strings, redact_paths, write_html
from fusekit.inference.run.directory import REPORT_FILE, Run

if TYPE_CHECKING:
    from fusekit.evaluation.excerpts import Excerpt

MAX_MISPREDICTIONS = 12
MAX_MATRIX_CLASSES = 50
MAX_SCATTER_POINTS = 1000


def write_run_report(
    run: Run, path: Path | None = None, excerpts: Mapping[str, "Excerpt"] | None = None, name: str = ""
) -> Path:
    """Write the report to `path`, by default in `run.directory`. `excerpts` is keyed by content hash."""
    split = held_out.get_primary_split(run)
    scores, predictions = (run.metrics[split], run.predictions.get(split, {})) if split else ({}, {})
    metric, mispredictions = run.manifest.metric, held_out.list_mispredictions(run)
    has_confidence = predictions and "thresholds" in scores
    return write_html(
        "run.html.jinja",
        path or run.directory / REPORT_FILE,
        sources=[run.directory] if path else [],
        # Training writes the report into the staging directory, before the rename.
        name=name or run.directory.resolve().name.removesuffix(".partial"),
        manifest=run.manifest,
        metric=metric,
        formatter=MetricFormat(metric, scores.get(metric.name, 1)),
        config=run.table,
        toml=tomli_w.dumps(map_strings(redact_paths, run.table)),
        split_sizes=Counter(row["split"] for row in run.split),
        splits={
            title: run.metrics[key] | {"bounds": held_out.compute_metric_interval(run, key)}
            for key, title in held_out.SPLIT_TITLES.items()
            if key in run.metrics
        },
        branches=_get_active_branches(run.table, run.manifest.dropped),
        learning_charts=_plot_learning_curves(run),
        step_count=len(run.history),
        mispredictions=mispredictions[:MAX_MISPREDICTIONS],
        misprediction_count=len(mispredictions),
        is_segmentation_only=held_out.is_segmentation_only(run),
        excerpts=excerpts or {},
        scores=scores,
        scalar_metrics={
            key: value
            for key, value in scores.items()
            if isinstance(value, int | float) and key not in (metric.name, "count")
        },
        confidence=_plot_confidence(predictions, run.manifest.threshold) if has_confidence else None,
        has_fitted_threshold=held_out.has_fitted_threshold(run),
        confusions=_list_top_confusions(scores) if "confusion" in scores else None,
        scatter=_plot_predicted_values(predictions) if "value" in predictions else None,
    )


def _plot_predicted_values(predictions: dict[str, list]) -> Chart | None:
    """Plot predicted against true values, on logarithmic axes if they span a factor of 100."""
    try:
        points = np.array([predictions["label"], predictions["value"]], float).T
    except (TypeError, ValueError):
        return None  # A plugin task's `value` may be non-numeric.
    points = points[:: math.ceil(len(points) / MAX_SCATTER_POINTS)]
    axis_factory = create_log_axis if 0 < 100 * points.min() < points.max() else create_axis
    x, y = axis_factory("True", points.flat), axis_factory("Predicted", points.flat)
    diagonal = Series("", [(x.low, x.low), (x.high, x.high)], "guide")
    return Chart(x, y, [diagonal, Series("", points.tolist(), "c0 dots", [2.5] * len(points))], height=360)


def _plot_confidence(predictions: dict[str, list], threshold: float) -> dict[str, Any]:
    """Return the reliability diagram, the precision-coverage curve and its point at `threshold`."""
    confidence, is_correct = np.array(predictions["confidence"]), np.array(predictions["score"]) > 0
    bins = compute_reliability_bins(confidence, is_correct)
    max_count = max(count for _, _, count in bins)
    radii = [round(2 + 6 * (count / max_count) ** 0.5, 1) for _, _, count in bins]
    calibration = Chart(
        create_axis("Confidence", (0, 1), as_percent=True),
        create_axis("Right", (0, 1), as_percent=True),
        [Series("", [(0, 0), (1, 1)], "guide"), Series("", [row[:2] for row in bins], "c0 thin", radii)],
    )
    _, accepted_counts, correct_counts = compute_precision_curve(confidence, is_correct)
    precisions = correct_counts / accepted_counts
    curve = list(zip(accepted_counts / len(is_correct), precisions, strict=True))
    series, operating_point = [Series("", [(0, curve[0][1]), *curve])], None
    if (is_accepted := confidence >= threshold).any():
        operating_point = float(is_accepted.mean()), float(is_correct[is_accepted].mean())
        series.append(Series("", [operating_point], "c1", [4.5]))
    coverage = Chart(
        create_axis("Records answered, surest first", (0, 1), as_percent=True),
        create_axis("Right", (0.9, 1, *precisions), as_percent=True),
        series,
    )
    return {"calibration": calibration, "coverage": coverage, "operating_point": operating_point}


def _list_top_confusions(scores: dict[str, Any]) -> list[tuple[str, str, int]] | None:
    """Return the 20 largest off-diagonal cells, or `None` for at most `MAX_MATRIX_CLASSES` classes."""
    labels = scores["labels"]
    if len(labels) <= MAX_MATRIX_CLASSES:
        return None
    errors = np.array(scores["confusion"]) * ~np.eye(len(labels), dtype=bool)
    cells = [(labels[row], labels[column], errors[row, column]) for row, column in np.argwhere(errors)]
    return sorted(cells, key=lambda cell: -cell[2])[:20]


def _plot_learning_curves(run: Run) -> dict[str, Chart | None]:
    def create_series(name: str, key: str, style: str) -> Series:
        points = [(entry["epoch"], entry[key]) for entry in run.history if key in entry]
        return Series(name, points, style, [2.5] * len(points) if len(points) <= 15 else ())

    best_epoch, metric = run.manifest.best_epoch, run.manifest.metric
    x_title, title = "Iteration" if best_epoch is None else "Epoch", capitalize_first(metric.title)
    line = (best_epoch, "kept") if best_epoch else None
    losses = [create_series("training", "loss", "c0"), create_series("validation", "val_loss", "c1")]
    scores = [create_series("validation", f"val_{metric.name}", "c1")]
    return {
        "Loss": create_learning_chart(x_title, "Loss", losses, as_percent=False, reference_line=line),
        title: create_learning_chart(x_title, title, scores, as_percent=metric.is_share, reference_line=line),
    }


def _get_active_branches(config: dict[str, Any], dropped: list[str]) -> dict[str, dict[str, Any]]:
    """Return the tables of the branches that are enabled, have a nonzero alpha and are not in `dropped`."""
    alphas = config["fusion"].get("alphas")
    unused = [name for name, alpha in alphas.items() if not alpha] if isinstance(alphas, dict) else []
    return {
        name: branch | {"input": [branch["input"]] if isinstance(branch["input"], str) else branch["input"]}
        for name, branch in config["branches"].items()
        if branch.get("enabled", True) and name not in unused + dropped
    }
