"""Prediction-time checks of table cells against the columns that a run was trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from fusekit.core.records import Record
from fusekit.data.inputs import get_input_text
from fusekit.data.tables.dates import DateFormat, is_date
from fusekit.inference.backends.interface import BaseBranch


@runtime_checkable
class ColumnPreparation(Protocol):
    """A preparation whose output is the encoding, with an index range per table column, like `tabular`."""

    def get_date_formats(self) -> Mapping[str, DateFormat]:
        """Return the training format of each date column."""

    def get_spans(self) -> Mapping[tuple[str, str], tuple[int, int]]:
        """Map each column and kind of anomaly to the encoding indices that such a cell invalidates."""

    def find_anomalies(self, value: Mapping[str, str | None]) -> Iterator[tuple[str, str, float, str]]:
        """Yield each anomalous cell's column, anomaly kind, distance in standard deviations and text."""


def get_column_preparation(branch: BaseBranch) -> ColumnPreparation | None:
    """Return the branch's preparation, under either engine, if it is a `ColumnPreparation`."""
    preparation = getattr(getattr(branch, "encoder", branch), "preparation", None)
    return preparation if isinstance(preparation, ColumnPreparation) else None


def find_anomalies(branch: BaseBranch, record: Record) -> Iterator[tuple[str, str, float, str]]:
    """Apply `ColumnPreparation.find_anomalies` to the record's inputs to `branch`."""
    if preparation := get_column_preparation(branch):
        yield from preparation.find_anomalies(
            {name: get_input_text(record, name) for name in branch.input_spec.inputs}
        )


def resolve_date_order(records: Sequence[Record], branches: Iterable[BaseBranch]) -> list[Record]:
    """Rewrite a table's date column as ISO 8601 if its cells prove a field order other than training's.

    Read cell by cell, its ambiguous dates would get the training order, with day and month swapped.
    """
    resolved = list(records)
    for preparation in filter(None, map(get_column_preparation, branches)):
        for name, training_format in preparation.get_date_formats().items():
            cells = {
                index: cell
                for index, record in enumerate(resolved)
                if isinstance(cell := record.inputs.get(name), str) and is_date(cell)
            }
            date_format = DateFormat.infer(cells.values())
            if date_format.order and training_format not in (date_format, DateFormat(date_format.order)):
                for index, cell in cells.items():
                    resolved[index] = _rewrite_date(resolved[index], name, cell, date_format)
    return resolved


def _rewrite_date(record: Record, name: str, cell: str, date_format: DateFormat) -> Record:
    try:
        return replace(record, inputs={**record.inputs, name: str(date_format.parse(cell))})
    except ValueError as error:
        return replace(
            record, error=record.error or f'the date column "{name}" holds "{cell}", which {error}'
        )
