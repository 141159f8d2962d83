"""`fusekit sort`."""

import logging
import signal
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options

logger = logging.getLogger(__name__)


@click.command("sort")
@options.run
@click.argument("inbox", type=click.Path(path_type=Path))
@click.option(
    "--to", required=True, metavar="DIR", type=click.Path(path_type=Path), help="The output directory."
)
@click.option("--move", is_flag=True, help="Remove every filed document from INBOX.")
@click.option("--dry-run", is_flag=True, help="Print the target paths without changing any file.")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="File as unsure below P.  [default: the run's own threshold]",
)
@options.no_early_exit
@click.option("--split", is_flag=True, help="Split files into documents, and retain the originals.")
@options.separators
@click.option("--watch", is_flag=True, help="Keep running, and file documents as they arrive.")
@click.option(
    "--hold",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="With --watch, how long to wait for more pages, or for the scan of a text.  [default: 20]",
)
@options.overrides
@options.keep_cache
@options.engine
@options.device
@options.allow_remote
def run_command(
    run: Path,
    inbox: Path,
    to: Path,
    move: bool,
    dry_run: bool,
    min_confidence: float | None,
    no_early_exit: bool,
    split: bool,
    separators: tuple[str, ...],
    watch: bool,
    hold: float | None,
    **load_options: Any,
) -> None:
    """File the documents in INBOX into a directory per class, and uncertain ones into "unsure"."""
    if watch and dry_run:
        raise click.UsageError("--watch cannot be combined with --dry-run. Run --dry-run alone first.")
    if hold is not None and not watch:
        raise click.UsageError("--hold requires --watch. Add --watch, or remove --hold.")
    arguments: dict[str, Any] = {"move": move, "split": split, "separators": separators}
    arguments |= {"min_confidence": min_confidence, "early_exit": not no_early_exit}
    if watch:
        _watch_inbox(run, inbox, to, arguments | load_options | ({} if hold is None else {"hold": hold}))
        return
    classifier, on_filing = options.load_classifier(run, **load_options), partial(_print_filing, to)
    filings = fusekit.sort(classifier, inbox, to, dry_run=dry_run, on_filing=on_filing, **arguments)
    _log_summary(filings, "Would file" if dry_run else "Moved" if move else "Copied", to)
    raise SystemExit(any(filing.error for filing in filings))


def _watch_inbox(run: Path, inbox: Path, to: Path, arguments: dict[str, Any]) -> None:
    stop = threading.Event()

    def report_filing(filing: "fusekit.Filing") -> None:
        if filing.error:
            logger.error("%s remains in the inbox: %s", filing.path, filing.error)
        _print_filing(to, filing)

    def handle_signal(signal_number: int, frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)  # A second signal terminates immediately.
        threading.Thread(target=stop.set).start()  # The interrupted code may hold the event's lock.

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, handle_signal)
    fusekit.watch(run, inbox, to, on_filing=report_filing, stop=stop, **arguments)
    logger.info("Stopped.")


def _print_filing(to: Path, filing: "fusekit.Filing") -> None:
    from fusekit.core.console import escape_control_characters, format_percent

    if not filing.to or filing.earlier:
        return
    source, details = filing.path, []
    if filing.first_page:
        first, last = filing.first_page, filing.last_page
        source += f", page {first}" if first == last else f", pages {first}-{last}"
    elif filing.pages_read and (filing.pages or 1) > 1:
        details.append(f"{filing.pages_read} of {filing.pages} pages")
    if filing.reason:
        details += [filing.reason, f"best guess: {filing.guess}"] if filing.guess else [filing.reason]
    if filing.separators:
        details.append(f"separator pages dropped: {', '.join(map(str, filing.separators))}")
    suffix = f"  ({'; '.join(details)})" if details else ""
    line = f"{format_percent(filing.confidence):>6}  {source} -> {to / filing.to}{suffix}"
    click.echo(escape_control_characters(line))


def _log_summary(filings: list["fusekit.Filing"], verb: str, to: Path) -> None:
    from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, get_top_directory

    counts = Counter(get_top_directory(filing.to) for filing in filings if filing.to and not filing.earlier)
    breakdown = ", ".join(f"{count} {directory}" for directory, count in counts.most_common())
    logger.info("%s %d into %s%s.", verb, counts.total(), to, breakdown and f": {breakdown}")
    if stacks := {filing.path for filing in filings if filing.first_page}:
        logger.info(
            "Files cut into parts: %d. The originals go to %s.", len(stacks), to / ORIGINALS_DIRECTORY
        )
    if doubtful_count := sum(bool(filing.doubtful_pages) for filing in filings):
        logger.info("Parts with a doubtful cut: %d. `fusekit review` joins or cuts them.", doubtful_count)
    if skipped_count := sum(filing.earlier and not filing.doubtful_pages for filing in filings):
        logger.info("%d had been filed before.", skipped_count)
    if failures := [filing for filing in filings if filing.error]:
        logger.info("%d failed, and remain in the inbox:", len(failures))
        for filing in failures:
            logger.info("  %s: %s", filing.path, filing.error)
