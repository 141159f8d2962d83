"""File documents as they arrive. File system events only trigger a listing of the inbox."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import watchfiles

from fusekit.apps.sort.filing import Filing
from fusekit.apps.sort.naming import is_text
from fusekit.apps.sort.open_files import OpenFileDetector
from fusekit.apps.sort.pending_files import PendingFiles, get_record_version
from fusekit.apps.sort.predictor import SortPredictor
from fusekit.apps.sort.sorter import Sorter
from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset, Record
from fusekit.data.documents import get_document_suffixes
from fusekit.inference.classifier import load
from fusekit.inference.run.directory import MANIFEST_FILE
from fusekit.inference.segmentation.separators import SeparatorPaths

logger = logging.getLogger(__name__)

DEBOUNCE_SECONDS = 1.5
HOLD_SECONDS = 20.0
TICK_MILLISECONDS = 250
POLL_MILLISECONDS = 1000
BATCH_SIZE = 100
# Events can be lost, so the inbox is also listed periodically, using at most this fraction of a core.
RESCAN_SECONDS, MAX_RESCAN_CPU_FRACTION = 5.0, 0.01
# The initial and the maximum delay of the exponential backoff.
OUTAGE_BACKOFF_SECONDS = 1.0, 10.0
BAD_FILE_BACKOFF_SECONDS = 60.0, 3600.0


def watch(
    run: str | os.PathLike[str],
    inbox: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    move: bool = False,
    hold: float = HOLD_SECONDS,
    min_confidence: float | None = None,
    early_exit: bool = True,
    split: bool = False,
    separators: SeparatorPaths = (),
    on_filing: Callable[[Filing], None] = lambda filing: None,
    stop: threading.Event | None = None,
    **loading: Any,
) -> None:
    """Sort `inbox` continuously until `stop` is set. All other arguments are those of `sort`.

    Filing is retried while a disk is full or a directory is missing. A retrained `run` is reloaded.

    Args:
        run: A run directory.
        hold: With `move`, the seconds for which a filed multi-page format must be unchanged before it is
            removed, so that a scanner can append pages. Also the time for which a text awaits its scan.
        on_filing: Called for every filed document, and once for every failing one.
        stop: Ends the call after the current document.
        **loading: Options of `fusekit.load`.
    """
    sorter = Sorter(inbox, to, move=move)
    reloader = _RunReloader(
        Path(run), lambda: SortPredictor(load(run, **loading), min_confidence, early_exit, split, separators)
    )
    sorter.store.create_root(require_log=True)
    logger.info("Watching %s, using %s.", inbox, reloader.predictor.classifier.engine)
    _Watcher(sorter, reloader, hold, on_filing, stop or threading.Event()).run_loop()


class _RunReloader:
    """Replaces `predictor` when the run in `directory` is retrained."""

    def __init__(self, directory: Path, load_predictor: Callable[[], SortPredictor]) -> None:
        self._directory, self._load_predictor = directory, load_predictor
        self._version = self._get_version()
        self.predictor = load_predictor()

    def _get_version(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = (self._directory / MANIFEST_FILE).stat()  # Training writes this file last.
            return status.st_ino, status.st_mtime_ns
        return None

    def reload_if_changed(self) -> None:
        version = self._get_version()
        if version in (None, self._version):
            return
        try:
            predictor = self._load_predictor()
        except (FusekitError, OSError) as error:
            logger.warning(
                "Continuing with the previous run, because the new one cannot be loaded: %s", error
            )
        else:
            if self._get_version() != version:
                return  # It changed again during the load.
            self.predictor = predictor
            logger.info("Using the new run in %s.", self._directory)
        self._version = version


class _Watcher:
    def __init__(
        self,
        sorter: Sorter,
        reloader: _RunReloader,
        hold_seconds: float,
        on_filing: Callable[[Filing], None],
        stop: threading.Event,
    ) -> None:
        self._sorter, self._reloader, self._hold_seconds = sorter, reloader, hold_seconds
        self._on_filing, self._stop = on_filing, stop
        self._pending = PendingFiles(DEBOUNCE_SECONDS, lambda path: sorter.inbox.open_files.is_open(path))
        self._next_scan_time = -math.inf
        self._reported_outage: str | None = None
        self._is_note_reported: dict[str, bool] = {}

    def run_loop(self) -> None:
        for has_changed in self._generate_ticks():
            if has_changed or time.monotonic() >= self._next_scan_time:
                while self._process_batch() and not self._stop.is_set():
                    pass

    def _generate_ticks(self) -> Iterator[bool]:
        """Yield whether the inbox may have changed, at least every `TICK_MILLISECONDS`, until stopped."""
        inbox = self._sorter.inbox
        while not self._stop.is_set():
            identity, inbox.open_files = _get_directory_identity(inbox.root), OpenFileDetector()
            events = watchfiles.watch(
                inbox.root,
                watch_filter=None,
                debounce=2 * TICK_MILLISECONDS,
                stop_event=self._stop,
                rust_timeout=TICK_MILLISECONDS,
                yield_on_timeout=True,
                force_polling=inbox.open_files.is_remote(inbox.root) or None,  # Remote writes send no events.
                poll_delay_ms=POLL_MILLISECONDS,
                ignore_permission_denied=True,
            )
            # If the directory is missing or the system's watch limit is reached, fall back to polling.
            with suppress(OSError, RuntimeError), closing(events):
                for changes in events:
                    yield bool(changes)
                    if _get_directory_identity(inbox.root) != identity:  # It was replaced or remounted.
                        break
            if not self._stop.wait(POLL_MILLISECONDS / 1000):
                yield True

    def _process_batch(self) -> bool:
        """List the inbox and file up to `BATCH_SIZE` ready documents. Return whether there were any."""
        self._reloader.reload_if_changed()
        start_time, start_cpu_time = time.monotonic(), time.thread_time()
        try:
            os.scandir(self._sorter.inbox.root).close()
            self._sorter.store.check_mounted()
            dataset = self._sorter.list_pending(self._reloader.predictor)
        except OSError as error:
            self._report_outage(f"{error.filename}: {error.strerror}")
            self._next_scan_time = start_time + OUTAGE_BACKOFF_SECONDS[0]
            return False
        now, entries = time.monotonic(), self._sorter.store.journal.entries
        expects_scans = not (entries and is_text(entries[-1].to))
        self._pending.update(dataset.records, now, self._hold_seconds if expects_scans else 0)
        interval = max(RESCAN_SECONDS, (time.thread_time() - start_cpu_time) / MAX_RESCAN_CPU_FRACTION)
        self._report_notes(dataset.notes)
        ready = list(
            islice((record for record in dataset.records if self._pending.is_ready(record, now)), BATCH_SIZE)
        )
        if ready:
            self._file_records(ready, now)
        self._next_scan_time = min(now + interval, self._pending.get_next_due_time())
        return bool(ready)

    def _file_records(self, records: list[Record], now: float) -> None:
        predictor, held_ids = self._reloader.predictor, set()
        multipage_suffixes = tuple(get_document_suffixes(multipage_only=True))
        for record in records:
            pending = self._pending.by_id[record.id]
            pending.due_time = math.inf
            release_time = pending.changed_time + self._hold_seconds
            if self._sorter.move and record.id.lower().endswith(multipage_suffixes) and now < release_time:
                held_ids.add(record.id)
                pending.due_time = release_time
        records_by_path = {self._sorter.get_display_path(record): record for record in records}
        valid_records = predictor.classifier.admit(Dataset(records, {}))
        for filing in self._sorter.file_records(valid_records, predictor, held_ids, self._stop.is_set):
            if filing.error:
                self._schedule_retry(records_by_path[filing.path], filing)
            elif not filing.earlier:
                self._reported_outage = None
                self._on_filing(filing)

    def _schedule_retry(self, record: Record, filing: Filing) -> None:
        pending = self._pending.by_id[record.id]
        if get_record_version(record) != pending.version:  # It was incomplete, or it was removed.
            pending.due_time = time.monotonic() + DEBOUNCE_SECONDS
            return
        initial_delay, max_delay = OUTAGE_BACKOFF_SECONDS if filing.temporary else BAD_FILE_BACKOFF_SECONDS
        pending.due_time = time.monotonic() + min(
            initial_delay * 2 ** min(pending.failure_count, 16), max_delay
        )
        pending.failure_count += 1
        if filing.error != pending.reported_error:
            pending.reported_error = filing.error
            if filing.temporary:
                self._report_outage(str(filing.error))
            else:
                self._on_filing(filing)

    def _report_outage(self, message: str) -> None:
        if message != self._reported_outage:
            self._reported_outage = message
            logger.warning("Waiting: %s.", message)

    def _report_notes(self, notes: list[str]) -> None:
        """Log a note once, on its second consecutive listing, which skips a scanner's temporary files."""
        for note in notes:
            if self._is_note_reported.get(note) is False:
                logger.info("%s", note)
        self._is_note_reported = {note: note in self._is_note_reported for note in notes}


def _get_directory_identity(directory: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = directory.stat()
        return status.st_dev, status.st_ino
    return None
