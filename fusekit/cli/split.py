"""`fusekit split`."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options
from fusekit.core.console import escape_control_characters, format_percent

logger = logging.getLogger(__name__)


@click.command("split")
@options.run
@click.argument("paths", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Writes each document there.",
)
@click.option(
    "--format", "output_format", type=click.Choice(["table", "jsonl"]), default="table", show_default=True
)
@options.min_confidence
@options.separators
@options.overrides
@options.keep_cache
@options.engine
@options.device
@options.allow_remote
def run_command(
    paths: tuple[str, ...],
    to: Path | None,
    output_format: str,
    min_confidence: float,
    separators: tuple[str, ...],
    **load_options: Any,
) -> None:
    """Finds the documents in scanned stacks with RUN. The stacks themselves are never changed."""
    from fusekit.apps.split.parts_directory import exclude_written_parts, open_parts_directory

    classifier = options.load_classifier(**load_options)
    records = classifier.records(paths)
    if to:
        all_records, records = records, exclude_written_parts(records, to)
        if len(records) < len(all_records):
            logger.info(
                "Left out: %d that were written to %s as parts. To split them again, choose another --to.",
                len(all_records) - len(records),
                to,
            )
    if not records:
        raise fusekit.FusekitError(f"there is nothing to split in {', '.join(paths)}.")
    splitter = classifier.splitter(min_confidence=min_confidence, separators=separators)
    has_errors = False
    with open_parts_directory(to, paths) if to else nullcontext() as parts_directory:
        for record, parts in zip(records, splitter.split_records(records, show_progress=True), strict=True):
            if parts_directory and not parts[0].error:
                try:
                    parts_directory.write_parts(record, parts)
                except fusekit.InputError as error:
                    parts = [fusekit.Part(path=record.id, error=str(error))]
            has_errors |= bool(parts[0].error)
            for part in parts:
                click.echo(
                    json.dumps(part)
                    if output_format == "jsonl"
                    else escape_control_characters(_format_part(part, classifier.task))
                )
    raise SystemExit(has_errors)


def _format_part(part: "fusekit.Part", task: "fusekit.Task") -> str:
    width = max(map(len, [*task.outputs, "unsure"]))
    if part.error:
        return f"{'error':<{width}}  {'':>6}  {part.path}  ({part.error})"
    label = "unsure" if part.reason else task.describe(part)
    remarks = [part.reason] if part.reason else []
    if part.separators:
        remarks.append(f"separator pages dropped: {', '.join(map(str, part.separators))}")
    destination = f" -> {part['file']}" if "file" in part else ""
    suffix = f"  ({'; '.join(remarks)})" if remarks else ""
    confidence = format_percent(part.confidence)
    return f"{label:<{width}}  {confidence:>6}  {part.path}, {part.page_range}{destination}{suffix}"


def print_segmentation_metrics(metrics: dict[str, Any]) -> None:
    """Print the `metrics` of segmenting stacks that were built from held-out documents."""
    from fusekit.cli.display import print_line

    clauses = [f"{format_percent(metrics['cut_right'])} cut right"]
    if metrics["f1"] is not None:
        clauses.insert(0, f"F1 {metrics['f1']:.3f} on first pages")
    if metrics["cut_and_labelled_right"] is not None:
        clauses.append(f"{format_percent(metrics['cut_and_labelled_right'])} cut and labelled right")
    print_line(f"Splitting stacks of {metrics['documents']} held-out documents: {', '.join(clauses)}.")
    if metrics["multi_page"]:
        error_rate = format_percent(metrics["wrongly_cut"])
        print_line(
            f"Of the {metrics['multi_page']} with several pages, {error_rate} were wrongly cut when alone."
        )
