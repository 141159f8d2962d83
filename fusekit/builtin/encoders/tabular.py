"""The encoder of numeric, date and categorical columns."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor

from fusekit import ConfigError, DateFormat, Notation, PreparedEncoder, State, is_date, is_missing, is_number
from fusekit.builtin.encoders.tabular_preparation import (
    Row,
    TabularPreparation,
    hash_category,
    normalize_category,
    normalize_cell,
    parse_days,
    parse_number,
)

logger = logging.getLogger(__name__)

MIN_CYCLE_DAYS = {"week": 14, "month": 60, "year": 365}
"""A cycle is encoded only if the dates span this many days. Otherwise it is confounded with the trend."""
TAIL_FRACTION, MAX_TAIL_LENGTH = 0.02, 3


class Tabular(PreparedEncoder):
    """Encodes numeric, date and categorical columns, each with an L2 norm of at most 1. It has no weights.

    A column is numeric if most of its non-empty cells are numbers and none is a code such as `007`. A number
    is encoded piecewise linearly over the training quantiles, which is robust to scale and outliers. A
    category is one-hot encoded, with a shared feature for rare and unseen values. A date is encoded as a
    number, for the trend, and by its phase in the day, week, month and year. Missing values get an indicator.

    The fitted state contains no cell values: only rounded bin edges, and hashes of the categories that occur
    more than once.

    Args:
        categories: Columns to treat as categorical even if they contain numbers.
        bins: The maximum number of quantile bins per numeric column.
        max_categories: The maximum number of one-hot features per column, for its most frequent values.
        decimal: The decimal separator, for ambiguous numbers such as `1,250`. Inferred by default.
        date_order: The field order of dates such as `03/05/2021`. Inferred by default.
    """

    cache_version = 1
    preparation: TabularPreparation

    def __init__(
        self,
        *,
        categories: list[str] = [],  # noqa: B006
        bins: Annotated[int, Field(ge=1, le=1024)] = 16,
        max_categories: PositiveInt = 256,
        decimal: Literal[".", ","] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    ) -> None:
        super().__init__(TabularPreparation())
        self.categories, self.bins, self.max_categories = set(categories), bins, max_categories
        self.decimal, self.date_order = decimal, date_order

    def fit(self, values: Sequence[Row]) -> State:
        counts: dict[str, Counter[str]] = {}
        for row in values:
            for name, cell in row.items():
                counts.setdefault(name, Counter())[normalize_cell(cell)] += 1
        if counts and (unknown := sorted(self.categories - counts.keys())):
            raise ConfigError(
                f'tabular: categories names "{unknown[0]}", which is not among the branch\'s inputs: '
                f"{', '.join(counts)}. Correct or remove it."
            )
        return {"columns": [self._fit_column(name, cells) for name, cells in counts.items()]}

    def _fit_column(self, name: str, cells: Counter[str]) -> State:
        present = Counter({cell: count for cell, count in cells.items() if not is_missing(cell)})
        if name not in self.categories and 2 * sum(map(is_date, present.elements())) > present.total():
            return self._fit_dates(name, present)
        numeric_count = sum(count for cell, count in present.items() if is_number(cell))
        is_numeric = present and 2 * numeric_count >= present.total() and not any(map(_is_code, present))
        if name in self.categories or not is_numeric:
            # "NA" may be Namibia and "None" a size, so here only an empty cell is missing.
            counts: Counter[str] = Counter()
            for cell, count in cells.items():
                counts[normalize_category(cell)] += count
            del counts[""]
            if name not in self.categories and any(re.match(r"\W*\d", cell) for cell in present):
                example = next(cell for cell in present if _is_code(cell) or not is_number(cell))[:40]
                logger.info(
                    'The column "%s" is read as categories, since it holds values like "%s".', name, example
                )
            most_frequent = sorted(counts, key=lambda value: (-counts[value], value))[: self.max_categories]
            # Values that occur once train the shared feature for unseen values.
            hashes = [hash_category(value) for value in most_frequent if counts[value] > 1]
            return {"name": name, "values": hashes, "strip_punctuation": True}
        notation = Notation.learn(list(present.elements()), self.decimal)
        numbers = np.array([parse_number(name, cell, notation) for cell in present.elements()])
        return {"name": name, "notation": list(notation)} | _fit_numbers(numbers, self.bins)

    def _fit_dates(self, name: str, cells: Counter[str]) -> State:
        try:
            date_format = DateFormat.infer(cells, self.date_order)
        except ValueError as error:
            raise ConfigError(f'tabular: date_order does not match the column "{name}": {error}') from None
        parsed = (parse_days(name, cell, date_format) for cell in cells.elements())
        days = np.array([day for day in parsed if day is not None])
        cycles = ["day"] if np.ptp(days % 1) and np.ptp(days) >= 2 else []
        cycles += [cycle for cycle, min_days in MIN_CYCLE_DAYS.items() if np.ptp(days) >= min_days]
        state = {"name": name, "date_format": list(date_format), "cycles": cycles}
        return state | _fit_numbers(days, self.bins)

    def setup(self, state: State) -> None:
        super().setup(state)
        self.width = self.preparation.width

    def forward(self, batch: Tensor) -> Tensor:
        """Return `batch`, of shape [batch, width], unchanged."""
        return batch


def _fit_numbers(numbers: np.ndarray, bins: int) -> State:
    """Return the bin `edges`, and the `support`: rounded lower and upper bounds and a standard deviation."""
    edges = _compute_bin_edges(numbers, bins)
    # Drop outliers, so that the empty range between them and the other values is not in the support.
    low = np.quantile(numbers, TAIL_FRACTION, method="higher")
    high = np.quantile(numbers, 1 - TAIL_FRACTION, method="lower")
    if low < high:
        margin = MAX_TAIL_LENGTH * (high - low)
        numbers = numbers[(low - margin <= numbers) & (numbers <= high + margin)]
    if len(bounds := _compute_bin_edges(numbers, bins)) < 2:
        return {"edges": edges, "support": []}
    return {"edges": edges, "support": [bounds[0], bounds[-1], float(f"{numbers.std():.2g}")]}


def _compute_bin_edges(numbers: np.ndarray, bins: int) -> np.ndarray:
    """Return the edges of at most `bins` bins with approximately equal counts of `numbers`.

    Runs are shared, and an exact quantile would disclose a cell value. Each edge is therefore a rounded
    number in the gap next to its quantile, and the outer edges lie outside the range of `numbers`.
    """
    distinct = np.unique(numbers)
    if len(distinct) < 2:
        return np.empty(0)
    quantiles = np.quantile(numbers, np.linspace(0, 1, bins + 1)[1:-1], method="lower")
    gap_indices = np.unique(np.searchsorted(distinct, quantiles).clip(max=len(distinct) - 2))
    low, high = distinct[0], distinct[-1]
    first_span = distinct[gap_indices.min(initial=len(distinct) - 2) + 1] - low
    last_span = high - distinct[gap_indices.max(initial=0)]
    gaps = [(low - first_span / 2, low), *((distinct[index], distinct[index + 1]) for index in gap_indices)]
    gaps.append((high, high + last_span / 2))
    return np.array([edge for gap in gaps if (edge := _find_round_number(*gap)) is not None])


def _find_round_number(low: float, high: float) -> float | None:
    """Return a number with few digits strictly between `low` and `high`, or `None` for adjacent floats."""
    rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
    return next((number for number in rounded if low < number < high), None)


def _is_code(cell: str) -> bool:
    """Return whether `cell` is a string of digits with a leading zero, such as a postcode."""
    return re.fullmatch(r"0\d+", cell) is not None
