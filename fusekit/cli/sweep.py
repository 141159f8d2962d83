"""The `fusekit sweep` command."""

from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options


@click.command("sweep")
@options.config
@options.data
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The sweep directory. [default: runs/NAME-sweep]",
)
@click.option("--vary", multiple=True, metavar="KEY=V1,V2", help="Try each value. Repeat it for a grid.")
@click.option("--seeds", type=int, metavar="N", help="Train each variant with N seeds. [default: 1]")
@click.option("--folds", type=int, metavar="K", help="Pool the data and run K-fold cross-validation.")
@options.overrides
@options.baseline
@click.option("--resume", is_flag=True, expose_value=False, help="Resume a sweep, which is the default.")
@options.skip_unreadable
@options.allow_remote
def run_command(overrides: tuple[str, ...], skip_unreadable: bool, **arguments: Any) -> None:
    """Train and compare variants of CONFIG, which defaults to "recommended"."""
    from fusekit.evaluation.reports.comparison_tables import format_comparison

    if skip_unreadable:
        overrides += ("data.skip_unreadable=true",)
    comparison = fusekit.sweep(overrides=overrides, **arguments)
    click.echo(format_comparison(comparison), nl=False)
    if comparison.failed:
        raise SystemExit(1)
