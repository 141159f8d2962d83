"""Tunes the branch weights, the penalty and the zero-shot prior's weight on held-out loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from fusekit.core.fitting import thin
from fusekit.core.interfaces.tasks import Task
from fusekit.training.solvers.design_matrix import DesignMatrix
from fusekit.training.solvers.ridge_regression import RidgeRegression

PRIOR_AXIS, PENALTY_AXIS = object(), object()
BALANCE_EXPONENTS = np.arange(0, 0.65, 0.1)
STEP_FACTOR, MAX_STEPS = 3.0, 3
MAX_GROUPS = 2000
MIN_GROUPS_TO_DROP_BRANCH = 100
MIN_GAIN_STANDARD_ERRORS = 1.0
"""A step must reduce the loss by this many standard errors, so that small data sets do not tune on noise."""
LOGIT_SCALES = 2.0 ** np.arange(-2, 4.1, 0.25)


@dataclass(frozen=True)
class RidgeHyperparameters:
    """The result of `tune_hyperparameters`.

    Attributes:
        weights: By branch. A branch of weight 0 is dropped.
        prior_weight: The factor on the zero-shot scores.
        balance: The exponent of the class weights in `compute_class_gains`.
    """

    weights: dict[str, float]
    penalty: float = 0.3
    prior_weight: float = 1.0
    balance: float = 0.0

    def compute_class_gains(self, task: Task) -> np.ndarray:
        """Return [outputs] of factors on the targets, which raise those of rare classes.

        Least squares underscores a rare class's unseen pages whatever its examples' weights are.
        """
        weights = task.weights(task.outputs) if task.single_label else np.ones(len(task.outputs))
        return (weights / weights.min()) ** self.balance

    def get_subset_weights(
        self, subset: Sequence[str], modalities: Iterable[Sequence[str]]
    ) -> dict[str, float]:
        """Return the weights of the branches in `subset`, rescaled to preserve every modality's total."""
        weights: dict[str, float] = {}
        for names in modalities:
            included = {name: self.weights.get(name, 0.0) for name in names if name in subset}
            total, included_total = sum(self.weights.get(name, 0.0) for name in names), sum(included.values())
            for name, weight in included.items():
                weights[name] = total * (weight / included_total if included_total else 1 / len(included))
        return weights


def tune_hyperparameters(
    regression: RidgeRegression,
    design: DesignMatrix,
    task: Task,
    groups: list[np.ndarray],
    default_weights: Mapping[str, float],
    optional_branches: Sequence[str],
    *,
    has_prior: bool,
) -> RidgeHyperparameters:
    """Run one pass of coordinate descent from the defaults, then try dropping `optional_branches`.

    Args:
        regression: Its targets are the task's targets, concatenated with the zero-shot scores.
        groups: The row indices to score, with one group held out at a time.
    """
    best = RidgeHyperparameters(dict(default_weights), prior_weight=float(has_prior))
    if len(groups := thin(groups, MAX_GROUPS)) < 2 * len(task.outputs):
        return best
    rows, starts = np.concatenate(groups), np.cumsum([0, *map(len, groups[:-1])])
    targets, prior_scores = np.hsplit(regression.targets[rows].numpy(), 2)
    weights = regression.weights[rows].numpy()

    @cache
    def predict_held_out(branch_weights: tuple[tuple[str, float], ...], penalty: float) -> list[np.ndarray]:
        solution = regression.solve(design.compute_inverse_penalties(dict(branch_weights), penalty))
        return np.hsplit(solution.predict_held_out(groups), 2)

    def compute_group_losses(candidate: RidgeHyperparameters) -> np.ndarray:
        outputs, fitted_prior = predict_held_out(tuple(candidate.weights.items()), candidate.penalty)
        prior_residuals = candidate.prior_weight * (prior_scores - fitted_prior)
        outputs = outputs * candidate.compute_class_gains(task) + prior_residuals
        return np.add.reduceat(weights * _compute_row_losses(task, outputs, targets, weights), starts)

    def tune_balance(start: RidgeHyperparameters) -> RidgeHyperparameters:
        candidates = (replace(start, balance=float(exponent)) for exponent in BALANCE_EXPONENTS)
        return min(candidates, key=lambda candidate: compute_group_losses(candidate).sum())

    best_losses = compute_group_losses(best := tune_balance(best))
    branch_axes = list(default_weights) if len(default_weights) > 1 else []
    for axis in [*([PRIOR_AXIS] if has_prior else []), *branch_axes, PENALTY_AXIS]:
        start = best
        for step_factor in (STEP_FACTOR, 1 / STEP_FACTOR):
            for step_count in range(1, MAX_STEPS + 1):
                candidate = _scale_axis(start, axis, step_factor**step_count)
                gains = best_losses - (losses := compute_group_losses(candidate))
                if gains.sum() <= MIN_GAIN_STANDARD_ERRORS * gains.std() * len(gains) ** 0.5:
                    break
                best, best_losses = candidate, losses
            if best is not start:
                break
    for name in optional_branches if len(groups) >= MIN_GROUPS_TO_DROP_BRANCH else ():
        candidate = replace(best, weights=best.weights | {name: 0.0})
        has_optional_branch = any(candidate.weights[branch] for branch in optional_branches)
        if has_optional_branch and (losses := compute_group_losses(candidate)).sum() <= best_losses.sum():
            best, best_losses = candidate, losses
    return tune_balance(best)


def _scale_axis(start: RidgeHyperparameters, axis: object, factor: float) -> RidgeHyperparameters:
    """Multiply a branch's weight or the prior's weight by `factor`, or divide the penalty by it."""
    if isinstance(axis, str):
        return replace(start, weights=start.weights | {axis: start.weights[axis] * factor})
    if axis is PENALTY_AXIS:
        return replace(start, penalty=start.penalty / factor)
    return replace(start, prior_weight=start.prior_weight * factor)


def _compute_row_losses(
    task: Task, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return [rows] of squared errors or, for a single-label task, of losses at the best temperature."""
    if not task.single_label:
        return np.square(outputs - targets).sum(1)
    logits, classes = torch.from_numpy(outputs), torch.from_numpy(targets.argmax(1))
    candidates = (task.loss(logits * scale, classes).numpy() for scale in LOGIT_SCALES)
    return min(candidates, key=lambda losses: losses @ weights)
