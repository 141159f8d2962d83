import subprocess
import sys
from hashlib import blake2b

import numpy as np
import pytest

import fusekit
from fusekit.core.storage.serialization import deserialize_value, serialize_value


def fit_column_encoder(cells, **options):
    """Fit an encoder to one column of `cells`, and return a function that encodes a cell."""
    encoder = fusekit.create("encoders", "tabular", **options)
    encoder.setup(deserialize_value(serialize_value(encoder.fit([{"price": cell} for cell in cells]))))
    return lambda cell: encoder.prepare({"price": cell}).tolist()


def test_format_1_state_matches_hand_computed_encoding():
    encoder = fusekit.create("encoders", "tabular")
    hashes = [blake2b(colour, digest_size=8).hexdigest() for colour in (b"blue", b"red")]
    numbers = {"name": "n", "edges": np.array([0.0, 10, 1000]), "notation": ["", ""]}
    encoder.setup({"columns": [numbers, {"name": "c", "values": hashes}]})
    rows = [{"c": " Red ", "n": "257.5"}, {"n": "NA", "c": "green"}, {"n": "-1e300", "c": None}]
    actual = encoder(encoder.collate([encoder.prepare(row) for row in rows]))
    unit = 0.5**0.5
    # empty, 0 to 10, 10 to 1000 | empty, other, blue, red
    expected = [[0, unit, -unit / 2, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0, 0], [0, -unit, -unit, 1, 0, 0, 0]]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert encoder.width == 7
    assert not list(encoder.parameters())


@pytest.mark.parametrize(
    ("formatted", "plain"),
    [
        ("$1,234.50", "1234.5"),
        ("1.234,50 €", "1234.5"),
        ("1\u202f234,5", "1234.5"),
        ("CHF 1'234.50", "1234.5"),
        ("Rs. 1,23,456", "123456"),
        ("$1,250", "1250"),
        ("0,125", "0.125"),
        ("(12.50)", "-12.5"),
        ("-$12", "-12"),
        ("−12", "-12"),
        ("1.5E+3", "1500"),
        (".5", "0.5"),
        ("#N/A", None),
    ],
)
def test_formatted_number_encodes_like_plain_number(formatted, plain):
    encode = fit_column_encoder(["-100", "0", "1", "2000", "200000"])
    assert encode(formatted) == encode(plain) != encode("3")


@pytest.mark.parametrize(
    ("cells", "options", "value"),
    [(["0.5", "9000"], {}, "1250"), (["0,5", "9000"], {}, "1.25"), (["0", "9000"], {"decimal": ","}, "1.25")],
)
def test_decimal_separator_is_inferred_or_configured(cells, options, value):
    encode = fit_column_encoder(cells, **options)
    assert encode("1,250") == encode(value)


@pytest.mark.parametrize(
    "cell", ["1,250", "1.250", "twelve", "12..5", "1,2,3", "inf", "1e999", "5%", "$7", "<5"]
)
def test_invalid_numeric_cell_is_reported_in_fit_and_prepare(cell):
    cells = ["€5", "€980", "€7"]
    for attempt in (lambda: fit_column_encoder([*cells, cell]), lambda: fit_column_encoder(cells)(cell)):
        with pytest.raises(fusekit.InputError) as caught:
            attempt()
        assert f'"price" holds "{cell}"' in str(caught.value)


def test_codes_are_categorical_and_logged(capsys):
    encode = fit_column_encoder(["007", "7", "120"] * 2)
    assert encode("007") != encode("7") == encode("7.0")
    assert encode("8") == encode("9999") == [0, 1, 0, 0, 0]
    assert '"price" is read as categories' in capsys.readouterr().err


def test_categories_option_overrides_numeric_detection():
    encode = fit_column_encoder(["1", "1", "1", "2", "2"], categories=["price"], max_categories=1)
    assert [encode("1"), encode("2")] == [[0, 0, 1], [0, 1, 0]]
    with pytest.raises(fusekit.ConfigError, match="prize"):
        fit_column_encoder(["1"], categories=["prize"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cells", [[], [None], ["5", "5"]])
def test_constant_or_empty_column_encodes_without_warning(cells):
    assert np.linalg.norm(fit_column_encoder(cells)("6")) <= 1


@pytest.mark.parametrize("bins", [1, 16])
@pytest.mark.parametrize(
    "numbers",
    [
        np.random.default_rng(0).integers(30_000, 150_000, 40),
        [0] * 30 + [1],
        [1, 2, 3] * 5,
        [-2.5, 1e9],
        [0, 0],
    ],
)
def test_state_omits_cell_values_and_preserves_order(numbers, bins):
    encoder = fusekit.create("encoders", "tabular", bins=bins)
    state = encoder.fit([{"salary": str(number), "town": "Springfield"} for number in numbers])
    assert not set(state["columns"][0]["edges"]) & set(numbers)
    assert "springfield" not in repr(state).lower()
    encoder.setup(state)
    sums = [encoder.prepare({"salary": str(number)}).sum() for number in sorted(set(numbers))]
    assert sums == sorted(set(sums))


def test_preparation_matches_encoder_without_torch():
    rows = [{"price": f"{n} EUR", "size": "SML"[n % 3]} for n in range(9)]
    encoder = fusekit.create("encoders", "tabular")
    encoder.setup(state := encoder.fit(rows))
    script = f"""
import sys, fusekit
from fusekit.core.storage.serialization import deserialize_value
state = deserialize_value(sys.stdin.buffer.read())
preparation = fusekit.load_preparation({{"kind": "tabular"}}, state, None)
print(preparation.prepare({rows[4]}).tolist(), "torch" in sys.modules)
"""
    stdout = subprocess.check_output([sys.executable, "-c", script], input=serialize_value(state))
    assert stdout.decode().strip() == f"{encoder.prepare(rows[4]).tolist()} False"
