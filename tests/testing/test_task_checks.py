import numpy as np
import pytest

from fusekit import Classification, Metric, Regression
from fusekit.testing import check_task


def override_task(base, **attributes):
    return type("Broken", (base,), attributes)


def compute_reversed_answers(task, outputs, calibration):
    return Regression.answer_batch(task, outputs[::-1], calibration)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (override_task(Regression, metric="mae"), "set `metric`"),
        (override_task(Regression, metric=Metric("mae", "MAE")), "minimizing the loss"),
        (override_task(Classification, metric=Metric("recall", "recall")), 'computes "accuracy"'),
        (
            override_task(Regression, metrics=lambda self, answers, labels: {"mae": 99.0}),
            "mean of its `scores`",
        ),
        (override_task(Regression, outputs=()), "a name for each"),
        (override_task(Regression, read=lambda self, labels: labels[1:]), "`read` must return"),
        (override_task(Regression, strata=lambda self, labels: labels), "`strata` must"),
        (override_task(Regression, fit=lambda self, labels: {"first": labels[0]}), "with no values"),
        (override_task(Regression, targets=lambda self, labels: np.array(labels, float)), "float32 or int64"),
        (override_task(Regression, weights=lambda self, labels: -np.ones(len(labels))), "`weights` must"),
        (override_task(Regression, loss=lambda self, x, y: (x - y).abs().mean()), "not their mean"),
        (
            override_task(Regression, loss=lambda self, x, y: (x - y.mean()).abs()[:, 0]),
            "depends on its batch",
        ),
        (override_task(Regression, loss=lambda self, x, y: (x.detach() - y)[:, 0]), "no gradient"),
        (override_task(Regression, loss=lambda self, x, y: (x + 3 * y).abs()[:, 0]), "minimizing the loss"),
        (override_task(Regression, calibrate=lambda self, x, labels: {"reach": x.max()}), "`calibrate`"),
        (
            override_task(Regression, export=lambda self, x, calibration: {"value": x[:, 0]}),
            "different numbers",
        ),
        (override_task(Regression, pool=lambda self, x: x.mean()), "`pool` must"),
        (override_task(Regression, scores=lambda self, answers, labels: 0.5), "`scores` must"),
        (
            override_task(Regression, metrics=lambda self, answers, labels: {"r2": np.nan}),
            "`metrics` as JSON",
        ),
        (override_task(Regression, single_label=True), "needs a `label`"),
        (override_task(Classification, log_odds=lambda self, x, label, calibration: x), "`log_odds` must"),
        (override_task(Regression, pool_batch=lambda self, x, starts: x[starts]), "`pool_batch` differs"),
        (override_task(Regression, answer_batch=compute_reversed_answers), "`answer_batch` differs"),
    ],
)
def test_check_task_reports_fault(task, message):
    with pytest.raises(AssertionError, match=message):
        check_task(task)


@pytest.mark.parametrize(("extra", "message"), [({"raw": np.zeros(1)}, "JSON"), ({"path": "x"}, "reserved")])
def test_check_task_rejects_invalid_answer(extra, message):
    class ExtendedRegression(Regression):
        def answer(self, outputs, calibration):
            return super().answer(outputs, calibration) | extra

    with pytest.raises(AssertionError, match=message):
        check_task(ExtendedRegression)
