"""The `fusekit read` command."""

import json
import logging
from typing import Any

import click

import fusekit
from fusekit.cli import options
from fusekit.core.console import escape_control_characters

logger = logging.getLogger(__name__)


@click.command("read")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--format", "output_format", type=click.Choice(["text", "jsonl"]), default="text", show_default=True
)
@click.option("--config", metavar="CONFIG", help="A config or run directory, for its OCR settings.")
@options.overrides
@options.allow_remote
def run_command(paths: tuple[str, ...], output_format: str, **arguments: Any) -> None:
    """Print the text of each page as a model receives it."""
    has_errors = False
    for page in fusekit.read(paths, **arguments):
        has_errors |= "error" in page
        if output_format == "jsonl":
            click.echo(json.dumps(page))
        elif "error" in page:
            logger.error("%s: %s", page["path"], page["error"])
        else:
            source = "blank" if page["blank"] else page["source"] or "no text"
            rotation = f", turned {page['turned']} degrees" if page["turned"] else ""
            lines = [
                f"--- {page['path']}, page {page['page']} ({source}{rotation})",
                *page["text"].expandtabs().split("\n"),
            ]
            click.echo("\n".join(map(escape_control_characters, lines)))
    raise SystemExit(has_errors)
