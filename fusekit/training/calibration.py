"""Fits the calibration and the confidence thresholds on held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusekit.core.interfaces.tasks import UNKNOWN_SHARE, Answer, Task
from fusekit.core.metrics import FALLBACK_THRESHOLD, TARGET_PRECISION
from fusekit.inference.postprocessing import Postprocessor, format_branch_subset
from fusekit.training.scoring import BranchSubsets, SampleScores

THRESHOLD_FLOOR_QUANTILE, THRESHOLD_FLOOR_RANGE = 0.17, (0.5, 0.9)
MIN_SAMPLES_FOR_THRESHOLD = 10
MIN_SAMPLES_FOR_EARLY_EXIT = 30
MIN_FIRST_EXIT_THRESHOLD, MIN_LATER_EXIT_THRESHOLD = 0.8, 0.6
"""The first stage of a raw scan has the least input, so it is the most error-prone on unusual pages."""
PRIOR_SAMPLE_COUNT = 45


@dataclass
class HeldOutScores:
    """The scores and labels of samples that the model was not fitted on.

    Attributes:
        unknown: The scores of the same samples, from fits that excluded their whole class.
    """

    scores: SampleScores
    labels: list[str]
    unknown: SampleScores | None


def fit_calibrations(task: Task, held_out: HeldOutScores, branch_subsets: BranchSubsets) -> Postprocessor:
    """Fit a calibration per branch subset, on the samples that have all of its inputs."""
    postprocessor = Postprocessor(task)
    for subset, names in branch_subsets.items():
        mask = np.all([held_out.scores.present[name] for name in names], axis=0)
        outputs, labels = held_out.scores.outputs[subset][mask], np.array(held_out.labels)[mask].tolist()
        if held_out.unknown:
            outputs = np.vstack([outputs, held_out.unknown.outputs[subset][mask]])
            labels += [""] * len(labels)
        postprocessor.calibrations[subset] = task.calibrate(outputs, labels)
    return postprocessor


def fit_abstention_threshold(
    postprocessor: Postprocessor, held_out: HeldOutScores, branches: Sequence[str]
) -> float:
    """Return the lowest confidence that reaches `TARGET_PRECISION` on inputs that include unknown classes."""
    if len(held_out.labels) < MIN_SAMPLES_FOR_THRESHOLD:
        return FALLBACK_THRESHOLD
    answers = held_out.scores.compute_answers(postprocessor, branches)
    confidences, is_correct = _get_confidences(answers), postprocessor.task.scores(answers, held_out.labels)
    weights = postprocessor.task.weights(held_out.labels).astype(np.float64)
    weights = np.where(weights > 0, weights / weights[weights > 0].mean(), 1)
    # An unknown class may be closer to a known class than the held-out classes are, hence a lower bound.
    floor = float(np.clip(np.quantile(confidences, THRESHOLD_FLOOR_QUANTILE), *THRESHOLD_FLOOR_RANGE))
    if held_out.unknown:
        unknown_answers = held_out.unknown.compute_answers(postprocessor, branches)
        confidences = np.concatenate([confidences, _get_confidences(unknown_answers)])
        is_correct = np.concatenate([is_correct, 0 * is_correct])
        weights = np.concatenate([weights, UNKNOWN_SHARE * weights])
    return max(find_precision_threshold(confidences, is_correct, weights), floor)


def compute_median_threshold(
    postprocessor: Postprocessor, unlabelled_scores: SampleScores, branches: Sequence[str]
) -> float:
    """Return a threshold that accepts at most half of `unlabelled_scores`, for a model with no labels."""
    confidences = _get_confidences(unlabelled_scores.compute_answers(postprocessor, branches))
    return max(FALLBACK_THRESHOLD, float(np.median(confidences)))


def find_precision_threshold(confidences: np.ndarray, is_correct: np.ndarray, weights: np.ndarray) -> float:
    """Return the lowest confidence whose weighted precision reaches `TARGET_PRECISION`, or else that value.

    Half an error is added as smoothing, so that a few correct answers do not suffice.
    """
    order = np.argsort(-confidences, kind="stable")
    precision = np.cumsum((weights * is_correct)[order]) / (np.cumsum(weights[order]) + 0.5)
    indices = np.flatnonzero(precision >= TARGET_PRECISION)
    return float(confidences[order][indices[-1]]) if len(indices) else TARGET_PRECISION


def fit_exit_thresholds(
    postprocessor: Postprocessor,
    held_out: HeldOutScores,
    exit_subsets: Sequence[Sequence[str]],
    max_loss: float,
    *,
    is_raw: bool = True,
) -> dict[str, float]:
    """Return the exit threshold by subset name. Together the exits lose at most `max_loss` accuracy.

    Args:
        exit_subsets: The branches that have been computed at every stage, in order.
        is_raw: `exit_subsets` is the sequence for scans without supplied text.
    """
    if len(held_out.labels) < MIN_SAMPLES_FOR_EARLY_EXIT:
        return {}
    full_answers = held_out.scores.compute_answers(postprocessor, list(held_out.scores.present))
    sample_count = len(full_answers)
    thresholds, is_remaining, total_loss = {}, np.ones(sample_count, bool), 0.0
    for stage, names in enumerate(exit_subsets, 1):
        early_answers = held_out.scores.compute_answers(postprocessor, names)
        confidences, losses = (
            _get_confidences(early_answers),
            compute_expected_loss(early_answers, full_answers),
        )
        # A small sample may underestimate that loss, so the stage's own error probability acts as a prior.
        losses += (1 - confidences) * min(1, PRIOR_SAMPLE_COUNT / sample_count)
        loss_budget = max_loss * sample_count * stage / len(exit_subsets) - total_loss
        if threshold := find_loss_threshold(confidences[is_remaining], losses[is_remaining], loss_budget):
            floor = MIN_FIRST_EXIT_THRESHOLD if is_raw and stage == 1 else MIN_LATER_EXIT_THRESHOLD
            thresholds[format_branch_subset(names)] = threshold = max(threshold, floor)
            total_loss += losses[is_remaining & (confidences >= threshold)].sum()
            is_remaining &= confidences < threshold
    return thresholds


def compute_expected_loss(early_answers: Sequence[Answer], full_answers: Sequence[Answer]) -> np.ndarray:
    """Return every early answer's expected accuracy loss, which has less variance than an error count."""
    pairs = zip(full_answers, early_answers, strict=True)
    return np.array([full["confidence"] - full["probabilities"][early["label"]] for full, early in pairs])


def find_loss_threshold(confidences: np.ndarray, losses: np.ndarray, loss_budget: float) -> float | None:
    """Return the lowest confidence above which `losses` sum to at most `loss_budget`, or `None`."""
    order = np.argsort(-confidences, kind="stable")
    accepted_count = int((np.cumsum(losses[order]) <= loss_budget).sum())
    return float(confidences[order][accepted_count - 1]) if accepted_count else None


def _get_confidences(answers: Sequence[Answer]) -> np.ndarray:
    return np.array([answer["confidence"] for answer in answers])
