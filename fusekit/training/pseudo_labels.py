"""Assigns pseudo-labels to unlabelled rows in several rounds, from the model's most confident predictions."""

from typing import NamedTuple

import numpy as np

from fusekit.core.interfaces.tasks import Task
from fusekit.training.solvers.ridge_regression import RidgeRegression

NO_CLASS = -1
"""The class index of a row that gets no pseudo-label."""
LABELLED_FRACTIONS = (0.15, 0.3, 0.45)
"""The maximum fraction of unlabelled rows that have a pseudo-label after every round."""
MAX_CLASS_WEIGHT, MAX_ROW_WEIGHT = 10.0, 0.5
"""Limits on the weight of a class's pseudo-labels in total, and of a single one."""
NO_CLASS_WEIGHT_RANGE = (0.02, 0.6)
NO_CLASS_WEIGHT_PER_EXAMPLE = 0.004
"""With few examples per class, most `NO_CLASS` rows are hard rather than unknown, so their weight is low."""


class PseudoLabelInputs(NamedTuple):
    """`rows` and `prior` cover the labelled and then the unlabelled rows; the others only the labelled."""

    rows: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    prior: np.ndarray


def assign_pseudo_labels(
    inputs: PseudoLabelInputs, page_fractions: np.ndarray, inverse_penalties: np.ndarray, task: Task
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the unlabelled rows' targets, weights and class indices. `NO_CLASS` rows are weak negatives."""
    offset, class_count = len(inputs.targets), len(task.outputs)
    unlabelled_rows, prior = inputs.rows[offset:], inputs.prior
    class_targets = np.vstack([task.linear_targets(task.outputs), np.zeros(class_count)])  # Last: NO_CLASS.
    classes, weights = np.full(len(unlabelled_rows), NO_CLASS), np.zeros(len(unlabelled_rows))
    has_examples = inputs.weights @ inputs.targets > 0
    for fraction in LABELLED_FRACTIONS:
        targets = np.vstack([inputs.targets, class_targets[classes]]) - prior
        regression = RidgeRegression(inputs.rows, targets, np.concatenate([inputs.weights, weights]))
        solution = regression.solve(inverse_penalties)
        outputs = unlabelled_rows @ solution.coefficients + prior[offset:]
        if len(assigned := np.flatnonzero(weights)):
            # Leave-one-out predictions keep a pseudo-label from reinforcing itself.
            held_out = solution.predict_held_out(list(offset + assigned[:, None]))
            outputs[assigned] = held_out + prior[offset + assigned]
        if has_examples.any() and not has_examples.all():
            # Without centring, classes with examples would always outscore zero-shot classes.
            outputs -= outputs.mean(0)
        classes = _select_confident_rows(outputs, max(1, round(fraction * len(classes) / class_count)))
        _, inverse, sizes = np.unique(classes, return_inverse=True, return_counts=True)
        row_weights = np.minimum(MAX_ROW_WEIGHT, MAX_CLASS_WEIGHT / sizes[inverse])
        weights = page_fractions * (classes != NO_CLASS) * row_weights
    no_class_weight = np.clip(
        NO_CLASS_WEIGHT_PER_EXAMPLE * inputs.weights.sum() / class_count, *NO_CLASS_WEIGHT_RANGE
    )
    weights = np.where(classes != NO_CLASS, weights, no_class_weight * page_fractions)
    return class_targets[classes], weights, classes


def _select_confident_rows(outputs: np.ndarray, rows_per_class: int) -> np.ndarray:
    """Return a class index per row. The equal quota keeps one class from absorbing ever more rows."""
    predicted, (second_score, top_score) = outputs.argmax(1), np.sort(outputs, axis=1)[:, -2:].T
    classes = np.full(len(outputs), NO_CLASS)
    # A row of an unknown class may have a large margin too, but not a high top score.
    confidence = top_score - second_score / 2
    for class_index in range(outputs.shape[1]):
        rows = np.flatnonzero(predicted == class_index)
        classes[rows[np.argsort(-confidence[rows], kind="stable")[:rows_per_class]]] = class_index
    return classes
