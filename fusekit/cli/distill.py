"""The `fusekit distill` command."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line, print_table
from fusekit.core.console import escape_control_characters

if TYPE_CHECKING:
    from fusekit.inference.run.directory import Run


@click.command("distill")
@options.run
@click.option(
    "--unlabelled", multiple=True, required=True, metavar="PATH", help="Unlabelled documents to distill on."
)
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="SMALL", help="The new run. [default: runs/RUN-small]"
)
@click.option("--minutes", type=float, metavar="M", help="The training time limit.  [default: 8]")
@click.option("--data", multiple=True, metavar="D", help="RUN's labelled data, if it has moved.")
@click.option(
    "--reuse",
    type=click.Path(path_type=Path),
    metavar="RUN",
    help="Reuse a distilled run's encoder without training it.",
)
@options.overrides
@click.option("--resume", is_flag=True, help="Resume an interrupted distillation.")
@options.overwrite_run
@options.allow_remote
def run_command(run: Path, minutes: float | None, data: tuple[str, ...], **arguments: Any) -> None:
    """Distill RUN into a smaller, faster run, using unlabelled documents."""
    arguments |= {} if minutes is None else {"minutes": minutes}
    student = fusekit.distill(run, data=list(data) or None, **arguments).run
    print_line()
    print_table(["", "Teacher", "Small"], _format_comparison_rows(student))
    print_line()
    for line in _format_notes(student):
        print_line(line)
    print_line(f"\nSaved {student.directory}, with {student.directory / 'report.html'}. Next:")
    print_line(f"  fusekit predict {shlex.quote(str(student.directory))} some-scans/")


def _format_comparison_rows(student: "Run") -> Iterator[list[str]]:
    from fusekit.evaluation.held_out import SPLIT_TITLES

    summary, metric = student.distillation or {}, student.manifest.metric
    runs = summary["teacher"], summary["small"]
    if split := summary["split"]:
        yield [
            f"{SPLIT_TITLES[split].capitalize()} {metric.title}",
            *(metric.show(run["score"]) for run in runs),
        ]
    for condition, fraction in summary["agreement"].items():
        yield [
            f"Agreement on {summary['unseen_pages']} unseen unlabelled pages, {condition}",
            "",
            f"{fraction:.1%}",
        ]
    yield ["Time for a page", *(f"{1000 * run['page_seconds']:,.0f} ms" for run in runs)]
    yield ["Size", *(f"{run['bytes'] / 1e6:,.1f} MB" for run in runs)]


def _format_notes(student: "Run") -> Iterator[str]:
    summary = student.distillation or {}
    yield f"Distilled on {summary['pages']:,} pages, up to epoch {len(summary['history'])}."
    if image_exit := summary["image_alone"]:
        classes = escape_control_characters(", ".join(image_exit["classes"]))
        yield (
            f"It answers with no OCR when the image alone is {image_exit['threshold']:.1%} sure of "
            f"{classes}: {image_exit['share']:.0%} of the unseen unlabelled pages."
        )
    elif student.manifest.stages:
        yield "It never answers from the image alone, since the unlabelled data does not show it to be safe."
    yield from summary["warnings"]
