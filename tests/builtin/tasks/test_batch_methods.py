"""`answer_batch` and `pool_batch` agree with the per-record methods, including a plugin's overrides."""

import numpy as np
import pytest

from fusekit import Classification, Multilabel, Regression

TASKS = [
    (Classification, ["a", "b", "c"], {"temperature": 2.0, "known_above": 0.1, "known_slope": 1.5}),
    (Multilabel, ["a; b", "c"], {"scale": 2.0, "offsets": [0.0, -1.0, 1.0], "threshold": 0.7}),
    (Regression, ["1", "2", "3", "5", "8", "400"], {"reach": 0.5}),
]
PAGE_OUTPUTS = np.array([[1.0, 8], [2, 0], [4, 6], [3, 3]])


def create_task(task_class, labels):
    task = task_class()
    task.setup(task.fit(labels))
    return task


@pytest.mark.parametrize("record_count", [0, 1, 20])
@pytest.mark.parametrize(("task_class", "labels", "calibration"), TASKS)
def test_answer_batch_matches_answer(task_class, labels, calibration, record_count):
    task = create_task(task_class, labels)
    outputs = np.random.default_rng(0).normal(size=(record_count, len(task.outputs)))
    for state in (calibration, {}):
        assert task.answer_batch(outputs, state) == [task.answer(row, state) for row in outputs]


@pytest.mark.parametrize(("task_class", "labels", "calibration"), TASKS)
def test_answer_batch_calls_overridden_answer(task_class, labels, calibration):
    class ExtendedTask(task_class):
        def answer(self, outputs, calibration):
            return {**super().answer(outputs, calibration), "shape": outputs.shape}

    task = create_task(ExtendedTask, labels)
    answers = task.answer_batch(np.ones((2, len(task.outputs))), calibration)
    assert [answer["shape"] for answer in answers] == [(len(task.outputs),)] * 2


def test_multilabel_applies_threshold_per_record():
    answers = create_task(Multilabel, ["a; b", "c"]).answer_batch(np.array([[1.0, -1, 2], [-3, -1, -2]]), {})
    assert [answer["labels"] for answer in answers] == [["c", "a"], ["b"]]


def test_pool_batch_averages_pages_per_record():
    assert Classification().pool_batch(PAGE_OUTPUTS, np.array([0, 1, 3])).tolist() == [[1, 8], [3, 3], [3, 3]]
    assert Classification().pool_batch(PAGE_OUTPUTS[:0], np.array([], int)).shape == (0, 2)


def test_pool_batch_calls_overridden_pool_for_single_pages():
    class MaxPoolTask(Classification):
        def pool(self, outputs):
            return 2 * outputs.max(0)

    assert MaxPoolTask().pool_batch(PAGE_OUTPUTS, np.array([0, 1, 3])).tolist() == [[2, 16], [8, 12], [6, 6]]
