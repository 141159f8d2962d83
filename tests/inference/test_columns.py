"""Date and percentage columns, and inputs outside the training data, through the public API."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import fusekit
from fusekit.apps.serve.app import create_app

pytestmark = pytest.mark.usefixtures("warm_cache")

CITY_PREMIUMS = {"Paris": 200_000, "Lyon": 0, "Nice": 80_000}
HOUSE = {"area": 90, "city": "Paris", "garage": 20, "noise": "5%", "colour": "red"}
OUTLIERS = [{"area": 800}, {"area": 8000}, {"area": 2}, {"area": None}, {"city": "Rome"}, {"city": None}]
COMPLAINTS = {
    "billing": ["refund my payment", "the invoice is wrong", "I was charged twice"],
    "account": ["cannot log in", "change my email", "reset my password"],
    "delivery": ["the courier never came", "my parcel is late", "the box was damaged"],
}


def train_run(data, task, directory, overrides=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        overrides = {"task.kind": task, **dict(overrides)}
        return fusekit.train("fast", data=data, out=directory / "run", overrides=overrides)


def make_houses(row_count, seed=0):
    """Generate house prices that ignore `noise` and `colour`. An empty `garage` contributes 0."""
    rng = np.random.default_rng(seed)
    houses = pd.DataFrame(
        {
            "area": rng.integers(30, 151, row_count),
            "city": rng.choice(list(CITY_PREMIUMS), row_count),
            "garage": rng.choice([np.nan, 15, 20, 25], row_count),
            "noise": [f"{number}%" for number in rng.integers(1, 60, row_count)],
            "colour": rng.choice(["red", "green", "blue"], row_count),
        }
    )
    prices = 3000 * houses.area + houses.city.map(CITY_PREMIUMS) + 2000 * houses.garage.fillna(0)
    return houses.assign(label=(prices + rng.normal(0, 6000, row_count)).round())


def make_sales(trend=0.5):
    rng = np.random.default_rng(0)
    days = rng.choice(900, 200, replace=False)
    dates = pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")
    sales = 500 + trend * days + 150 * (dates.day_of_week >= 5) + rng.normal(0, 5, len(days))
    return pd.DataFrame({"sold": dates, "label": sales.round(2)})


@pytest.fixture(scope="module")
def house_run(tmp_path_factory):
    return train_run(make_houses(250), "regression", tmp_path_factory.mktemp("houses")).run.directory


@pytest.fixture(scope="module")
def sales_model(tmp_path_factory):
    """Return a regression model trained on day-first dates."""
    sales = make_sales()
    sales["sold"] = sales.sold.dt.strftime("%d/%m/%Y")
    return fusekit.load(
        train_run(sales, "regression", tmp_path_factory.mktemp("sales")).run.directory, engine="onnx"
    )


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_reason_names_anomalous_cell_of_important_column(house_run, engine):
    predictions = fusekit.load(house_run, engine=engine).predict([HOUSE | cells for cells in OUTLIERS])
    for prediction, [column] in zip(predictions, OUTLIERS, strict=True):
        assert prediction.reason.startswith(f'outside the training data: "{column}"')


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"city": "Paris."}, 510_000),
        ({"garage": None}, 470_000),
        ({"noise": "9000%"}, 510_000),
        ({"noise": None, "colour": "pink"}, 510_000),
    ],
)
def test_anomaly_in_unimportant_column_does_not_abstain(house_run, cells, expected):
    [prediction] = fusekit.load(house_run).predict(HOUSE | cells)
    assert prediction.reason is None
    assert prediction.interval[0] < expected < prediction.interval[1]


def test_in_distribution_rows_are_not_flagged(house_run):
    predictions = fusekit.load(house_run).predict(make_houses(200, seed=1))
    assert sum(prediction.reason is not None for prediction in predictions) <= 2


def test_reason_appears_in_cli_csv_and_http_output(house_run, cli, tmp_path):
    pd.DataFrame([HOUSE, HOUSE | {"area": 800}]).to_csv(path := tmp_path / "new.csv", index=False)
    rows = csv.DictReader(io.StringIO(cli("predict", house_run, path, "--format", "csv").stdout))
    assert ['"area"' in row["reason"] for row in rows] == [False, True]
    assert cli("predict", house_run, path).stdout.splitlines()[1].startswith("unsure")
    parts = [(name, (None, str(cell))) for name, cell in (HOUSE | {"area": 800}).items()]
    with TestClient(create_app(fusekit.load(house_run)), base_url="http://localhost") as client:
        assert '"area"' in client.post("/predict", files=parts).json()[0]["reason"]


def test_one_extreme_training_value_does_not_extend_the_range(tmp_path):
    houses = make_houses(100)
    houses.loc[:2, "area"] = [99_000, 99_500, 90]
    model = train_run(houses.assign(split=["train"] * 90 + ["val"] * 10), "regression", tmp_path)
    assert '"area"' in model.predict(HOUSE | {"area": 8000})[0].reason


def test_classifier_abstains_on_anomaly_in_important_column(tmp_path):
    houses = make_houses(120)
    model = train_run(
        houses.assign(label=np.where(houses.area > 90, "large", "small")), "classification", tmp_path
    )
    changes = [{"area": None}, {"area": 8000}, {"area": 140, "city": "Rome"}]
    assert [prediction.label for prediction in model.predict([HOUSE | cells for cells in changes])] == [
        None,
        None,
        "large",
    ]


def test_date_column_encodes_trend_and_weekly_cycle(sales_model):
    assert sales_model.metrics["test"]["r2"] > 0.97
    friday, saturday = sales_model.predict([{"sold": "2022-05-06"}, {"sold": "May 7, 2022"}])
    assert [friday.value, saturday.value] == pytest.approx([745, 895.5], abs=25)
    assert '"sold" is not between 20' in sales_model.predict({"sold": "2031-01-01"})[0].reason


def test_day_and_month_are_not_swapped_between_training_and_prediction(sales_model):
    def predict_first(*cells):
        return sales_model.predict(pd.DataFrame({"sold": cells}))[0]

    expected = predict_first("2022-01-11").value
    assert expected != pytest.approx(predict_first("2022-11-01").value, abs=50)
    assert predict_first("11/01/2022").value == expected
    assert predict_first("01/11/2022", "01/25/2022").value == expected
    assert "may be 2022-01-11 or 2022-11-01" in predict_first("01/11/2022", "01/25/2022", "25/01/2022").error
    assert "may be" in predict_first("01-11-2022").error


def test_future_date_does_not_abstain_without_trend(tmp_path):
    make_sales(trend=0).to_excel(path := tmp_path / "sales.xlsx", index=False)
    [saturday] = train_run(path, "regression", tmp_path).predict(
        pd.DataFrame({"sold": [pd.Timestamp("2026-05-09")]})
    )
    assert saturday.reason is None
    assert saturday.value == pytest.approx(650, abs=20)


def test_ambiguous_training_dates_need_the_date_order_option(tmp_path):
    cells = [f"01/{month:02}/{year}" for year in (2021, 2022, 2023) for month in range(1, 13)]
    sales = pd.DataFrame({"sold": cells, "label": np.arange(100, 136)})
    with pytest.raises(fusekit.FusekitError, match=r'"sold".* may be .*date_order'):
        train_run(sales, "regression", tmp_path)
    model = train_run(sales, "regression", tmp_path, {"branches.columns.encoder.date_order": "dmy"})
    assert model.predict({"sold": "2022-07-01"})[0].value == pytest.approx(118, abs=2)


def test_multilabel_abstains_on_unrelated_text(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for index in range(90):
        labels = rng.choice(list(COMPLAINTS), rng.integers(1, 3), replace=False).tolist()
        complaints = " and ".join(rng.choice(COMPLAINTS[label]) for label in labels)
        rows.append({"text": f"Case {index}: {complaints}, please help", "label": labels})
    model = fusekit.load(train_run(pd.DataFrame(rows), "multilabel", tmp_path).run.directory)
    unrelated = [
        "Whisk two eggs with sugar.",
        "asdf qwer",
        "Der Zug fährt um acht.",
        "???",
        "Case 7: please help",
    ]
    assert all(prediction.reason for prediction in model.predict([{"text": text} for text in unrelated]))
    [related] = model.predict({"text": "Case 99: I cannot log in today, please help"})
    assert (related.labels, related.reason) == (["account"], None)
