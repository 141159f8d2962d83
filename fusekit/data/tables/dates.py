"""Parses dates and timestamps in the formats that people, spreadsheets and pandas write."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from fusekit.data.tables.numerals import is_missing

MAX_DATE_LENGTH = 64
CENTURY_PIVOT = 50
"""A two-digit year below this is 20xx, and any other is 19xx."""
# English, German, French, Spanish, Italian, Portuguese and Dutch, without diacritics.
MONTH_NAMES = (
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
# A spreadsheet's empty date is the serial number 0, and MySQL's is all zeros.
NULL_DATE = re.compile(r"nat|0|0000-00-00[ 0:]*", re.IGNORECASE)
TIME = re.compile(
    r"(?:t|,? (?:at )?)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,]\d+)?)?"
    r" ?(?:(?P<meridiem>[ap])\.? ?m\.?)?(?: ?(?:z|[a-z]{2,3}t|utc|uhr))?(?: ?[+-]\d\d(?::?\d\d)?)?$"
)
WEEKDAY = re.compile(r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?|[a-z]+,) (?=.*\d\W.*\d|\d.*[a-z].*\d)")
DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?"
MONTH_NAME, FIELD_SEPARATOR = r"(?P<month>[a-z]{3,10})", r"(?: de | of |[-/.,]? ?)"
UNAMBIGUOUS_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4}) ?[-/.年년] ?(?P<month>\d\d?) ?[-/.月월] ?(?P<day>\d\d?)[.日일]?",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
        r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
        rf"{MONTH_NAME}(?:-|\.? (?=\d{{4}}))(?P<year>\d{{4}}|\d\d)",
        rf"(?P<year>\d{{4}}){FIELD_SEPARATOR}{MONTH_NAME}{FIELD_SEPARATOR}{DAY}",
        rf"{DAY}{FIELD_SEPARATOR}{MONTH_NAME}{FIELD_SEPARATOR}(?P<year>\d{{4}}|\d\d)",
        rf"{MONTH_NAME}{FIELD_SEPARATOR}{DAY}(?:, ?|[-/ ])(?P<year>\d{{4}}|\d\d)",
    )
]
# A version number such as 1.2.10 is not a date.
NUMERIC_DATE = re.compile(r"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\.?")
MIXED = "mixed"


class _ParsedDate(NamedTuple):
    candidates: dict[str, datetime]  # By field order. The key is empty if the format has only one order.
    separator: str = ""


class DateFormat(NamedTuple):
    """How a column writes ambiguous dates such as `03/05/2021`.

    Attributes:
        order: `dmy`, `mdy` or `ymd`. Empty if no cell determines it, and `mixed` if cells conflict.
        separator: The character between the fields of the dates that determined `order`. Empty matches any.
    """

    order: str = ""
    separator: str = ""

    @classmethod
    def infer(cls, cells: Iterable[str], order: str | None = None) -> "DateFormat":
        """Infer the one field order that is valid for all `cells`, or validate a given `order`.

        Raises:
            ValueError: A cell is not a valid date under `order`.
        """
        dates = {cell: date for cell in cells if (date := _parse_date(cell)) and date.separator}
        if order:
            if conflict := next((cell for cell, date in dates.items() if order not in date.candidates), None):
                raise ValueError(f'"{conflict}" is not a date in the order "{order}".')
            return cls(order)
        if not dates:
            return cls()
        orders = set.intersection(*(set(date.candidates) for date in dates.values()))
        if orders == {"dmy", "ymd"}:
            # 25/05/21 is valid in both. Days of the month misread as years span decades.
            dmy, ymd = ([date.candidates[key] for date in dates.values()] for key in ("dmy", "ymd"))
            if 2 * (max(dmy) - min(dmy)) < max(ymd) - min(ymd):
                orders = {"dmy"}
        if len(orders) > 1:
            return cls()
        [(separator, _)] = Counter(date.separator for date in dates.values()).most_common(1)
        return cls(orders.pop(), separator) if orders else cls(MIXED)

    def parse(self, cell: str) -> datetime | None:
        """Return the date and wall-clock time in `cell`, or `None` if it is missing.

        Raises:
            ValueError: The cell is invalid or ambiguous. The message is a predicate: `is not a date. ...`.
        """
        if is_missing(cell) or NULL_DATE.fullmatch(cell.strip()):
            return None
        if not (date := _parse_date(cell)):
            raise ValueError("is not a date. Write it as YYYY-MM-DD, or empty the cell.")
        if self.order in date.candidates and self.separator in ("", date.separator):
            return date.candidates[self.order]
        first, *alternatives = sorted(set(date.candidates.values()))
        if alternatives:
            raise ValueError(
                f"may be {first:%Y-%m-%d} or {alternatives[-1]:%Y-%m-%d}. Write dates as YYYY-MM-DD, or "
                'train with the tabular encoder\'s option date_order set to "dmy", "mdy" or "ymd".'
            )
        return first


def is_date(cell: str) -> bool:
    """Return whether `cell` is a valid date, with an optional time, in some field order."""
    return _parse_date(cell) is not None


@lru_cache(4096)
def _parse_date(cell: str) -> _ParsedDate | None:
    if len(cell) > MAX_DATE_LENGTH:
        return None
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", " ".join(cell.lower().split())))
    text, time_of_day = _split_time(unicodedata.normalize("NFC", text))
    text = WEEKDAY.sub("", text)
    fields, separator = {}, ""
    if match := NUMERIC_DATE.fullmatch(text):
        first, separator, second, third = match.groups()
        fields = {"dmy": (third, second, first), "mdy": (third, first, second)}
        if len(first) == len(second) == len(third):
            fields["ymd"] = first, second, third
    elif match := next(filter(None, (pattern.fullmatch(text) for pattern in UNAMBIGUOUS_PATTERNS)), None):
        fields = {"": (match["year"], match["month"], match.groupdict().get("day", "1"))}
    candidates = {}
    for order, (year, month, day) in fields.items():
        century = 0 if len(year) > 2 else 2000 if int(year) < CENTURY_PIVOT else 1900
        with suppress(ValueError):
            candidates[order] = datetime(century + int(year), _parse_month(month), int(day)) + time_of_day
    return _ParsedDate(candidates, separator) if candidates else None


def _split_time(text: str) -> tuple[str, timedelta]:
    """Split off a trailing time of day. Its time zone is ignored."""
    if not (match := TIME.search(text)):
        return text, timedelta()
    hour = int(match["hour"])
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"] == "p")
    time_of_day = timedelta(hours=hour, minutes=int(match["minute"]), seconds=int(match["second"] or 0))
    return text[: match.start()], time_of_day


def _parse_month(text: str) -> int:
    """Parse a month's number, name or abbreviation. Raises `ValueError` unless exactly one month matches."""
    if text.isdigit():
        return int(text)
    [month] = [month for month, names in enumerate(MONTH_NAMES, 1) if f" {text}" in f" {names}"]
    return month
