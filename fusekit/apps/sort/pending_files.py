"""Schedule the files of a watched inbox: debounce their changes, and track their retries."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fusekit.apps.sort.inbox import list_record_paths
from fusekit.apps.sort.naming import is_text
from fusekit.core.records import Record


@dataclass(slots=True)
class PendingFile:
    """The schedule of one document. Times are from `time.monotonic`, since a share's clock may be wrong.

    Attributes:
        version: The result of `get_record_version`.
        changed_time: When `version` was first observed.
        due_time: When the document is next processed.
        failure_count: The number of consecutive failed attempts.
        reported_error: The most recently reported error.
    """

    version: tuple[int, ...]
    changed_time: float
    due_time: float
    failure_count: int = 0
    reported_error: str | None = None


class PendingFiles:
    """The `PendingFile` of every record that is currently in the inbox.

    Args:
        debounce_seconds: How long a file must be unchanged and closed before it is filed.
        is_open: Returns whether a process is known to have a path open for writing.
    """

    def __init__(self, debounce_seconds: float, is_open: Callable[[Path], bool]) -> None:
        self._debounce_seconds, self._is_open = debounce_seconds, is_open
        self.by_id: dict[str, PendingFile] = {}

    def update(self, records: Sequence[Record], now: float, text_delay: float) -> None:
        """Track exactly `records`. A text without a scan is delayed by `text_delay` seconds."""
        previous, self.by_id = self.by_id, {}
        for record in records:
            pending, version = previous.get(record.id), get_record_version(record)
            if not pending or pending.version != version:
                delay = max(self._debounce_seconds, text_delay if is_text(record.id) else 0)
                pending = PendingFile(version, now, now + delay)
            self.by_id[record.id] = pending

    def is_ready(self, record: Record, now: float) -> bool:
        """Return whether `record` is due and closed. An open file is rescheduled."""
        pending = self.by_id[record.id]
        if pending.due_time > now:
            return False
        with suppress(OSError):  # Filing raises the same error, and reports it.
            if any(map(self._is_open, list_record_paths(record))):
                pending.changed_time, pending.due_time = now, now + self._debounce_seconds
                return False
        return True

    def get_next_due_time(self) -> float:
        return min((pending.due_time for pending in self.by_id.values()), default=math.inf)


def get_record_version(record: Record) -> tuple[int, ...]:
    """Return the sizes and timestamps of the files of `record`, or `()` if one is inaccessible."""
    with suppress(OSError):
        statuses = [path.stat() for path in list_record_paths(record)]
        return tuple(
            value for status in statuses for value in (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        )
    return ()
