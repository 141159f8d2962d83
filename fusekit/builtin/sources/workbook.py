"""Reads a table from an Excel workbook."""

import io
import re
import warnings
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from fusekit import FusekitError, first_few

from .sheet import Row, Sheet, find_header, read_sheet


def read_workbook(path: Path, expected_names: Collection[str]) -> Sheet:
    """Read the first visible sheet whose header has one of `expected_names`, or the first non-empty sheet."""
    content = path.read_bytes()
    workbook = _load_workbook(path, content, data_only=True)
    visible_sheets = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
    rows_by_sheet = {sheet: rows for sheet in visible_sheets if (rows := _read_rows(sheet))}
    if not rows_by_sheet:
        return Sheet()
    headers = {sheet: find_header(rows, expected_names) for sheet, rows in rows_by_sheet.items()}
    # A cover sheet may contain "text" or "label" in a single cell, so prefer several columns.
    selected = max(
        headers, key=lambda sheet: (headers[sheet].has_expected_name, headers[sheet].column_count > 1)
    )
    _check_formula_results(path, _load_workbook(path, content, data_only=False)[selected.title], selected)
    remedy = "Give each column a name, and remove notes beside the table."
    table = read_sheet(path, rows_by_sheet[selected], headers[selected].row_index, remedy)
    if skipped_titles := [sheet.title for sheet in rows_by_sheet if sheet is not selected]:
        table.notes.append(
            f'Only the sheet "{selected.title}" of {path.name} was read, not {first_few(skipped_titles)}.'
        )
    return table


def _load_workbook(path: Path, content: bytes, *, data_only: bool) -> Any:
    """Parse `content`. Formula cells hold their cached results if `data_only`, and otherwise the formulas."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings concern only styles and saving.
            return openpyxl.load_workbook(io.BytesIO(content), data_only=data_only)
    except Exception as error:  # The ZIP reader, the XML parser and openpyxl raise unrelated types.
        raise FusekitError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, with no password."
        ) from None


def _check_formula_results(path: Path, formulas: Any, results: Any) -> None:
    """Raise `FusekitError` if a formula has no cached result, since its cell would be read as empty."""
    for cell in (cell for row in formulas.iter_rows() for cell in row if cell.data_type == "f"):
        result = results[cell.coordinate]
        if result.value is None and result.data_type == "n":
            raise FusekitError(
                f"{path}, cell {cell.coordinate}: the formula has no saved result. "
                "Open the file in a spreadsheet program and save it."
            )


def _read_rows(sheet: Any) -> list[Row]:
    """Return the non-empty rows of `sheet`, with their 1-based row numbers."""
    rows = [[_format_cell(cell) for cell in row] for row in sheet.iter_rows()]
    # A cell that is merged across rows applies to all of them.
    for merged in sheet.merged_cells.ranges:
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [(number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells))]


def _format_cell(cell: Any) -> str:
    """Format `cell` as a CSV export would, but without rounding."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if value is None or isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    # A quoted or escaped percent sign is a literal, and does not scale the value.
    if "%" in re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format):
        return f"{100 * value:.15g}%"
    if value != int(value):
        return f"{value:.15g}"
    # A number format of zeros pads a code, such as 007.
    return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
