"""`fusekit suggest`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

import click

import fusekit
from fusekit.cli import options
from fusekit.core.console import escape_control_characters, format_percent

logger = logging.getLogger(__name__)


@click.command("suggest")
@click.argument("pile")
@click.option(
    "--run", type=click.Path(path_type=Path), metavar="RUN", help="A run trained on the labels so far."
)
@click.option("--count", type=click.IntRange(1), default=40, metavar="N", help="How many.  [default: 40]")
@click.option(
    "--format", "output_format", type=click.Choice(["text", "jsonl"]), default="text", show_default=True
)
@click.option("--config", metavar="CONFIG", help="With no run, what compares the documents, such as fast.")
@options.allow_remote
def run_command(
    pile: str, run: Path | None, count: int, output_format: str, config: str | None, allow_remote: bool
) -> None:
    """Lists the documents in PILE that are most worth labelling next."""
    failed_paths = []

    def report_error(path: str, error: str) -> None:
        failed_paths.append(path)
        logger.error("%s: %s", path, error)

    suggestions = fusekit.suggest(
        pile, run, count=count, config=config, allow_remote=allow_remote, on_error=report_error
    )
    for suggestion in suggestions:
        if output_format == "jsonl":
            click.echo(
                json.dumps({key: value for key, value in asdict(suggestion).items() if value is not None})
            )
        elif suggestion.guess is None:
            click.echo(escape_control_characters(suggestion.path))
        else:
            confidence = (
                "" if suggestion.confidence is None else f", {format_percent(suggestion.confidence, 0)}"
            )
            click.echo(
                escape_control_characters(f"{suggestion.path}  (best guess: {suggestion.guess}{confidence})")
            )
    if len(suggestions) < count:
        logger.info("Only %d documents in %s are left to label.", len(suggestions), pile)
    raise SystemExit(bool(failed_paths))
