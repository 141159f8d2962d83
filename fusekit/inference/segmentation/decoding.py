"""Decode document boundaries from boundary scores and per-page class probabilities."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

MIN_BOUNDARY_CONFIDENCE = 0.8
"""A boundary decision, positive or negative, with a lower posterior is marked as uncertain."""
MIN_PAGE_CONFIDENCE = 0.8
"""Without a boundary model, a class change between pages with this confidence is a boundary."""
CLASS_REPEAT_PROBABILITY = 0.3
"""The probability, beyond chance, that the next document of a stack has the same class."""
MIN_LABEL_NOISE = 0.02
SINGLE_DOCUMENT_PRIOR_ODDS = 4.0
"""The prior odds that a file is a single document and not a stack."""
MAX_LOG_RATIO = 30.0


class Segmentation(NamedTuple):
    """Arrays of shape [pages]: the boundary decision, its posterior, and whether it is uncertain."""

    is_start: np.ndarray
    confidence: np.ndarray
    is_uncertain: np.ndarray


def segment_with_hmm(
    log_ratios: np.ndarray, probabilities: np.ndarray, boundary_rate: float, label_noise: float
) -> Segmentation:
    """Segment pages with a hidden Markov model whose state is the class of the current document.

    Args:
        log_ratios: Shape [pages]. Log likelihood ratios of a boundary before the page. Index 0 is ignored.
        probabilities: Shape [pages, classes]. A task without classes has a single column.
        boundary_rate: The prior fraction of a stack's pages that start a document.
        label_noise: The probability that a continuation page is uninformative about its document's class.
    """
    if (page_count := len(log_ratios)) == 1:
        return Segmentation(np.ones(1, bool), np.ones(1), np.zeros(1, bool))
    ratios = np.exp(np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO))
    emissions = [
        compute_class_likelihood_ratios(probabilities, noise) for noise in (MIN_LABEL_NOISE, label_noise)
    ]
    odds = ratios * boundary_rate / (1 - boundary_rate)
    stack_posteriors, any_boundary = _run_forward_backward(odds, *emissions)
    # The stack hypothesis is tested with a sparse prior, or two long documents would be taken for one.
    sparse_odds = min(boundary_rate / (1 - boundary_rate), 1 / page_count)
    _, stack_posterior = _run_forward_backward(ratios * sparse_odds, *emissions)
    stack_prior = 1 - (1 + sparse_odds) ** (1 - page_count)
    stack_weight = stack_posterior / stack_prior
    single_weight = SINGLE_DOCUMENT_PRIOR_ODDS * (1 - stack_posterior) / (1 - stack_prior)
    posteriors = stack_posteriors
    if any_boundary:
        conditional = np.minimum(stack_posteriors / any_boundary, 1)
        posteriors = conditional * stack_weight / (stack_weight + single_weight)
    posteriors[0] = 1
    is_start, confidence = posteriors > 0.5, np.maximum(posteriors, 1 - posteriors)
    # A boundary that only the single-document prior suppressed is uncertain regardless of its posterior.
    is_suppressed = (stack_posteriors > 0.5) & ~is_start
    return Segmentation(is_start, confidence, (confidence < MIN_BOUNDARY_CONFIDENCE) | is_suppressed)


def compute_class_likelihood_ratios(probabilities: np.ndarray, label_noise: float | np.ndarray) -> np.ndarray:
    """Convert class `probabilities` [..., classes] to P(page | class) / P(page), mixed with `label_noise`."""
    return (1 - label_noise) * probabilities * probabilities.shape[-1] + label_noise


def _run_forward_backward(
    odds: np.ndarray, start_emissions: np.ndarray, continuation_emissions: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the posterior of a boundary before every page, and the posterior of at least one boundary."""

    def apply_transition(weights: np.ndarray) -> np.ndarray:
        return CLASS_REPEAT_PROBABILITY * weights + (1 - CLASS_REPEAT_PROBABILITY) * weights.mean()

    forward, normalizers = start_emissions / start_emissions[0].sum(), np.ones(len(odds))
    any_boundary, starts = np.zeros(start_emissions.shape[1]), np.zeros(start_emissions.shape)
    for page in range(1, len(odds)):
        starts[page] = odds[page] * start_emissions[page] * apply_transition(forward[page - 1])
        paths = starts[page] + continuation_emissions[page] * forward[page - 1]
        normalizers[page] = paths.sum()
        forward[page] = paths / normalizers[page]
        any_boundary = (starts[page] + continuation_emissions[page] * any_boundary) / normalizers[page]
    backward, posteriors = np.ones(start_emissions.shape[1]), np.zeros(len(odds))
    for page in range(len(odds) - 1, 0, -1):
        posteriors[page] = starts[page] @ backward / normalizers[page]
        start_paths = odds[page] * apply_transition(start_emissions[page] * backward)
        backward = (start_paths + continuation_emissions[page] * backward) / normalizers[page]
    return posteriors, min(float(any_boundary.sum()), 1.0)


def segment_by_class_change(probabilities: np.ndarray) -> Segmentation:
    """Segment where the class changes between confident pages. Low-confidence pages between are uncertain."""
    is_start, confidence = np.arange(len(probabilities)) == 0, np.ones(len(probabilities))
    for previous, current in pairwise(np.flatnonzero(probabilities.max(1) >= MIN_PAGE_CONFIDENCE)):
        if probabilities[previous].argmax() != probabilities[current].argmax():
            is_start[current] = True
            confidence[previous + 1 : current + 1] = 1 if current == previous + 1 else 0.5
    return Segmentation(is_start, confidence, confidence < MIN_BOUNDARY_CONFIDENCE)
