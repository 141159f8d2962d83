import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, r2_score

from fusekit import FusekitError, Regression
from fusekit.core.metrics import compute_metrics

PRICES = np.random.default_rng(0).lognormal(3, 1, 60)


def format_labels(values):
    return [f"{value:.2f}" for value in values]


def fit_task(values, **options):
    task = Regression(**options)
    task.setup(task.fit(format_labels(values)))
    return task


@pytest.mark.parametrize("coverage", [0.5, 0.9])
@pytest.mark.parametrize("transform", [np.exp, lambda x: 5 * x - 40, lambda x: np.floor(np.exp(x - 3))])
def test_interval_reaches_coverage_and_metrics_match_sklearn(transform, coverage):
    rng = np.random.default_rng(0)
    signal = rng.normal(4, 1, 4000)
    values = transform(signal + rng.normal(0, 0.4, 4000)).round(2)
    task = fit_task(values[:1000], coverage=coverage)
    outputs = task.targets(format_labels(transform(signal))) + rng.normal(0, 0.05, (4000, 1))
    calibration = task.calibrate(outputs[1000:2000], format_labels(values[1000:2000]))
    answers = [task.answer(row, calibration) for row in outputs[2000:]]
    metrics, predicted = (
        compute_metrics(task, answers, format_labels(values[2000:])),
        [answer["value"] for answer in answers],
    )
    assert metrics["coverage"] == pytest.approx(coverage, abs=0.04)
    assert metrics["mae"] == pytest.approx(mean_absolute_error(values[2000:], predicted))
    assert metrics["r2"] == pytest.approx(r2_score(values[2000:], predicted))


def test_auto_transform_uses_log_only_for_skewed_targets():
    assert fit_task(PRICES).log
    assert not fit_task(np.log(PRICES)).log


def test_outlier_does_not_inflate_target_scale():
    ages = np.linspace(20, 60, 99)
    assert fit_task([*ages, 99999]).targets(format_labels(ages)).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "values",
    [
        [*PRICES, PRICES.sum()],
        [PRICES.sum(), *PRICES],
        [*PRICES[:5], PRICES[:5].sum()],
        [*PRICES, PRICES.sum(), PRICES.mean()],
        [*PRICES, PRICES.sum(), *PRICES[:20]],
        [*(PRICES - 60), (PRICES - 60).sum()],
        [*(PRICES - 33), (PRICES - 33).sum()],
        [*PRICES.round(), PRICES.sum().round()],
    ],
)
def test_total_row_is_rejected_unless_allow_total(values):
    with pytest.raises(FusekitError, match="looks like a total"):
        Regression().read(format_labels(values))
    assert len(Regression(allow_total=True).read(format_labels(values))) == len(values)


def test_ordinary_columns_are_not_detected_as_totals():
    rng = np.random.default_rng(0)
    columns = [[], [1, 2, 3], [0] * 30, [0] * 30 + [1, 1]]
    for _ in range(30):
        columns += [rng.integers(-2, 3, 50), rng.poisson(1, 50), rng.lognormal(3, 1.5, 200)]
    assert all(len(Regression().read(format_labels(column))) == len(column) for column in columns)


def test_ambiguous_number_error_names_decimal_option():
    with pytest.raises(FusekitError, match="decimal"):
        Regression().read(["1,250", "30"])
    assert Regression(decimal=",").read(["1,250", "30", "n/a"]) == ["1.25", "30", None]
