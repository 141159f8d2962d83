from datetime import datetime

import pytest

from fusekit import DateFormat, is_date


@pytest.mark.parametrize(
    "cell",
    [
        *[
            "2021-03-25",
            "2021/3/25",
            "2021.03.25.",
            "20210325",
            "2021年3月25日",
            "2021-03-25 00:00:00",
            "2021-Mar-25",
        ],
        *["25/03/2021", "3/25/2021", "3/25/21", "25.3.2021", "25. 3. 2021", "25-03-2021 12:00 AM"],
        *[
            "25-Mar-21",
            "25MAR2021",
            "25 March 2021",
            "Mar. 25, 2021",
            "March 25th, 2021",
            "25th of March 2021",
        ],
        *["Thursday, March 25, 2021", "Thu 3/25/2021", "Donnerstag, 25. März 2021", "25 de marzo de 2021"],
        *["March 25 2021", "Thu, 25 Mar 2021 00:00:00 GMT", " 25\xa0mars 2021 "],
    ],
)
def test_date_formats_are_parsed(cell):
    assert DateFormat().parse(cell) == datetime(2021, 3, 25)


@pytest.mark.parametrize("cell", ["2021-03", "03/2021", "March 2021", "Mar-21", "Mar-2021"])
def test_month_parses_as_first_day(cell):
    assert DateFormat().parse(cell) == datetime(2021, 3, 1)


@pytest.mark.parametrize(
    "cell",
    [
        "2021-03-25T14:05:00.000Z",
        "2021-03-25 14:05:00+01:00",
        "3/25/2021 2:05\u202fPM",
        "25.03.2021, 14:05 Uhr",
    ],
)
def test_timestamps_keep_their_wall_clock_time(cell):
    assert DateFormat().parse(cell) == datetime(2021, 3, 25, 14, 5)


@pytest.mark.parametrize(
    "cell", ["1.2.10", "2021", "31/02/2021", "555-12-3456", "10.0.0.1", "A-12", "20211345", "May"]
)
def test_versions_codes_and_impossible_dates_are_not_dates(cell):
    assert not is_date(cell)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["03/05/2021", "13/05/2021"], datetime(2021, 5, 3)),
        (["03/05/2021", "05/13/2021"], datetime(2021, 3, 5)),
        (["03.05.21", "28.05.21", "14.01.22"], datetime(2021, 5, 3)),
        (["3/5/74", "5/13/88"], datetime(1974, 3, 5)),
    ],
)
def test_field_order_is_inferred_from_column(cells, expected):
    assert DateFormat.infer(cells).parse(cells[0]) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["03/05/2021", "04/05/2021"],
        ["03/05/2021", "13/05/2021", "05/13/2021"],
        ["03/05/2021", "13.05.2021", "14.05.2021"],
        ["21-05-03", "21-06-28", "22-01-14"],
    ],
)
def test_ambiguous_date_is_rejected(cells):
    with pytest.raises(ValueError, match=r"may be .* date_order"):
        DateFormat.infer(cells).parse(cells[0])


def test_explicit_order_is_validated_against_all_cells():
    assert DateFormat.infer(["03/05/2021"], "mdy").parse("03/05/2021") == datetime(2021, 3, 5)
    with pytest.raises(ValueError, match="13/05/2021"):
        DateFormat.infer(["03/05/2021", "13/05/2021"], "mdy")
