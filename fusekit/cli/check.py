"""The `fusekit check` command."""

import logging

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line, print_table
from fusekit.core.console import escape_control_characters, first_few
from fusekit.core.records import SPLITS

logger = logging.getLogger(__name__)


@click.command("check")
@options.config
@options.data
@options.overrides
def run_command(config: str | None, data: list[str] | None, overrides: tuple[str, ...]) -> None:
    """Validate a config and its data without training."""
    result = fusekit.check(config, data=data, overrides=overrides)
    if result.counts:
        rows = ([name, *(counts[split] for split in SPLITS)] for name, counts in result.counts.items())
        print_table(["Class", *SPLITS], rows)
        print_line(
            f"{result.records} records; {len(result.blank)} blank; {len(result.unreadable)} unreadable."
        )
    lines = [*result.notes, *([f"Blank: {first_few(sorted(result.blank), 20)}."] if result.blank else [])]
    lines += [f"Unreadable: {name}: {error}" for name, error in sorted(result.unreadable.items())]
    for line in [*lines, ""]:
        print_line(escape_control_characters(line))
    rows = (
        [branch["name"], branch["input"], branch["encoder"], "yes" if branch["frozen"] else "no"]
        + [f"{branch[key]:,}" if key in branch else "?" for key in ("width", "parameters")]
        for branch in result.branches
    )
    print_table(["Branch", "Input", "Encoder", "Frozen", "Width", "Parameters"], rows)
    if result.trainable is not None:
        print_line(
            f"{result.trainable:,} trainable parameters with {result.classes} classes, before fitting."
        )
    for message in result.missing:
        logger.error(message)
    raise SystemExit(2 if result.missing else bool(result.unreadable))
