"""The `fusekit explain` command."""

import json
import logging
import os
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line, print_table
from fusekit.core.console import escape_control_characters, format_percent

if TYPE_CHECKING:
    from fusekit.evaluation.explanation.results import Explanation

MAX_TABLE_ROWS = 10

logger = logging.getLogger(__name__)


@click.command("explain")
@options.run
@click.argument("file")
@click.option("--page", type=click.IntRange(1), metavar="N", help="[default: the most confident page]")
@click.option("--row", type=click.IntRange(1), metavar="N", help="The record of a table, counted from 1.")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: ./NAME.explanation.html]"
)
@options.overwrite_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON. HTML is then written only with --out.")
@options.no_early_exit
@options.engine
@options.device
@options.allow_remote
def run_command(
    run: Path,
    file: str,
    page: int | None,
    row: int | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    no_early_exit: bool,
    **load_options: Any,
) -> None:
    """Attribute RUN's prediction for FILE to branches, image regions and words."""
    from fusekit.evaluation.reports.rendering import check_output_file

    if out:
        check_output_file(out, overwrite=overwrite)
    classifier = options.load_classifier(run, **load_options)
    explanation = fusekit.explain(classifier, file, page=page, row=row, early_exit=not no_early_exit)
    if as_json:
        click.echo(json.dumps(explanation.table()))
    else:
        _print_explanation(explanation)
    if out or not as_json:
        path = fusekit.write_explanation(
            explanation, out or _find_unused_path(file), overwrite=overwrite, sources=[file]
        )
        logger.info("Wrote %s. It holds the document's content.", path)


def _find_unused_path(file: str) -> Path:
    suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
    paths = (Path(f"{Path(file).stem}{suffix}.explanation.html") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def _print_explanation(explanation: "Explanation") -> None:
    print_line(escape_control_characters(f"{explanation.path}: {explanation.summary}"))
    if explanation.branches:
        print_line()
        rows = (
            [branch.name, branch.formatted_share, format_percent(branch.confidence_without)]
            for branch in explanation.branches
        )
        print_table(["Branch", "Share", "Confidence without it"], rows)
    for kind, title in (("word", "Words"), ("cell", "Cells")):
        if items := explanation.strongest(kind)[:MAX_TABLE_ROWS]:
            print_line()
            rows = ([item.text, item.input, format_percent(item.confidence_without)] for item in items)
            print_table([f"{title} that counted", "In", "Confidence without it"], rows)
    for note in explanation.notes:
        print_line(escape_control_characters(note))
