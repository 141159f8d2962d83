import numpy as np
import pytest

from fusekit import Metric
from fusekit.cli import evaluate
from fusekit.cli.display import print_metrics
from fusekit.core.metrics import find_precision_threshold
from fusekit.evaluation.reports.metric_format import MetricFormat

MAE = Metric("mae", "MAE", higher_is_better=False)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.000123, "0.00012"), (3.14e-7, "3.1e-07"), (0.0, "0.000"), (0.25, "0.250"), (12345.6, "12,346")],
)
def test_error_metric_keeps_significant_digits_at_any_magnitude(capsys, value, expected):
    print_metrics("Test MAE", MAE, {"mae": value, "rmse": value, "count": 9})
    assert capsys.readouterr().out == f"Test MAE: {expected} of 9 records; RMSE {expected}.\n"


def test_value_far_below_reference_is_not_formatted_as_zero():
    formatter = MetricFormat(MAE, reference=2.5)
    assert [*map(formatter.format_value, (2.5, 0.00012, 0.0)), formatter.format_difference(0.0003)] == [
        "2.500",
        "0.00012",
        "0.000",
        "+0.0003",
    ]


@pytest.mark.parametrize(("threshold", "expected"), [(0.8126, "0.812"), (0.9996187, "0.999618")])
def test_suggested_min_confidence_is_rounded_down(capsys, threshold, expected):
    result = find_precision_threshold(0.95, np.full(60, threshold), np.ones(60, bool))
    scores = {"mae": 1.0, "count": 60, "early_exit": None, "unsure": {}, "left_out": {}}
    evaluate._print_evaluation(MAE, scores | {"thresholds": {"0.95": result}})
    assert f"--min-confidence {expected} answers 100.0%" in capsys.readouterr().out


def test_control_characters_in_error_path_are_escaped(cli):
    assert r"error: a\x1b]0;b\x07 is not a run directory" in cli("predict", "a\x1b]0;b\x07", "c.png").stderr
