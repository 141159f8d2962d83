"""The `fusekit evaluate` command."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import format_interval, print_line, print_metrics
from fusekit.cli.split import print_segmentation_metrics
from fusekit.core.console import format_percent

logger = logging.getLogger(__name__)


@click.command("evaluate")
@options.run
@options.create_single_data_option("Labelled data, in any form that train takes.", required=True)
@options.as_json
@options.overrides
@options.engine
@options.device
@options.allow_remote
def run_command(run: Path, data: str, as_json: bool, **load_options: Any) -> None:
    """Score RUN on labelled data, using the test split if the data has one.

    Files from the run's training data are detected by content, excluded and counted.
    """
    classifier = options.load_classifier(run, cache=True, **load_options)
    scores = classifier.evaluate(data)
    if as_json:
        click.echo(json.dumps(scores))
    else:
        _print_evaluation(classifier.task.metric, scores)
    for name, error in scores["errors"].items():
        logger.error("%s: %s", name, error)
    raise SystemExit(bool(scores["errors"]))


def _format_threshold(threshold: float) -> str:
    """Round `threshold` down to three digits after its leading nines. Rounding up would lower coverage."""
    digits = 3 + int(-math.log10(max(1 - threshold, 1e-12)))
    return f"{math.floor(threshold * 10**digits) / 10**digits:.{digits}f}"


def _print_evaluation(metric: "fusekit.Metric", scores: dict[str, Any]) -> None:
    print_metrics(metric.title[0].upper() + metric.title[1:], metric, scores)
    if "stacks" in scores:
        print_segmentation_metrics(scores["stacks"])
    if early_exit := scores["early_exit"]:
        print_line(
            f"With early exit: {metric.show(early_exit[metric.name])}, "
            f"stopping early on {format_percent(early_exit['skipped'])} of raw scans."
        )
    for target, result in scores.get("thresholds", {}).items():
        if result["threshold"] is None:
            print_line(f"For {float(target):.0%} precision: {result['reason']}.")
            continue
        threshold = _format_threshold(result["threshold"])
        coverage, precision = (
            (format_percent(result[key]), format_interval(result[f"{key}_bounds"]))
            for key in ("coverage", "precision")
        )
        print_line(
            f"For {float(target):.0%} precision: --min-confidence {threshold} answers "
            f"{coverage[0]} of records ({coverage[1]}), "
            f"and is right on {precision[0]} of those ({precision[1]})."
        )
    for title, counts in (
        ("Answered as unsure, but scored", scores["unsure"]),
        ("Left out", scores["left_out"]),
    ):
        if any(counts.values()):
            print_line(
                f"{title}: {', '.join(f'{count} {reason}' for reason, count in counts.items() if count)}."
            )
