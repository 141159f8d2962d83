"""Parsing of CSV and TSV files exported from spreadsheets."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from fusekit import FusekitError

from .sheet import Row, Sheet, find_header, read_sheet

DELIMITERS = ",;\t|"


def read_delimited(path: Path, text: str, expected_names: Collection[str]) -> Sheet:
    """Parse `text`, detecting the delimiter and the header row from the lowercase `expected_names`."""
    csv.field_size_limit(2**31 - 1)  # The default limit is smaller than a long document's text.
    # Title rows and commas in free text mislead `csv.Sniffer`, so select the delimiter by its header.
    headers = {
        delimiter: find_header(_iterate_until_error(_parse_rows(path, text, delimiter)), expected_names)
        for delimiter in (DELIMITERS if path.suffix.lower() == ".csv" else "\t" + DELIMITERS)
    }
    delimiter, header = max(
        headers.items(),
        key=lambda pair: (pair[1].has_expected_name, -pair[1].row_index, pair[1].column_count),
    )
    remedy = f"Put quotes around cells that hold {delimiter!r}, and remove titles and footers."
    return read_sheet(path, _parse_rows(path, text, delimiter), header.row_index, remedy)


def _iterate_until_error(rows: Iterator[Row]) -> Iterator[Row]:
    with suppress(FusekitError):  # Quoting errors are expected with the wrong delimiter.
        yield from rows


def _parse_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the non-empty rows of `text`, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise FusekitError(
            f'{path}, line {line_number}: unpaired quotes ({error}). In a quoted cell, write " as "".'
        ) from None
