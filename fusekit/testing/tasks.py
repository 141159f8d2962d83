"""Contract check for tasks."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.tasks import RESERVED_KEYS, Answer, Metric, Task
from fusekit.core.metrics import check_metric, compute_metrics
from fusekit.inference.prediction import strip_label_names
from fusekit.testing.under_test import ComponentUnderTest, is_identical

DEFAULT_LABELS = ["1", "2", "3"] * 8  # Valid both as class names and as numbers.
OPTIMIZER_STEPS = 200


def check_task(component: str | type, labels: Sequence[str] | None = None, /, **options: Any) -> None:
    """Check a task from `read` to `metrics`, including that minimizing its loss improves its metric.

    Args:
        component: A registered name, or the class.
        labels: Raw label cells, as in a table. By default `1`, `2` and `3`, eight times each.
        **options: The task's options.
    """
    subject = ComponentUnderTest("tasks", component, options)
    assert_true = subject.assert_true
    with subject.report_errors("construction"):
        task: Task = subject.spec.build()
    assert_true(isinstance(getattr(task, "metric", None), Metric), "set `metric` to a `fusekit.Metric`.")
    with subject.report_errors("its `metric`"):
        check_metric(task)
    labels = _check_labels(subject, task, DEFAULT_LABELS if labels is None else labels)
    state = subject.check_fit(labels)
    with subject.report_errors("`setup` from the saved options and state, with no `fit`"):
        task = subject.saved.build()
        task.setup(state)
    names = getattr(task, "outputs", ())
    has_names = len(names) > 0 and all(isinstance(name, str) for name in names)
    assert_true(has_names, "`setup` must set `outputs` to a name for each of the head's outputs.")

    untrained = np.random.default_rng(0).normal(size=(len(labels), len(names)))
    if not task.labelled:
        _check_answers(subject, task, untrained, {})
        return
    trained = _minimize_loss(subject, task, labels, untrained)
    with subject.report_errors("`calibrate`, with many held-out records, one and none"):
        calibrations: list[State] = [
            subject.round_trip_value(task.calibrate(trained[:count], labels[:count]), "calibrate")
            for count in (len(labels), 1, 0)
        ]
    for calibration in [*calibrations, {}]:
        answers = _check_answers(subject, task, trained, calibration)
        _check_export(subject, task, trained, calibration, answers)
    before, after = (_compute_score(subject, task, outputs, labels) for outputs in (untrained, trained))
    assert_true(
        after > before if task.metric.higher_is_better else after < before,
        f"minimizing the loss changed its {task.metric.title} from {before:.3g} to {after:.3g}. "
        "Check `loss`, `answer` and `higher_is_better`.",
    )
    _check_pooling(subject, task, untrained)
    if type(task).log_odds is not Task.log_odds:
        with subject.report_errors("`log_odds` of a label in an answer's `probabilities`"):
            log_odds = task.log_odds(trained, next(iter(answers[0]["probabilities"])), calibrations[0])
        assert_true(
            _is_finite_vector(log_odds, len(labels)), "`log_odds` must return a finite number per row."
        )


def _check_labels(subject: ComponentUnderTest, task: Task, cells: Sequence[str]) -> list[str]:
    """Check `read`, `join` and `strata`, and return the normalized labels of `cells`."""
    assert_true = subject.assert_true
    with subject.report_errors("`read`"):
        normalized = list(task.read(cells))
        labels = [label for label in normalized if label is not None]
        renormalized = list(task.read(labels))
    has_strings = len(normalized) == len(cells) and all(isinstance(label, str) for label in labels)
    assert_true(has_strings, "`read` must return a string or `None` for each label.")
    assert_true(renormalized == labels, "`read` must be idempotent.")
    assert_true(len(set(labels)) > 1, "pass at least two different labels.")
    with subject.report_errors("`join`"):
        joined = task.join(sorted(set(labels))[:2])
        is_normalized = joined is None or list(task.read([joined])) == [joined]
    assert_true(is_normalized, "`join` must return `None`, or a label that `read` leaves unchanged.")
    with subject.report_errors("`strata`"):
        strata = task.strata(labels)
    has_lists = len(strata) == len(labels) and all(len(row) and not isinstance(row, str) for row in strata)
    assert_true(has_lists, "`strata` must return a non-empty list of names for each label.")
    return labels


def _minimize_loss(
    subject: ComponentUnderTest, task: Task, labels: list[str], initial: np.ndarray
) -> np.ndarray:
    """Check `targets`, `weights` and `loss`, and optimize the outputs `initial` [records, outputs]."""
    assert_true = subject.assert_true
    with subject.report_errors("`targets` and `weights`"):
        targets, weights = task.targets(labels), task.weights(labels)
        last_target = task.targets(labels[-1:])
    has_dtype = isinstance(targets, np.ndarray) and targets.dtype in (np.float32, np.int64)
    message = "`targets` must return [records, ...] of float32 or int64."
    assert_true(has_dtype and len(targets) == len(labels), message)
    message = "a target depends on the other labels. Compute their statistics in `fit`."
    assert_true(is_identical(last_target, targets[-1:]), message)
    has_weights = _is_finite_vector(weights, len(labels)) and weights.min() >= 0 and weights.any()
    assert_true(has_weights, "`weights` must return [records] of non-negative numbers, not all zero.")

    outputs = torch.tensor(initial, dtype=torch.float32, requires_grad=True)
    with subject.report_errors("`loss`"):
        losses = task.loss(outputs, torch.from_numpy(targets))
        assert_true(losses.shape == (len(labels),), "`loss` must return one number per row, not their mean.")
        last_loss = task.loss(outputs[-1:], torch.from_numpy(last_target))
        assert_true(losses.isfinite().all(), "`loss` is not finite.")
        assert_true(torch.allclose(last_loss, losses[-1:], atol=1e-5), "a row's loss depends on its batch.")
        assert_true(losses.requires_grad, "no gradient passes through `loss`.")
        optimizer = torch.optim.Adam([outputs], lr=0.05)
        for _ in range(OPTIMIZER_STEPS):
            optimizer.zero_grad()
            task.loss(outputs, torch.from_numpy(targets)).sum().backward()
            optimizer.step()
    assert_true(outputs.isfinite().all(), "the gradient of `loss` is not finite.")
    return outputs.detach().double().numpy()


def _check_answers(
    subject: ComponentUnderTest, task: Task, outputs: np.ndarray, calibration: State
) -> list[Answer]:
    """Check `answer`, `answer_batch` and `describe`, and return the answers of `outputs`."""
    assert_true = subject.assert_true
    with subject.report_errors("`answer` and `describe`"):
        answers = [task.answer(row, calibration) for row in outputs]
        description = task.describe(answers[0])
    with subject.report_errors("serializing its answers as JSON"):
        json.dumps(answers, allow_nan=False)
    assert_true(isinstance(description, str), "`describe` must return a string.")
    reserved = sorted(RESERVED_KEYS & answers[0].keys())
    assert_true(not reserved, f"the keys {reserved} are reserved for predictions. Rename them in `answer`.")
    if task.single_label:
        has_keys = all("label" in answer and 0 <= answer.get("confidence", -1) <= 1 for answer in answers)
        assert_true(has_keys, "with `single_label`, an answer needs a `label` and a `confidence` of 0 to 1.")
    for count in (len(outputs), 1, 0):
        with subject.report_errors(f"`answer_batch` of {count} records"):
            batch_answers = list(task.answer_batch(outputs[:count], calibration))
        assert_true(_is_close_json(batch_answers, answers[:count]), "`answer_batch` differs from `answer`.")
    return answers


def _check_pooling(subject: ComponentUnderTest, task: Task, outputs: np.ndarray) -> None:
    """Check `pool` and `pool_batch` on records of 2, 1 and 3 pages, taken from the rows of `outputs`."""
    pages, starts = np.resize(outputs, (6, outputs.shape[1])), np.array([0, 2, 3])
    with subject.report_errors("`pool`"):
        expected = [task.pool(record_pages) for record_pages in np.split(pages, starts[1:])]
        shapes = {pooled.shape for pooled in expected}
    subject.assert_true(shapes == {pages.shape[1:]}, "`pool` must reduce [pages, outputs] to [outputs].")
    with subject.report_errors("`pool_batch`"):
        actual = task.pool_batch(pages, starts)
        is_equal = actual.shape == np.shape(expected) and np.allclose(actual, expected)
    subject.assert_true(is_equal, "`pool_batch` differs from `pool`.")


def _compute_score(subject: ComponentUnderTest, task: Task, outputs: np.ndarray, labels: list[str]) -> float:
    """Check `scores` and `metrics`, and return the mean score of `outputs`."""
    answers = _check_answers(subject, task, outputs, {})
    with subject.report_errors("`scores`"):
        scores = task.scores(answers, labels)
    subject.assert_true(
        _is_finite_vector(scores, len(labels)), "`scores` must return a finite number per record."
    )
    if task.single_label:
        subject.assert_true(set(scores) <= {0, 1}, "with `single_label`, each score must be 1 or 0.")
    with subject.report_errors("`metrics` as JSON, of many records and of one"):
        for count in (len(labels), 1):
            json.dumps(compute_metrics(task, answers[:count], labels[:count]), allow_nan=False)
    return float(scores.mean())


def _check_export(
    subject: ComponentUnderTest,
    task: Task,
    outputs: np.ndarray,
    calibration: State,
    answers: Sequence[Answer],
) -> None:
    with subject.report_errors("`export`"):
        exported: Mapping[str, Any] = task.export(torch.from_numpy(outputs).float(), calibration)
        for key, values in exported.items():
            expected = np.array([strip_label_names(answer[key]) for answer in answers])
            is_equal = values.shape == expected.shape and np.allclose(values.numpy(), expected, 1e-3, 1e-4)
            subject.assert_true(is_equal, f'`export` and `answer` return different numbers for "{key}".')


def _is_finite_vector(values: Any, length: int) -> bool:
    return isinstance(values, np.ndarray) and values.shape == (length,) and bool(np.isfinite(values).all())


def _is_close_json(actual: Any, expected: Any) -> bool:
    """Return whether two JSON values are equal, up to floating-point rounding."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        return actual.keys() == expected.keys() and all(
            _is_close_json(actual[key], expected[key]) for key in actual
        )
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(_is_close_json, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-9)
    return isinstance(actual, str | int | float | None) and actual == expected
