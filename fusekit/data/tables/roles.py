"""Reads the metadata columns of a table: label, split and group."""

import re

from fusekit.core.errors import FusekitError
from fusekit.core.records import Split
from fusekit.data.split_names import SPLIT_NAMES
from fusekit.data.tables.cells import CellGrid

ROLES = ("label", "split", "group", "id")
# Three zeros may be a thousands group, and "1.10" may be a section number distinct from "1.1".
ZERO_FRACTION = re.compile(r"^(-?\d+)[.,]00?$")


def read_labels(grid: CellGrid, column: str | None, *, validate: bool) -> list[str | None]:
    """Return the label per row, joining lists as `a; b`. `validate` rejects labels that differ by case."""
    # Pasted text often contains no-break spaces.
    labels = [label and " ".join(label.split()) for label in grid.get_texts(column, join_lists=True)]
    if not validate:
        return labels
    labels = _reject_formula_errors(grid, column, labels)
    spellings: dict[str, str] = {}
    for row, label in enumerate(labels):
        if label and (first := spellings.setdefault(label.casefold(), label)) != label:
            raise FusekitError(
                f'{grid.format_location(row)}: the labels "{label}" and "{first}" differ only in case. '
                "Spell them alike if they are one class, or clearly apart if not."
            )
    return _merge_integer_spellings(labels)


def read_groups(grid: CellGrid, column: str | None, *, validate: bool) -> list[str | None]:
    """Return the group per row. `validate` rejects spreadsheet errors and merges `1` with `1.0`."""
    groups = grid.get_texts(column)
    return _merge_integer_spellings(_reject_formula_errors(grid, column, groups)) if validate else groups


def read_splits(grid: CellGrid, column: str | None) -> list[Split | None]:
    """Return the split per row. `column` must be filled in every row or in none."""
    names = grid.get_texts(column)
    has_splits = any(names)
    for row, name in enumerate(names):
        if has_splits and (name or "").lower() not in SPLIT_NAMES:
            message = f'"{name}" is not a split' if name else "the split is empty, though other rows have one"
            raise FusekitError(f"{grid.format_location(row)}: {message}. Write train, val or test.")
    return [SPLIT_NAMES[name.lower()] if name else None for name in names]


def _reject_formula_errors(grid: CellGrid, column: str | None, cells: list[str | None]) -> list[str | None]:
    """Replace `#N/A` in `cells` with `None`, and raise `FusekitError` for other spreadsheet errors."""
    if errors := grid.find_formula_errors(column or "", cells):
        raise FusekitError(errors[min(errors)])
    return [None if cell == "#N/A" else cell for cell in cells]


def _merge_integer_spellings(cells: list[str | None]) -> list[str | None]:
    """Replace spellings of the same integer in `cells`, such as `1` and `1.0`, with the shortest."""
    shortest: dict[str, str] = {}
    merged = {}
    for cell in sorted(set(filter(None, cells)), key=lambda cell: (len(cell), cell)):
        merged[cell] = shortest.setdefault(ZERO_FRACTION.sub(r"\1", cell), cell)
    return [cell and merged[cell] for cell in cells]
