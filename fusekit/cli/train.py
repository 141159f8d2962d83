"""The `fusekit train` command."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line, print_metrics
from fusekit.cli.split import print_segmentation_metrics
from fusekit.core.console import escape_control_characters

if TYPE_CHECKING:
    from fusekit.inference.run.directory import Run

SUFFICIENT_MULTI_PAGE_COUNT = 20


@click.command("train")
@options.config
@options.data
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="RUN", help="The run directory. [default: runs/NAME]"
)
@click.option(
    "--unlabelled", multiple=True, metavar="PATH", help="Unlabelled documents, for pseudo-labelling."
)
@click.option("--classes", multiple=True, metavar="A,B", help="Zero-shot classes. Requires --unlabelled.")
@options.overrides
@click.option("--resume", is_flag=True, help="Resume an interrupted run.")
@options.overwrite_run
@options.skip_unreadable
@options.allow_remote
def run_command(
    overrides: tuple[str, ...], skip_unreadable: bool, classes: tuple[str, ...], **arguments: Any
) -> None:
    """Train CONFIG, which is a TOML file, "fast" or, by default, "recommended"."""
    if skip_unreadable:
        overrides += ("data.skip_unreadable=true",)
    _print_summary(fusekit.train(overrides=overrides, classes=",".join(classes), **arguments).run)


def _print_summary(run: "Run") -> None:
    titles = {"test": "Test", "cross_validation": "Cross-validated", "val": "Validation"}
    if run.predictions.get("test") == run.predictions.get("cross_validation"):
        del titles["test"]  # In few-shot training, the test metrics are the cross-validation metrics.
    if split := next((split for split in titles if split in run.metrics), None):
        print_line()
        print_metrics(f"{titles[split]} {run.manifest.metric.title}", run.manifest.metric, run.metrics[split])
        if weights := run.metrics[split]["branch_weights"]:
            print_line(
                f"Branch weights: {', '.join(f'{name} {weight:.2f}' for name, weight in weights.items())}."
            )
        _print_boundary_metrics(run, run.metrics[split])
    else:
        print_line(f"No record was held out, so the {run.manifest.metric.title} is unknown.")
    for line in _format_notes(run):
        print_line(escape_control_characters(line))
    print_line(f"\nSaved {run.directory}, with {run.directory / 'report.html'}. Next:")
    example_input = "new-rows.csv" if run.manifest.columns else "some-scans/"
    quoted_run = shlex.quote(str(run.directory))
    if run.table["task"]["kind"] != "split":
        print_line(f"  fusekit predict {quoted_run} {example_input}")
    if not run.manifest.no_boundaries:
        print_line(f"  fusekit split {quoted_run} stack.pdf --to parts/")


def _print_boundary_metrics(run: "Run", scores: dict[str, Any]) -> None:

    # A small test split may contain too few multi-page documents.
    candidates = [metrics["stacks"] for metrics in (scores, *run.metrics.values()) if "stacks" in metrics]
    if candidates:
        print_segmentation_metrics(
            max(candidates, key=lambda item: min(item["multi_page"], SUFFICIENT_MULTI_PAGE_COUNT))
        )
    elif run.manifest.no_boundaries and not run.manifest.columns:
        print_line(run.manifest.describe_missing_boundary_model())


def _format_notes(run: "Run") -> Iterator[str]:
    manifest, format_value = run.manifest, run.manifest.metric.show
    if manifest.best_epoch:
        yield f"Kept epoch {manifest.best_epoch} of {len(run.history)}."
    if sources := manifest.text_sources:
        counts = ", ".join(f"{source} {count}" for source, count in sources.items())
        yield f"Pages by where their text came from: {counts}."
    if (check := manifest.through_ocr) and "reason" in check:
        yield f"The {manifest.metric.title} through OCR was not measured: {check['reason']}"
    elif check:
        yield (
            f"On {check['count']} held-out documents: {format_value(check['ocr'])} through real OCR, "
            f"{format_value(check['supplied'])} with their supplied text."
        )
    for branch_subset, threshold in manifest.exit_thresholds.items():
        yield f"Early exit: nothing more is read when {branch_subset} is {threshold:.1%} sure."
    if manifest.stages and not manifest.exit_thresholds:
        yield "Early exit is off: too few held-out documents show that it would be safe."
    yield from manifest.notes
