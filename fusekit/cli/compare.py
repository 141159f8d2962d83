"""The `fusekit compare` command."""

import logging
from pathlib import Path

import click

import fusekit
from fusekit.cli import options

logger = logging.getLogger(__name__)


@click.command("compare")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.baseline
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["terminal", "csv", "markdown", "latex"]),
    default="terminal",
    show_default=True,
)
@click.option("--per-class", is_flag=True, help="Add each class's accuracy, or each label's F1.")
def run_command(runs: tuple[Path, ...], baseline: str | None, output_format: str, per_class: bool) -> None:
    """Test whether runs, or the variants in a sweep directory, differ significantly."""
    from fusekit.evaluation.reports.comparison_tables import format_comparison, list_comparison_notes

    comparison = fusekit.compare(runs, baseline=baseline)
    click.echo(format_comparison(comparison, output_format, per_class=per_class), nl=False)
    for line in list_comparison_notes(comparison) if output_format == "csv" else ():
        logger.info(line)
