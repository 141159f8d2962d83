import numpy as np
import pytest
from scipy.special import softmax

from fusekit import Classification
from fusekit.core.metrics import compute_calibration_error, find_precision_threshold
from fusekit.inference.postprocessing import Postprocessor
from fusekit.training import calibration
from fusekit.training.scoring import SampleScores


def fit_temperature(logits, truth):
    task, labels = Classification(), list(map(str, truth))
    task.setup(task.fit(labels))
    return task.calibrate(logits, labels)["temperature"]


def sample_logits(count, seed=0):
    """Return [count, 4] calibrated logits, and labels sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(count, 4))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_pages_pool_by_mean_log_probability():
    pooled = softmax(Classification().pool(np.log([[0.9, 0.1], [0.5, 0.5]]) + [[3], [-1]]))  # noqa: RUF005
    assert pooled == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("factor", [0.3, 4])
def test_temperature_recovers_logit_scale(factor):
    logits, truth = sample_logits(5000)
    assert fit_temperature(factor * logits, truth) == pytest.approx(factor, rel=0.05)


def test_small_error_free_sample_caps_confidence():
    truth = np.arange(18) % 2
    logits = np.eye(2)[truth]
    assert softmax(logits / fit_temperature(logits, truth), 1).max() == pytest.approx(19 / 20, abs=1e-4)


def test_calibration_error_matches_reference_value():
    error = compute_calibration_error(np.array([0.95, 0.95, 0.65, 0.65]), np.array([1, 1, 1, 0]))
    assert error == pytest.approx((0.05 + 0.15) / 2)


def make_held_out_scores(count, seed):
    """Simulate a calibrated two-stage model whose stages have independent evidence."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(4, size=count)
    early, late = (2.5 * (2.5 * np.eye(4)[truth] + rng.normal(size=(count, 4))) for _ in range(2))
    present = dict.fromkeys("ab", np.ones(count, bool))
    scores = SampleScores(np.arange(count), {"a + b": early + late, "a": early}, present, {})
    task, labels = Classification(class_weights="none"), list(map(str, truth))
    task.setup(task.fit(labels))
    return Postprocessor(task), calibration.HeldOutScores(scores, labels, None), truth


@pytest.mark.parametrize("count", [30, 60, 200, 1000])
def test_exit_threshold_bounds_accuracy_loss_on_unseen_data(count):
    _, unseen, truth = make_held_out_scores(50_000, 99)
    early, full = softmax(unseen.scores.outputs["a"], 1), unseen.scores.outputs["a + b"]
    accuracy_loss = (full.argmax(1) == truth).astype(int) - (early.argmax(1) == truth)
    exits = []
    for seed in range(10):
        threshold = calibration.fit_exit_thresholds(*make_held_out_scores(count, seed)[:2], [["a"]], 0.005)[
            "a"
        ]
        exits.append(early.max(1) >= threshold)
    assert np.mean(exits) > 0.4
    assert np.mean(accuracy_loss * exits) <= 0.005


def test_abstention_threshold_reaches_precision_on_unseen_data():
    def sample_predictions(count, seed):
        logits, truth = sample_logits(count, seed)
        return softmax(logits, 1).max(1), logits.argmax(1) == truth

    threshold = calibration.find_precision_threshold(*sample_predictions(3000, 0), np.ones(3000))
    confidences, is_correct = sample_predictions(50_000, 1)
    assert is_correct[confidences >= threshold].mean() == pytest.approx(0.95, abs=0.015)


def test_precision_threshold_requires_minimum_sample_size():
    confidence, is_correct = np.linspace(1, 0.01, 100), np.arange(100) < 76
    assert find_precision_threshold(0.95, confidence, is_correct)["coverage"] == 0.8
    assert "too little data" in find_precision_threshold(0.99, confidence, is_correct)["reason"]
