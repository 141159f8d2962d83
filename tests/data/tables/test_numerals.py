import pytest

from fusekit import is_number, read_numbers


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["11.37 EUR", " 5\xa0eur", "N/A", ""], [11.37, 5, None, None]),
        (["Rs. 107", "Rs.1,250", "RS 3"], [107, 1250, 3]),
        (["2.495E+02", "7"], [249.5, 7]),
        (["２４９．５", "１，２５０"], [249.5, 1250]),
        (["854.99-", "1,234.50 -", "7"], [-854.99, -1234.5, 7]),
        (["12,50- €", "12,50 €-", "€ 3-", "–4 €"], [-12.5, -12.5, -3, -4]),
        (["$ (121.00)", "($ 1,250)", "( 5 ) $", "$ -", "$-", "-"], [-121, -1250, -5, 0, 0, None]),
        (["12,-", "1.250,– €", "- €", "0,5"], [12, 1250, 0, 0.5]),
        (["(5%)", "(5)%", "5%-", "0"], [-5, -5, -5, 0]),
        (["1.250", "0,5"], [1250, 0.5]),
        (["1.250", "-", "2.125"], [1.25, None, 2.125]),
    ],
)
def test_notation_is_inferred_from_column(cells, numbers):
    assert read_numbers(cells) == numbers
    assert [is_number(cell) for cell in cells] == [number is not None for number in numbers]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("1,250", "may be 1.25 or 1250"), ("A4", "is not a number"), ("5%", "does not match")],
)
def test_error_quotes_invalid_or_ambiguous_cell(cell, message):
    with pytest.raises(ValueError, match=f'^"{cell}" {message}'):
        read_numbers(["3 €", "4 €", cell])


def test_explicit_decimal_mark_is_used():
    assert read_numbers(["1,250", "3"], decimal=",") == [1.25, 3]


@pytest.mark.parametrize(
    "cell", ["-5-", "(-5)", "-(5)", "(5)-", "5-7", "5+", "A-", "(5", "(A)", "(020) 555", "$"]
)
def test_ranges_codes_and_double_signs_are_not_numbers(cell):
    assert not is_number(cell)
