"""Detect and parse damage to a sort log: malformed lines, and lines that were deleted."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple, Self

from fusekit.apps.sort.naming import get_stem, truncate_name

ENTRY_PREFIX = b'{"f'


@dataclass(frozen=True, slots=True)
class DamagedLine:
    """A log line that parses as neither an entry nor an action.

    Attributes:
        number: The 1-based line number.
        is_truncated: Whether it is a prefix of a valid line, as an interrupted write leaves it.
        source: The value of its `from` key, if readable.
        to: The value of its `to` key, if readable.
        undoes: The id of the action that it reverts if it is an undo, or `None` if it cannot be an undo.
    """

    number: int
    is_truncated: bool
    source: str | None
    to: str | None
    undoes: str | None

    @classmethod
    def parse(cls, text: bytes, number: int, last_action_id: str | None) -> Self:
        """Parse line `number`. A review can undo only its last action, whose id is `last_action_id`."""
        text = text.rstrip(b"\r\n")
        is_truncated = text[:2] in (b"{", b'{"') and not re.search(rb"[\x00-\x1f]|\}\s*$", text)
        source, to, kind = (_read_string(text, key) for key in (b"from", b"to", b"kind"))
        is_entry = text.startswith(ENTRY_PREFIX) or to is not None
        may_be_undo = not is_entry and kind in (None, "undo")
        return cls(number, is_truncated, source, to, last_action_id if may_be_undo else None)

    def matches_name(self, relative_path: str) -> bool:
        """Return whether `relative_path` is named like a copy or a part of `source`, as in `scan-2.png`."""
        stem, source_stem = get_stem(relative_path), PurePath(self.source or "").stem
        return stem == source_stem or stem.startswith(f"{truncate_name(source_stem)}-")


def _read_string(text: bytes, key: bytes) -> str | None:
    with suppress(ValueError):
        if match := re.search(rb'"%s": ("(?:[^"\\]|\\.)+")' % key, text):
            return str(json.loads(match[1]))
    return None


class LineSummary(NamedTuple):
    """A second record of a log line whose deletion would turn a model's label into a person's.

    Attributes:
        action: The `action` of an entry, or the `undoes` of an undo.
        sha256: The entry's `sha256`, or `None` for an undo.
        size: The entry's `size`.
        to: The entry's `to`.
    """

    action: str | None
    sha256: str | None = None
    size: int | None = None
    to: str | None = None


def read_summaries(path: Path) -> list[LineSummary]:
    """Parse the JSON array on every line of `path`. A missing file and malformed lines are ignored."""
    summaries = []
    with suppress(OSError), path.open("rb") as stream:
        for text in stream:
            with suppress(ValueError, TypeError):
                hash(summary := LineSummary(*json.loads(text)))  # Nested arrays raise TypeError.
                summaries.append(summary)
    return summaries
