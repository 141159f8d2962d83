"""The `fusekit report` command."""

from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line
from fusekit.core.console import escape_control_characters


@click.command("report")
@options.run
@click.option("--with-pages", is_flag=True, help="Add thumbnails and text excerpts of the errors.")
@options.create_single_data_option("The current location of those pages. [default: the run's own data]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: RUN/report.html]")
@options.overwrite_file
@options.allow_remote
def run_command(**arguments: Any) -> None:
    """Regenerate the HTML report of RUN, a run or sweep directory."""
    print_line(escape_control_characters(f"Wrote {fusekit.report(**arguments)}."))
