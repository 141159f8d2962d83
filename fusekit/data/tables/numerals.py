"""Parses numbers in the locale and accounting notations that occur in tables."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

MISSING = re.compile(r"|--?|[–—?.]|#?n/a|na|n\.a\.|<na>|nan|null|none|\\n", re.IGNORECASE)
CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|"
    "LKR|MXN|MYR|NGN|NOK|NZD|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
CURRENCY = rf"(?i:{CURRENCY_CODES}|euros?|rs\.?|kr\.?|zł|kč)|Fr\.|Rp\.?|RM"
# Leading letters usually form a code ("A4"), so only a currency may precede the digits.
NUMERAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>(?:{CURRENCY}|[A-Z]{{0,2}}[^\w\s.,+-])?) ?(?P<late_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<exponent>(?:[eE][-+]?\d+)?)"
    rf" ?(?P<after>(?:{CURRENCY}|[^\w\s.,+-])?)"
)
DECIMAL_POINT_CURRENCIES = {"$", "US$", "USD", "£", "GBP", "₹", "RS", "INR", "¥", "JPY", "CNY"}
MAX_NUMBER_LENGTH = 64
ASCII_TRANSLATION = str.maketrans("−–—‐‑－’．，％（）０１２３４５６７８９", "------'.,%()0123456789")
# Pairs of an accounting notation and its replacement. The first match applies.
ACCOUNTING_NOTATIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"([^\d()-]*)\( ?([^()]*?) ?\)([^\d()-]*)", r"-\1\2\3"),  # $ (12.50), (12.50 €), (5)%
        (r"(\D*\d[\d.,' ]*)[.,]--?(\D*)", r"\1\2"),  # 12,- is a whole amount, and is not negative.
        (r"(\D*\d[^-]*?) ?-([^\d-]*)", r"-\1\2"),  # 12.50-, 12,50- €, 12,50 €-
        (r"([^\d-]+?) ?-", r"\g<1>0"),  # Excel's accounting format shows zero as "$ -" or "- €".
        (r"- ?([^\d-]+)", r"0\1"),
    )
]


class _Numeral(NamedTuple):
    values_by_mark: dict[str, float]
    unit: str


class Notation(NamedTuple):
    """A column's number format: its `decimal` mark and its `unit`, which are empty if undetermined."""

    decimal: str = ""
    unit: str = ""

    @classmethod
    def learn(cls, cells: Sequence[str], decimal: str | None = None) -> "Notation":
        """Infer the notation of `cells`. `decimal`, if given, overrides the inferred decimal mark."""
        numerals = [numeral for cell in cells if (numeral := _parse_numeral(cell))]
        unambiguous = (numeral for numeral in numerals if len(numeral.values_by_mark) == 1)
        marks = {mark for numeral in unambiguous for mark in numeral.values_by_mark}
        if not marks and all("." in cell or is_missing(cell) for cell in cells):
            marks = {"."}  # Three decimal places in every cell indicate machine-written output.
        inferred_mark = "mixed" if len(marks) > 1 else "".join(marks)
        units = Counter(numeral.unit for numeral in numerals if numeral.unit)
        return cls(decimal or inferred_mark, max(units, key=units.__getitem__, default=""))

    def read(self, cell: str) -> float | None:
        """Parse `cell`, returning `None` if it is missing.

        Raises:
            ValueError: The cell is invalid or ambiguous. The message is a predicate: `is not a number. ...`.
        """
        if is_missing(cell):
            return None
        numeral = _parse_numeral(cell)
        if numeral is None:
            raise ValueError("is not a number. Correct or empty the cell.")
        units = {numeral.unit, self.unit.upper()}
        # A currency sign on a column of bare prices changes nothing, but 5% may stand for 5 or for 0.05.
        is_bare_zero = not numeral.unit and not any(numeral.values_by_mark.values())
        if len(units) > 1 and ("" not in units or "%" in units) and not is_bare_zero:
            expected_unit = f"are in {self.unit}" if self.unit else "have no unit"
            raise ValueError(
                f"does not match the column's other numbers: they {expected_unit}. Write them alike."
            )
        values = set(numeral.values_by_mark.values())
        if len(values) == 1:
            return values.pop()
        mark = self.decimal or ("." if numeral.unit in DECIMAL_POINT_CURRENCIES and "," in cell else "")
        if mark in numeral.values_by_mark:
            return numeral.values_by_mark[mark]
        raise ValueError(
            f"may be {min(values):g} or {max(values):g}. "
            'Write it with no thousands separator, or set the option decimal to "." or ",".'
        )


def read_numbers(cells: Sequence[str], decimal: str | None = None) -> list[float | None]:
    """Parse a column of numbers such as `1.234,50 €` or `(12)`, with `None` for missing values.

    Args:
        cells: The whole column, since other cells disambiguate `1,250`.
        decimal: The decimal mark, `.` or `,`, if it is known.

    Raises:
        ValueError: A cell is invalid or ambiguous. The message quotes the first such cell.
    """
    notation = Notation.learn(cells, decimal)
    numbers = []
    for cell in cells:
        try:
            numbers.append(notation.read(cell))
        except ValueError as error:
            raise ValueError(f'"{cell[:40]}" {error}') from None
    return numbers


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in any supported notation."""
    return _parse_numeral(cell) is not None


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as `N/A`."""
    return MISSING.fullmatch(cell.strip()) is not None


@lru_cache(4096)
def _parse_numeral(cell: str) -> _Numeral | None:
    cell = " ".join(cell.split()).translate(ASCII_TRANSLATION)
    if len(cell) > MAX_NUMBER_LENGTH or is_missing(cell):
        return None
    for pattern, replacement in ACCOUNTING_NOTATIONS:
        if match := pattern.fullmatch(cell):
            cell = match.expand(replacement)
            break
    match = NUMERAL.fullmatch(cell)
    if not match or (match["sign"] and match["late_sign"]) or (match["before"] and match["after"]):
        return None
    unit = match["before"] or match["after"]
    if unit and not (re.fullmatch(f"{CURRENCY}|%", unit) or unicodedata.category(unit[-1]) == "Sc"):
        return None
    values_by_mark = {}
    for mark, separators in (".", ",' "), (",", ".' "):
        integer_part, _, fraction = match["digits"].partition(mark)
        # Groups are of three digits, or of two ahead of the last three, as in India.
        grouped_pattern = rf"\d*|[1-9]\d{{0,2}}([{separators}])(?:(?:\d{{3}}\1)*|(?:\d\d\1)*)\d{{3}}"
        integer_pattern = r"\d*" if match["exponent"] else grouped_pattern
        if re.fullmatch(integer_pattern, integer_part) and re.fullmatch(r"\d*", fraction):
            digits = re.sub(r"\D", "", integer_part)
            value = float(f"{match['sign']}{match['late_sign']}{digits}.{fraction}{match['exponent']}")
            if math.isfinite(2 * value):  # So that the difference of two numbers is finite too.
                values_by_mark[mark] = value
    return _Numeral(values_by_mark, unit.rstrip(".").upper()) if values_by_mark else None
