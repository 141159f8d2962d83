"""Converts the rows of a DataFrame to records."""

# Unlike Path's methods, the os.path predicates do not raise on an overlong name.
# ruff: noqa: PTH113

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING

from fusekit.core.errors import FusekitError, format_suggestion
from fusekit.core.records import Dataset, File, InputKind, Record, TextFile
from fusekit.data.tables.cells import Cell, CellGrid, normalize_header, to_path
from fusekit.data.tables.columns import URL, ColumnProfile
from fusekit.data.tables.path_templates import FIELD, PathTemplate
from fusekit.data.tables.roles import ROLES, read_groups, read_labels, read_splits

if TYPE_CHECKING:
    import pandas as pd


def read_frame(
    frame: "pd.DataFrame",
    *,
    name: str,
    base: Path,
    columns: Mapping[str, str] | None = None,
    exclude: Collection[str] = (),
    label: str = "label",
    labelled: bool = True,
    training: bool = True,
    lines: Sequence[int] | None = None,
) -> Dataset:
    """Convert the rows of `frame` to a `Dataset`, inferring the input kind of every column.

    Args:
        frame: Cells may be text, numbers, paths, bytes, PIL images, `File`s or `{"bytes", "path"}` dicts.
        name: The table's name, for error messages and default record ids.
        base: The directory that relative paths are resolved against.
        columns: Maps input names to columns, and restricts the inputs to those. It may also map `split`,
            `group` and `id`. A path template, such as `posters/{id}.jpg`, adds an input to the others.
        exclude: Columns to ignore.
        label: The label column.
        labelled: False for rows to predict. No column is then excluded heuristically.
        training: False for labelled evaluation rows. Like rows to predict, they may lack the columns
            in `exclude`.
        lines: The line number of every row in its file, for error messages.
    """
    grid = CellGrid(frame, name, lines)
    roles, explicit, templates = _parse_column_mapping(grid, {"label": label, **(columns or {})})
    excluded = [normalize_header(column) for column in ([exclude] if isinstance(exclude, str) else exclude)]
    renamed = [column for role, column in roles.items() if column != role]
    grid.require_columns([*explicit.values(), *(renamed if labelled else ())])
    if labelled and training:
        grid.require_columns(excluded, " to exclude")
    for column in excluded:
        if column in (roles["label"], *renamed, *explicit.values()):
            raise FusekitError(f'{name}: the column "{column}" is both used and excluded. Choose one.')

    inputs = _InputColumns(grid, base)
    # A file name can leak the label, so the columns in a template are not inputs.
    template_columns = [column for template in templates.values() for column in template.columns]
    non_input_columns = {*ROLES, *roles.values(), *excluded, *template_columns}
    non_input_columns.update(map(normalize_header, templates))
    input_columns = explicit or {header: header for header in grid.headers if header not in non_input_columns}
    for key, template in templates.items():
        inputs.add_template(key, template, allow_column=not (labelled and training))
    for key, column in input_columns.items():
        is_sole = len(input_columns) + len(templates) == 1
        inputs.add_column(key, column, explicit=bool(explicit), may_exclude=labelled, is_sole=is_sole)
    images = [key for key, kind in inputs.kinds.items() if kind == "image"] or inputs.empty_image_keys
    if len(images) == 1 and "image" not in inputs.kinds and not explicit:
        inputs.assign_image_key(images[0], keep_original=not labelled)

    if labelled and roles["label"] not in grid.headers:
        inputs.notes.append(
            f'{name} has no column "label". {format_suggestion("label", grid.headers, "Its columns")}'
        )
    if not inputs.kinds:
        raise FusekitError(" ".join([f"{name} has no column to use as an input.", *inputs.notes]))
    roles = {role: column for role, column in roles.items() if column not in excluded}
    records = _build_records(grid, inputs, roles, labelled)
    return Dataset(_make_ids_unique(records, name) if labelled else records, inputs.kinds, inputs.notes, True)


def _parse_column_mapping(
    grid: CellGrid, columns: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str], dict[str, PathTemplate]]:
    """Partition `columns` into metadata roles, explicit input columns and path templates."""
    roles = {role: normalize_header(columns.get(role, role)) for role in ROLES}
    explicit, templates = {}, {}
    for key, column in columns.items():
        if key in ROLES:
            continue
        header = normalize_header(column)
        if header in roles.values():
            raise FusekitError(
                f'{grid.name}: the column "{header}" is never an input. Take it out of `columns`.'
            )
        if FIELD.search(column) and header not in grid.headers:
            templates[key] = PathTemplate(column)
        else:
            explicit[key] = header
    return roles, explicit, templates


class _InputColumns:
    """Accumulates the input columns of `grid`, with their per-row errors and notes."""

    def __init__(self, grid: CellGrid, base: Path) -> None:
        self.grid, self.base = grid, base
        self.cells: dict[str, list[Cell]] = {}
        self.kinds: dict[str, InputKind] = {}
        self.raw_paths: dict[str, Sequence[Cell]] = {}
        self.empty_image_keys: list[str] = []
        self.errors: dict[int, str] = {}
        self.notes: list[str] = []

    def add_column(self, key: str, column: str, *, explicit: bool, may_exclude: bool, is_sole: bool) -> None:
        """Add `column` as the input `key`, or append a note with the reason for excluding it."""
        try:
            cells = self.grid.get_cells(column)
        except TypeError:
            if explicit:
                raise FusekitError(
                    f'{self.grid.name}: "{column}" holds lists or objects. Choose another.'
                ) from None
            self.notes.append(f'The column "{column}" was left out, as it holds lists or objects.')
            return
        errors = self.grid.find_formula_errors(column, cells)
        cells = [None if row in errors else cell for row, cell in enumerate(cells)]
        profile = ColumnProfile(key, cells, self.base)
        kind = profile.infer_file_kind()
        if not kind and (explicit or is_sole) and key != "text" and profile.has_document_paths():
            kind = "image"
        if kind:
            self._add_files(key, column, cells, kind)
        elif may_exclude and not explicit and (exclusion_reason := profile.get_exclusion_reason()):
            reason = errors[min(errors)] if errors and not profile.non_empty_cells else ""
            self.notes.append(
                f'The column "{column}" was left out, as it holds {exclusion_reason}. {reason}'.strip()
            )
            return
        else:
            self.cells[key], self.kinds[key] = cells, profile.infer_scalar_kind()
            if profile.is_empty_image_column():
                self.empty_image_keys.append(key)
        self.errors = errors | self.errors

    def add_template(self, key: str, template: PathTemplate, *, allow_column: bool) -> None:
        """Add the files of `template` as the input `key`. With `allow_column`, a column may replace it."""
        direct_column = normalize_header(key)
        if allow_column and direct_column in self.grid.headers:
            lacks_cells = not self.grid.headers.keys() >= set(template.columns)
            if lacks_cells or self.grid.contains_files(direct_column):
                self.add_column(key, direct_column, explicit=True, may_exclude=False, is_sole=False)
                return
        self.grid.require_columns(template.columns, f" for {template.text}")
        paths = template.expand_rows(self.grid)
        profile = ColumnProfile(key, paths, self.base)
        inferred_kind = profile.infer_file_kind() or ("image" if profile.has_document_paths() else "file")
        kind = "text" if key == "text" else template.infer_kind() or inferred_kind
        self._add_files(key, key, paths, kind)

    def _add_files(self, key: str, column: str, cells: Sequence[Cell], kind: InputKind) -> None:
        self.cells[key] = [self._resolve_file(row, column, cell, kind) for row, cell in enumerate(cells)]
        self.kinds[key], self.raw_paths[key] = kind, cells

    def _resolve_file(self, row: int, column: str, cell: Cell, kind: InputKind) -> File | None:
        file_type = TextFile if kind == "text" else File
        if isinstance(cell, File):
            return cell if isinstance(cell, file_type) else file_type(cell.source)
        if not (cell and cell.strip()):
            return None
        path = to_path(cell, self.base)
        if not isfile(path):
            is_url = URL.fullmatch(cell)
            message = f"{cell} is a URL. Download it" if is_url else f"no file {path}. Correct the path"
            location = self.grid.format_location(row)
            self.errors.setdefault(row, f'{location}, "{column}": {message}, or empty the cell.')
        return file_type(path)

    def assign_image_key(self, key: str, *, keep_original: bool) -> None:
        """Rename the input `key` to `image`. `keep_original` serves models with two image inputs."""
        cells = self.cells[key]
        if not keep_original:
            del self.kinds[key], self.cells[key]
        self.cells["image"] = [None if isinstance(cell, str) else cell for cell in cells]
        self.kinds["image"] = "image"
        self.raw_paths["image"] = self.raw_paths.pop(key, self.cells["image"])


def _build_records(
    grid: CellGrid, inputs: _InputColumns, roles: Mapping[str, str], labelled: bool
) -> list[Record]:
    labels = read_labels(grid, roles["label"], validate=labelled)
    groups = read_groups(grid, roles.get("group"), validate=labelled)
    splits = read_splits(grid, roles.get("split") if labelled else None)
    ids = grid.get_texts(roles.get("id"))
    records = []
    for row, path in enumerate(inputs.raw_paths.get("image", [None] * len(grid))):
        record_id = ids[row] or (isinstance(path, str) and path.strip()) or f"{grid.name}:{row + 1}"
        cells = {key: column[row] for key, column in inputs.cells.items()}
        records.append(
            Record(record_id, cells, labels[row], splits[row], groups[row], error=inputs.errors.get(row))
        )
    return records


def _make_ids_unique(records: list[Record], name: str) -> list[Record]:
    """Append the row number to repeated ids, since a run's split is indexed by id."""
    counts = Counter(record.id for record in records)
    return [
        replace(record, id=f"{record.id} ({name}:{row})") if counts[record.id] > 1 else record
        for row, record in enumerate(records, 1)
    ]
