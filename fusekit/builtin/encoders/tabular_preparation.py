"""Preprocessing of numeric, date and categorical columns for the `tabular` encoder."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from hashlib import blake2b

import numpy as np

from fusekit import DateFormat, InputError, Notation, Preparation, State, is_number

Row = Mapping[str, str | None]
Anomaly = tuple[str, float, str]
"""A cell's kind of anomaly, its distance in standard deviations of the column, and a description."""

EPOCH = datetime(1970, 1, 1)
CYCLE_WIDTHS = {"day": 8, "week": 7, "month": 4, "year": 16}


class TabularPreparation(Preparation):
    """Concatenates the features of all columns."""

    cache_version = 1
    takes = "values"

    def setup(self, state: State) -> None:
        self.columns, start = [], 0
        for options in state["columns"]:
            numeric_type = _DateColumn if "cycles" in options else _NumericColumn
            column_type = numeric_type if "edges" in options else _CategoricalColumn
            column = column_type(**options)
            self.columns.append((column, slice(start, start := start + column.width)))
        # Without training data there are no columns, but the network needs a non-empty input.
        self.width = start or 1

    def prepare(self, value: Row) -> np.ndarray:
        """Encode the row `value` as an array of shape [width]."""
        encoding = np.zeros(self.width, np.float32)
        for column, span in self.columns:
            column.write_features(normalize_cell(value.get(column.name)), encoding[span])
        return encoding

    def get_date_formats(self) -> dict[str, DateFormat]:
        """Return the training format of each date column."""
        return {
            column.name: column.date_format for column, _ in self.columns if isinstance(column, _DateColumn)
        }

    def get_spans(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Map each column and kind of anomaly to the range of features that it invalidates."""
        spans = {}
        for column, span in self.columns:
            spans[column.name, "empty"] = span.start, span.stop
            if isinstance(column, _CategoricalColumn):
                spans[column.name, "unknown"] = span.start, span.stop
            else:
                # Only a date's trend saturates. Its calendar cycles remain valid.
                spans[column.name, "range"] = span.start, span.start + 1 + len(column.bin_widths)
        return spans

    def find_anomalies(self, value: Row) -> Iterator[tuple[str, str, float, str]]:
        """Yield the column name and `Anomaly` of each empty, unknown or out-of-range cell."""
        for column, _ in self.columns:
            if anomaly := column.find_anomaly(normalize_cell(value.get(column.name))):
                yield column.name, *anomaly


class _NumericColumn:
    """Feature 0 indicates a missing value. Each other feature rises from -1 to 1 across its bin."""

    def __init__(
        self, name: str, edges: np.ndarray, notation: Sequence[str] = (), support: Sequence[float] = ()
    ) -> None:
        self.name, self.notation, self.support = name, Notation(*notation), support
        self.bin_starts, self.bin_widths = edges[:-1], np.diff(edges)
        self.width = 1 + len(self.bin_widths)

    def parse(self, cell: str) -> float | None:
        return parse_number(self.name, cell, self.notation)

    def format_bound(self, bound: float) -> str:
        return f"{bound:,.10g}"

    def encode(self, number: float) -> np.ndarray:
        bin_fractions = (number - self.bin_starts).clip(0, self.bin_widths) / self.bin_widths
        return (2 * bin_fractions - 1) / np.sqrt(len(bin_fractions))

    def write_features(self, cell: str, features: np.ndarray) -> None:
        if (number := self.parse(cell)) is None:
            features[0] = 1
        else:
            features[1:] = self.encode(number)

    def find_anomaly(self, cell: str) -> Anomaly | None:
        if (number := self.parse(cell)) is None:
            return "empty", 1.0, "is empty"
        if not self.support:
            return None
        low, high, deviation = self.support
        if low <= number <= high:
            return None
        description = f"is not between {self.format_bound(low)} and {self.format_bound(high)}"
        return "range", max(low - number, number - high) / deviation, description


class _DateColumn(_NumericColumn):
    """Days since `EPOCH` as a numeric trend, followed by the features of each calendar cycle."""

    def __init__(
        self, name: str, edges: np.ndarray, support: list[float], date_format: list[str], cycles: list[str]
    ) -> None:
        super().__init__(name, edges, support=support)
        self.date_format, self.cycles = DateFormat(*date_format), cycles
        self.width += sum(CYCLE_WIDTHS[cycle] for cycle in cycles)

    def parse(self, cell: str) -> float | None:
        return parse_days(self.name, cell, self.date_format)

    def format_bound(self, bound: float) -> str:
        return str(np.datetime64(round(bound * 86400), "s").astype("datetime64[D]"))

    def encode(self, number: float) -> np.ndarray:
        date = EPOCH + timedelta(number)
        # The trend and the cycles each get half of the squared norm.
        cycles = [_encode_cycle(cycle, date) / np.sqrt(len(self.cycles)) for cycle in self.cycles]
        return np.concatenate([super().encode(number), *cycles]) / np.sqrt(2 if cycles else 1)


class _CategoricalColumn:
    """One-hot encoding, in which feature 0 indicates a missing value and feature 1 a rare or unseen value."""

    def __init__(self, name: str, values: list[str], strip_punctuation: bool = False) -> None:
        self.name, self.strip_punctuation = name, strip_punctuation
        self.indices = {value: index for index, value in enumerate(values, 2)}
        self.width = len(values) + 2

    def get_feature_index(self, cell: str) -> int:
        if not cell:
            return 0
        return self.indices.get(hash_category(normalize_category(cell, self.strip_punctuation)), 1)

    def write_features(self, cell: str, features: np.ndarray) -> None:
        features[self.get_feature_index(cell)] = 1

    def find_anomaly(self, cell: str) -> Anomaly | None:
        anomalies = {0: ("empty", 1.0, "is empty"), 1: ("unknown", 1.0, "has an unseen or rare category")}
        return anomalies.get(self.get_feature_index(cell))


def _encode_cycle(cycle: str, date: datetime) -> np.ndarray:
    """Return the date's phase in `cycle` as a unit vector of shape [CYCLE_WIDTHS[cycle]]."""
    match cycle:
        case "day":
            return _encode_phase((date.hour + date.minute / 60) / 24, 4)
        case "week":
            return np.eye(7)[date.weekday()]
        case "month":
            return _encode_phase((date.day - 1) / 31, 2)
        case _:
            # Harmonics fit smooth seasons, and the one-hot month fits steps such as December's sales.
            season = _encode_phase(date.timetuple().tm_yday / 365.25, 2)
            return np.concatenate([season, np.eye(12)[date.month - 1]]) / np.sqrt(2)


def _encode_phase(phase: float, harmonic_count: int) -> np.ndarray:
    angles = 2 * np.pi * phase * np.arange(1, harmonic_count + 1)
    return np.concatenate([np.sin(angles), np.cos(angles)]) / np.sqrt(harmonic_count)


def normalize_cell(cell: str | None) -> str:
    return " ".join(unicodedata.normalize("NFC", cell or "").split())


def normalize_category(cell: str, strip_punctuation: bool = True) -> str:
    """Normalise a category. `strip_punctuation` is false for runs of formats 1 and 2."""
    if strip_punctuation:
        cell = cell.rstrip(" .,;:").strip("\"'“”‘’") or cell
    # pandas appends ".0" to integers in a column with missing values, and Excel capitalizes TRUE.
    return re.sub(r"^(-?\d+)\.0$", r"\1", cell).casefold()


def hash_category(value: str) -> str:
    # Runs are shared, so they must not contain cell values such as names and addresses.
    return blake2b(value.encode(errors="replace"), digest_size=8).hexdigest()


def parse_number(name: str, cell: str, notation: Notation) -> float | None:
    try:
        return notation.read(cell)
    except ValueError as error:
        hint = "" if is_number(cell) else " If it holds categories, list it under the option categories."
        raise InputError(f'the numeric column "{name}" holds "{cell[:40]}", which {error}{hint}') from None


def parse_days(name: str, cell: str, date_format: DateFormat) -> float | None:
    """Parse a cell of the date column `name` as days since `EPOCH`, or `None` if it is missing."""
    try:
        date = date_format.parse(cell)
    except ValueError as error:
        raise InputError(f'the date column "{name}" holds "{cell[:40]}", which {error}') from None
    return None if date is None else (date - EPOCH) / timedelta(1)
