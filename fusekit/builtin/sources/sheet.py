"""Header detection and column extraction for the rows of a CSV file or worksheet."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fusekit import FusekitError

MAX_HEADER_SEARCH_ROWS = 20

Row = tuple[int, list[str]]
"""A row's first line number and its cells, at least one of which is non-empty."""


@dataclass
class Sheet:
    """A file's cells by column, with the line number of each row."""

    columns: dict[str, list[object]] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Header(NamedTuple):
    """A header candidate. `row_index` is the number of title rows above it."""

    has_expected_name: bool
    row_index: int
    column_count: int


def find_header(rows: Iterable[Row], expected_names: Collection[str]) -> Header:
    """Return the first row that has one of `expected_names` and is the widest so far, or else row 0."""
    widths: list[int] = []
    for _, cells in islice(rows, MAX_HEADER_SEARCH_ROWS):
        names = list(filter(None, _normalize_names(cells)))
        if len(names) > max(widths, default=0) and any(name in expected_names for name in names):
            return Header(True, len(widths), len(names))
        widths.append(len(names))
    return Header(False, 0, widths[0] if widths else 0)


def read_sheet(path: Path, rows: Iterable[Row], header_index: int, remedy: str) -> Sheet:
    """Read the table whose header is row `header_index`. `remedy` ends the error for a malformed row."""
    rows = islice(rows, header_index, None)
    header_line, header = next(rows, (0, []))
    names = _normalize_names(header)
    for name in filter(None, names):
        if names.count(name) > 1:
            raise FusekitError(f'{path}, line {header_line}: two columns are called "{name}". Rename one.')
    sheet = Sheet({name: [] for name in names if name})
    if header_index:
        sheet.notes.append(
            f"The header of {path.name} is on line {header_line}. The lines above it were left out."
        )
    column_count = max((index + 1 for index, name in enumerate(names) if name), default=0)
    # An unnamed first column is how pandas and R write row numbers.
    unnamed_indices = [index for index, name in enumerate(names[:column_count]) if index and not name]
    for line_number, cells in rows:
        if len(cells) < column_count or any(map(str.strip, cells[column_count:])):
            raise FusekitError(
                f"{path}, line {line_number}: {len(cells)} cells, but the header on line {header_line} "
                f"names {column_count}. {remedy}"
            )
        for index in unnamed_indices:
            if cells[index].strip():
                raise FusekitError(
                    f"{path}, line {header_line}: column {index + 1} has cells but no name. Name it."
                )
        if column_count > 1 and cells == header:
            continue  # A repeated header, from concatenated files.
        sheet.lines.append(line_number)
        for name, cell in zip(names, cells, strict=False):
            if name:
                sheet.columns[name].append(cell if cell.strip() else None)
    return sheet


def _normalize_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
