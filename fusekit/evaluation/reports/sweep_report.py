"""Render a `Comparison` as an HTML report."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from fusekit.evaluation.comparison import Comparison, Variant
from fusekit.evaluation.held_out import SPLIT_TITLES
from fusekit.evaluation.reports.charts import Axis, Chart, Series, create_axis, create_learning_chart
from fusekit.evaluation.reports.rendering import capitalize_first, redact_paths, write_html
from fusekit.inference.run.directory import REPORT_FILE, Run

COLOR_COUNT = 8


def write_sweep_report(comparison: Comparison, path: Path) -> Path:
    """Write the report to `path`, replacing any existing file."""
    variants, split, metric = comparison.variants, comparison.split, comparison.metric
    runs = [run for variant in variants for run in variant.runs]
    scores = [getattr(variant, split) for variant in variants]
    values = [value for score in scores for value in (*score.interval, *score.by_seed.values())]
    bounds = [bound for variant in variants if variant.difference for bound in variant.difference.interval]
    top_variants = _select_top_variants(comparison)
    return write_html(
        "sweep.html.jinja",
        path,
        name=comparison.name,
        comparison=comparison,
        split=SPLIT_TITLES[split],
        metric=metric,
        formatter=comparison.units,
        run_count=len(runs),
        report_urls=_get_report_urls(runs, path.resolve().parent),
        notes=[
            *dict.fromkeys(note for run in runs for note in run.manifest.notes),
            *comparison.caveats,
            *(f"No result from {name}: {cause}" for name, cause in comparison.failed.items()),
        ],
        score_axis=create_axis("", values, as_percent=metric.is_share),
        difference_axis=create_axis("", (0, *(comparison.units.scale * bound for bound in bounds))),
        alpha_charts={
            SPLIT_TITLES[key]: chart for key in ("val", "test") if (chart := _plot_alphas(comparison, key))
        },
        plotted_count=len(top_variants),
        learning_charts={
            "Training loss": _plot_mean_history(top_variants, "loss", "Loss", as_percent=False),
            f"Validation {metric.title}": _plot_mean_history(
                top_variants, f"val_{metric.name}", capitalize_first(metric.title), as_percent=metric.is_share
            ),
        },
    )


def _select_top_variants(comparison: Comparison) -> list[Variant]:
    """Return the baseline and the best variants on validation, at most `COLOR_COUNT` in total."""
    ranked = sorted(
        comparison.variants,
        key=lambda variant: (variant is not comparison.baseline, -variant.get_selection_score()),
    )
    names = {variant.name for variant in ranked[:COLOR_COUNT]}
    return [variant for variant in comparison.variants if variant.name in names]


def _get_report_urls(runs: Sequence[Run], base_directory: Path) -> dict[Run, str]:
    """Return relative URLs of the run reports under `base_directory`. Other paths could leak user names."""
    paths = {run: run.directory.resolve() / REPORT_FILE for run in runs}
    return {
        run: quote(os.fsencode(path.relative_to(base_directory).as_posix()))
        for run, path in paths.items()
        if path.is_relative_to(base_directory)
    }


def _get_line_style(index: int) -> str:
    return f"c{index % COLOR_COUNT}{' dashed' * (index >= COLOR_COUNT)}"


def _plot_mean_history(
    variants: Sequence[Variant], key: str, title: str, *, as_percent: bool
) -> Chart | None:
    """Plot the mean of the history's `key` over the runs of every variant, truncated to the shortest run."""
    series = []
    for index, variant in enumerate(variants):
        steps = zip(*(run.history for run in variant.runs), strict=False)
        points = [(step[0]["epoch"], fmean(entry[key] for entry in step)) for step in steps if key in step[0]]
        radii = [3] if len(points) == 1 else []
        series.append(Series(redact_paths(variant.name), points, _get_line_style(index), radii))
    first_runs = [variant.runs[0] for variant in variants]
    is_lbfgs = [run.manifest.best_epoch is None for run in first_runs if run.history]
    x_title = "Iteration" if all(is_lbfgs) else "Epoch, or L-BFGS iteration" if any(is_lbfgs) else "Epoch"
    return create_learning_chart(x_title, title, series, as_percent=as_percent)


def _plot_alphas(comparison: Comparison, split: str) -> Chart | None:
    """Plot the score on `split` against `fusion.alphas`, with a line per combination of other settings."""
    alphas = {variant.name: variant.alphas for variant in comparison.variants if variant.alphas}
    branches = list(dict.fromkeys(branch for table in alphas.values() for branch in table))
    vectors = {name: tuple(table.get(branch, 0) for branch in branches) for name, table in alphas.items()}
    grid = sorted(set(vectors.values()))
    if len(grid) < 2 or getattr(comparison.baseline, split) is None:
        return None
    lines = []
    for index, (name, variants) in enumerate(comparison.apart_from_alphas().items()):
        indices = (grid.index(vectors[variant.name]) for variant in variants)
        points = sorted(zip(indices, (getattr(variant, split).mean for variant in variants), strict=True))
        style = f"{_get_line_style(index)} thin"
        lines.append(Series(redact_paths(name), points, style, [3.5] * len(points)))
    ticks = [(float(index), "/".join(f"{alpha:.2g}" for alpha in row)) for index, row in enumerate(grid)]
    x = Axis(f"Alphas: {' / '.join(branches)}", -0.5, len(grid) - 0.5, ticks[:: 1 + len(grid) // 17])
    scores = [score for line in lines for _, score in line.points]
    y = create_axis(capitalize_first(comparison.metric.title), scores, as_percent=comparison.metric.is_share)
    return Chart(x, y, lines, height=300, bottom_margin=84)
