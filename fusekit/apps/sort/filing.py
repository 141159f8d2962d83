"""The result that a sort reports for one document."""

from dataclasses import dataclass, fields
from typing import Self

from fusekit.apps.sort.journal import SortEntry


@dataclass(frozen=True)
class Filing:
    """The result of sorting one document.

    Attributes:
        path: Its path in the inbox.
        to: Its path relative to the sorted directory, or `None` on failure.
        label: Its class, or `None` if the model abstained or was not run.
        confidence: The probability of the most probable class.
        reason: Why the model abstained, if it did.
        error: Why the file remains in the inbox, on failure.
        earlier: Whether it was skipped because it had already been filed.
        guess: The most probable class, also on abstention.
        pages: Its page count, if the model was run.
        pages_read: The number of pages that the prediction used.
        first_page: For a part of the stack at `path`, the 1-based number of its first page.
        last_page: The number of its last page.
        separators: The dropped stack pages directly before the part, or after the last part.
        doubtful_pages: The stack pages, in or directly after the part, where a boundary is uncertain.
        temporary: Whether `error` is caused by a disk or a network share, and not by the file.
    """

    path: str
    to: str | None = None
    label: str | None = None
    confidence: float | None = None
    reason: str | None = None
    error: str | None = None
    earlier: bool = False
    guess: str | None = None
    pages: int | None = None
    pages_read: int | None = None
    first_page: int | None = None
    last_page: int | None = None
    separators: tuple[int, ...] = ()
    doubtful_pages: tuple[int, ...] = ()
    temporary: bool = False

    @classmethod
    def of(cls, entry: SortEntry) -> Self:
        """Build a filing from the fields that it shares with the log `entry`."""
        shared_names = {field.name for field in fields(cls)} & {field.name for field in fields(SortEntry)}
        return cls(entry.name, **{name: getattr(entry, name) for name in shared_names})
