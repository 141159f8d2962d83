"""The source for table files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fusekit
from fusekit import Dataset, FusekitError, Source

from .delimited import read_delimited
from .sheet import Sheet
from .workbook import read_workbook

if TYPE_CHECKING:
    import pandas as pd

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUPPORTED_SUFFIXES = DELIMITED_SUFFIXES + JSON_LINES_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES
UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".json")
DEFAULT_COLUMNS = ("label", "split", "group", "id", "image", "text")


class TableSource(Source):
    """A CSV, TSV, Excel, JSON Lines or Parquet file with one row per record.

    The columns `label`, `split`, `group` and `id` are metadata. The other columns are inputs: texts, numbers,
    categories, or paths relative to the table.

    Args:
        path: The table file.
        columns: Maps inputs to columns, such as `{ text = "description" }`. If set, only these columns are
            used. A path template, such as `{ image = "posters/{id}.jpg" }`, adds an input to the default
            inputs.
        exclude: The columns to ignore.
        label: The label column.
        encoding: The encoding of a text file that is not UTF-8, such as `cp1252` or `utf-16`.
        labelled: If false, the rows are for prediction only, and no column is dropped as a likely id.
        training: If false, the rows evaluate a trained run, and the excluded columns may be missing.
    """

    def __init__(
        self,
        *,
        path: Path,
        columns: dict[str, str] | None = None,
        exclude: tuple[str, ...] = (),
        label: str = "label",
        encoding: str = "utf-8-sig",
        labelled: bool = True,
        training: bool = True,
    ) -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f'no encoding named "{encoding}". Try utf-8, cp1252 or utf-16.') from None
        self.path, self.encoding, self.labelled, self.training = path, encoding, labelled, training
        self.columns, self.exclude, self.label = columns, exclude, label

    @classmethod
    def locate(cls, location: str, labelled: bool) -> Mapping[str, Any] | None:
        path = Path(location)
        suffixes = SUPPORTED_SUFFIXES + (UNSUPPORTED_SUFFIXES if labelled else ())
        if path.suffix.lower() not in suffixes or "://" in location or path.is_dir():
            return None
        return {"path": location} if labelled else {"path": location, "labelled": False}

    def check(self) -> None:
        if not self.path.is_file():
            raise FusekitError(f"{self.path}: no such file. Check the path.")
        if self.path.suffix.lower() not in SUPPORTED_SUFFIXES:
            raise FusekitError(
                f"{self.path}: save this table as .csv (UTF-8), .tsv, .xlsx, .jsonl or .parquet."
            )

    def load(self) -> Dataset:
        import pandas as pd

        self.check()
        if self.path.suffix.lower() in PARQUET_SUFFIXES:
            sheet, frame = Sheet(), _read_parquet(self.path)
        else:
            try:
                sheet = self._read_sheet()
            except OSError as error:
                raise FusekitError(f"{self.path} cannot be read: {error.strerror}.") from None
            frame = pd.DataFrame(sheet.columns, dtype=object)
        dataset = fusekit.read_frame(
            frame,
            name=self.path.name,
            base=self.path.parent,
            columns=self.columns,
            exclude=self.exclude,
            label=self.label,
            labelled=self.labelled,
            training=self.training,
            lines=sheet.lines,
        )
        dataset.notes[:0] = sheet.notes
        return dataset

    def _read_sheet(self) -> Sheet:
        if self.path.suffix.lower() in JSON_LINES_SUFFIXES:
            return _read_json_lines(self.path, self._read_text())
        column_names = *DEFAULT_COLUMNS, self.label, *self.exclude, *(self.columns or {}).values()
        expected_names = {name.strip().lower() for name in column_names}
        if self.path.suffix.lower() in WORKBOOK_SUFFIXES:
            return read_workbook(self.path, expected_names)
        return read_delimited(self.path, self._read_text(), expected_names)

    def _read_text(self) -> str:
        # Try UTF-8 first: a run reuses its encoding for later tables, and cp1252 would silently garble UTF-8.
        with suppress(UnicodeError):
            text = self.path.read_text("utf-8-sig")
            # UTF-16 and ISO 2022 can decode as UTF-8. Detect them by their NULs and escape sequences.
            if not re.match(r".*\x00", text) and "\x1b$" not in text:
                return text
        try:
            return self.path.read_text(self.encoding)
        except UnicodeError:
            raise FusekitError(
                f"{self.path} is not {self.encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, "
                "or name its encoding, such as cp1252, in data.source.encoding."
            ) from None


def _read_json_lines(path: Path, text: str) -> Sheet:
    rows, lines = [], []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise FusekitError(f"{path}, line {line_number}: not a JSON object. Write one object per line.")
        rows.append({key.strip().lower(): value for key, value in row.items()})
        lines.append(line_number)
        if len(rows[-1]) < len(row):
            raise FusekitError(
                f"{path}, line {line_number}: two keys differ only in case or spaces. Rename one."
            )
    names = dict.fromkeys(key for row in rows for key in row)
    return Sheet({name: [row.get(name) for row in rows] for name in names}, lines)


def _read_parquet(path: Path) -> "pd.DataFrame":
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(path).read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise FusekitError(f"{path} cannot be read as Parquet: {error}") from None
