"""A resumable predictions file. Each row's key hashes its run and input, which identifies stale rows."""

import csv
import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fusekit.core.config.resolve import BaseConfig
from fusekit.core.console import first_few, progress
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import File, Record
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.permissions import SourcePaths, list_record_files
from fusekit.inference.formats import PredictionFormatter, VerbatimCell, flatten_prediction, is_formula
from fusekit.inference.predictor import PredictOptions, Predictor
from fusekit.inference.run.directory import FITTED_FILE, GRAPHS_FILE, MANIFEST_FILE, WEIGHTS_FILE, Run

logger = logging.getLogger(__name__)

KEY_COLUMN = "key"
HASH_LENGTH = 16
TABLE_ROW_ID = re.compile(r"(.+\.\w+):\d+")

Row = dict[str, Any]


class RowKey(NamedTuple):
    """Hashes of the run with its options, the input's location and its content, and the input's row count."""

    run: str = ""
    location: str = ""
    content: str = ""
    row_count: str = ""

    @classmethod
    def from_row(cls, row: Row) -> "RowKey":
        """Parse the key of `row`. All fields are empty if it has no valid key."""
        fields = str(row.get(KEY_COLUMN)).split("_")
        return cls(*fields) if len(fields) == len(cls._fields) else cls()


def compute_run_key(run: Run, config: BaseConfig, options: PredictOptions) -> str:
    """Hash the files of `run`, `config` and `options`: everything except the input that affects a result."""
    names = [MANIFEST_FILE, WEIGHTS_FILE, FITTED_FILE] + [GRAPHS_FILE] * (run.manifest.format > 1)
    return _hash_values([File(run.directory / name).digest for name in names], config.to_toml(), options)


def write_predictions(
    predictor: Predictor,
    run_key: str,
    records: Sequence[Record],
    options: PredictOptions,
    path: Path,
    formatter: PredictionFormatter,
    sources: SourcePaths = (),
) -> int:
    """Write predictions for `records` to `path`, reusing its valid rows, and return the number of failures.

    `run_key` is from `compute_run_key`. `sources` and `records` limit the file's permissions.
    """
    formatter = replace(formatter, columns=[*formatter.columns, KEY_COLUMN])
    existing_rows = _read_rows(path, formatter, run_key) if path.exists() else []
    retained_rows, pending_records = _reuse_rows(existing_rows, records, run_key)
    _validate_retained_rows(retained_rows, run_key, path, formatter)
    # Spreadsheets need the byte-order mark to detect UTF-8.
    header = "\N{BYTE ORDER MARK}" + formatter.format_header() if formatter.output_format == "csv" else ""
    sources = [*sources, *list_record_files(records)]
    with write_atomically(path.resolve(), durable=True, sources=sources) as staging_path:
        staging_path.write_bytes(header.encode() + _encode_rows(retained_rows, formatter))
    groups = _group_rows_by_input(predictor.stream_predictions(pending_records, options))
    failure_count = 0
    with path.open("ab") as stream:
        tracked_groups = progress(groups, "Predicting", len(pending_records))
        for rows, record in zip(tracked_groups, pending_records, strict=True):
            failure_count += bool(rows[0].get("error"))
            stream.write(_encode_rows(_add_keys(rows, record, run_key), formatter))
            stream.flush()
    return failure_count


def _reuse_rows(rows: list[Row], records: Sequence[Record], run_key: str) -> tuple[list[Row], list[Record]]:
    """Return the existing `rows` to retain, and the `records` that still need a prediction."""
    if not rows:
        return [], list(records)
    groups = list(_group_rows_by_input(row for row in rows if not row.get("error")))
    by_content: dict[str, list[list[Row]]] = defaultdict(list)
    for group in groups:
        key = RowKey.from_row(group[0])
        if key.run == run_key and key.content and key.row_count == str(len(group)):
            by_content[key.content].append(group)
    by_path = {(group[0]["path"], content): group for content in by_content for group in by_content[content]}
    reused_rows, pending_records, content_hashes = [], [], set()
    for record in progress(records, "Comparing", len(records)):
        content_hashes.add(content := _hash_content(record))
        if content in by_content:
            reused_rows += _add_keys(
                by_path.get((record.id, content), by_content[content][0]), record, run_key
            )
        else:
            pending_records.append(record)
    paths = {record.id for record in records}
    locations = set(map(_hash_location, paths))

    def is_requested(row: Row) -> bool:
        key, path = RowKey.from_row(row), row["path"]
        was_renamed = (
            key.content in content_hashes
            and key.location == _hash_real_path(path)
            and not os.path.lexists(path)
        )
        return path in paths or (key.location or _hash_location(path)) in locations or was_renamed

    unrequested_rows = [row for group in groups if not is_requested(group[0]) for row in group]
    return unrequested_rows + reused_rows, pending_records


def _validate_retained_rows(
    rows: list[Row], run_key: str, path: Path, formatter: PredictionFormatter
) -> None:
    """Raise `FusekitError` if `rows` come from another run: their inputs cannot be predicted again."""

    def format_paths(selected_rows: list[Row]) -> str:
        return first_few(list(dict.fromkeys(row["path"] for row in selected_rows)))

    unkeyed_rows = [row for row in rows if not RowKey.from_row(row).run]
    foreign_rows = [row for row in rows if RowKey.from_row(row).run not in (run_key, "")]
    expected_columns = set(formatter.columns) - {"reason", "error", KEY_COLUMN}
    foreign_rows += [row for row in unkeyed_rows if not expected_columns <= flatten_prediction(row).keys()]
    if foreign_rows:
        raise FusekitError(
            f"{path} contains predictions from another run or other options, for inputs that were not "
            f"passed: {format_paths(foreign_rows)}. Pass those inputs too, or choose another --out."
        )
    if unkeyed_rows:
        logger.info("%s has no key for %s. Those rows are unchanged.", path, format_paths(unkeyed_rows))


def _read_rows(path: Path, formatter: PredictionFormatter, run_key: str) -> list[Row]:
    """Parse an existing output file, and discard a last line that an interruption truncated."""
    text, _, partial_line = path.read_bytes().decode("utf-8-sig", "surrogateescape").rpartition("\n")
    expected_start = formatter.format_header() or '{"path": '
    try:
        if text:
            is_csv = formatter.output_format == "csv"
            return _parse_csv(text, formatter.columns, run_key) if is_csv else _parse_jsonl(text)
        if partial_line[: len(expected_start)] == expected_start[: len(partial_line)]:
            return []
    except (ValueError, csv.Error):
        pass
    raise FusekitError(
        f"{path} is not a {formatter.output_format} file of this task's predictions. Choose another --out."
    )


def _parse_jsonl(text: str) -> list[Row]:
    rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    for row in rows:
        if not (isinstance(row, dict) and isinstance(row.get("path"), str)):
            raise ValueError('a row has no string "path"')
        if not (RowKey.from_row(row).run or row.keys() & {"error", "probabilities"}):
            raise ValueError('a row has none of "key", "error" and "probabilities"')
    return rows


def _parse_csv(text: str, columns: Sequence[str], run_key: str) -> list[Row]:
    header, *table = filter(None, csv.reader(io.StringIO(text, newline="")))
    if table and len(table[-1]) < len(header):
        table.pop()
    rows: list[Row] = [dict(zip(header, map(VerbatimCell, cells), strict=True)) for cells in table]
    # Another run may have other columns. Otherwise the user added them, and a rewrite would drop them.
    run_keys = {RowKey.from_row(row).run for row in rows}
    is_from_other_run = (header[0], header[-1]) == ("path", KEY_COLUMN) and not run_keys & {run_key, ""}
    if header not in (columns, columns[:-1]) and not is_from_other_run:
        raise ValueError(f"the header is {header}, expected {columns}")
    for row in rows:
        path = str(row["path"])
        row["path"] = path[1:] if path.startswith("'") and is_formula(path[1:]) else path
    return rows


def _group_rows_by_input(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield the consecutive `rows` of each input: one, or one per page with `per_page`."""
    page_rows: list[Row] = []
    for row in rows:
        page = str(row.get("page") or "")
        if page_rows and (page in ("", "1") or row["path"] != page_rows[0]["path"]):
            yield page_rows
            page_rows = []
        if page:
            page_rows.append(row)
        else:
            yield [row]
    if page_rows:
        yield page_rows


def _add_keys(rows: list[Row], record: Record, run_key: str) -> list[Row]:
    content = "" if rows[0].get("error") else _hash_content(record)
    key = "_".join(RowKey(run_key, _hash_location(record.id), content, str(len(rows))))
    return [{**row, "path": record.id, KEY_COLUMN: key} for row in rows]


def _hash_content(record: Record) -> str:
    """Hash the inputs of `record`, or return `""` if one is unreadable."""
    if record.error:
        return ""
    try:
        inputs = record.inputs.items()
        return _hash_values(
            {name: [value.digest] if isinstance(value, File) else value for name, value in inputs}
        )
    except (OSError, InputError):
        return ""


def _hash_location(record_id: str) -> str:
    """Hash `record_id` so that equivalent paths of a file match, as do all numbered rows of a table."""
    if os.path.lexists(record_id):
        return _hash_real_path(record_id)
    match = TABLE_ROW_ID.fullmatch(record_id)
    return _hash_values("row", match[1] if match else record_id)


def _hash_real_path(path: str) -> str:
    return _hash_values("file", os.path.realpath(path.replace("\0", "")))


def _hash_values(*values: Any) -> str:
    return compute_digest(*values)[:HASH_LENGTH]


def _encode_rows(rows: Iterable[Row], formatter: PredictionFormatter) -> bytes:
    return "".join(map(formatter.format_row, rows)).encode("utf-8", "surrogateescape")
