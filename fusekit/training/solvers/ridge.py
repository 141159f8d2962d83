"""Solves the head by ridge regression, with exact leave-one-group-out predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.models.ridge_head import RidgeHead
from fusekit.training import zero_shot
from fusekit.training.objective import fit_adapters
from fusekit.training.pseudo_labels import NO_CLASS, PseudoLabelInputs, assign_pseudo_labels
from fusekit.training.scoring import BranchSubsets, SampleScores, pool_pages
from fusekit.training.solvers import ridge_tuning
from fusekit.training.solvers.base import Solver, SolverResult
from fusekit.training.solvers.design_matrix import DesignMatrix
from fusekit.training.solvers.ridge_regression import RidgeRegression, RidgeSolution, group_indices
from fusekit.training.solvers.ridge_tuning import RidgeHyperparameters
from fusekit.training.unlabelled import UNLABELLED

PSEUDO_LABEL_FOLD_COUNT = 5
MIN_CLASSES_FOR_CLASS_HOLDOUT = 3
REQUIRED_BRANCH_WEIGHT = 0.03
"""The relative weight of a branch that tuning would drop, but that another step requires."""


class RidgeSolver(Solver):
    """The closed-form solver. `fit_branch_weights` must be called before `solve`.

    The design matrix has the labelled rows first, followed by the unlabelled rows.
    """

    name = "ridge"
    fitting_splits = ("train", "val", UNLABELLED)
    leave_one_out = True

    def fit_branch_weights(
        self,
        model: TorchNetwork,
        default_weights: Mapping[str, float],
        optional_branches: Sequence[str],
        select_required: Callable[[list[str]], list[str]],
    ) -> dict[str, float]:
        self._build_regression_inputs(model)
        tuned = self.tune_hyperparameters(default_weights, optional_branches)
        required = select_required([name for name in optional_branches if not tuned.weights[name]])
        weights = tuned.weights | dict.fromkeys(
            required, REQUIRED_BRANCH_WEIGHT * sum(tuned.weights.values())
        )
        self.hyperparameters = replace(tuned, weights=weights)
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def _build_regression_inputs(self, model: TorchNetwork) -> None:
        """Fit the adapters of `model`, and build the design matrix, targets, weights and zero-shot prior."""
        task, features = self.task, self.features
        self.labelled_rows = features.get_rows("train", "val")
        rows = np.concatenate([self.labelled_rows, features.get_rows(UNLABELLED)])
        fit_adapters(model.top, features, rows)
        self.design = DesignMatrix.from_features(model, features, rows)
        samples = [features.samples[index] for index in features.sample_indices[self.labelled_rows]]
        self.labels = [sample.label for sample in samples]
        self.groups = np.array([sample.group for sample in samples])
        self.is_scorable = np.array([not sample.record.train_only for sample in samples], bool)
        self.page_fractions = 1 / np.bincount(features.sample_indices)[features.sample_indices[rows]]
        self.weights = task.weights(self.labels) * self.page_fractions[: len(samples)]
        self.targets = task.linear_targets(self.labels)
        is_few_shot = len(set(self.groups)) <= zero_shot.MAX_EXAMPLES_PER_CLASS * len(task.outputs)
        unseen = set(task.outputs) - set(self.labels) if task.single_label else set()
        self.prior = (
            zero_shot.find_zero_shot_prior(model, task, features, rows) if is_few_shot or unseen else None
        )
        if unseen and not self.prior:
            raise zero_shot.create_unsupported_error(sorted(unseen))
        self.prior_scores = self.prior.scores if self.prior else np.zeros((len(rows), len(task.outputs)))

    def tune_hyperparameters(
        self, default_weights: Mapping[str, float], optional_branches: Sequence[str]
    ) -> RidgeHyperparameters:
        """Tune on the labelled rows only. Only `optional_branches` may get weight 0."""
        if not (row_count := len(self.labelled_rows)):
            return RidgeHyperparameters(dict(default_weights))
        targets = np.hstack([self.targets, self.prior_scores[:row_count]])
        regression = RidgeRegression(self.design.rows[:row_count], targets, self.weights)
        groups = [group for group in group_indices(self.groups) if self.is_scorable[group].all()]
        optional = [name for name in optional_branches if not (self.prior and name == self.prior.branch)]
        return ridge_tuning.tune_hyperparameters(
            regression, self.design, self.task, groups, default_weights, optional, has_prior=bool(self.prior)
        )

    def solve(self, model: TorchNetwork, branch_subsets: BranchSubsets) -> SolverResult:
        head, row_count, tuned = model.top.solved, len(self.labelled_rows), self.hyperparameters
        assert head is not None
        modalities = list(model.group_modalities().values())
        inverse_penalties = [
            self.design.compute_inverse_penalties(tuned.get_subset_weights(names, modalities), tuned.penalty)
            for names in branch_subsets.values()
        ]
        # A subset without the zero-shot branch has no prior, and learns those classes from pseudo-labels.
        has_prior = [bool(self.prior and self.prior.branch in names) for names in branch_subsets.values()]
        priors = np.multiply.outer(has_prior, tuned.prior_weight * self.prior_scores)

        def solve_subsets(teacher_mask: np.ndarray) -> tuple[list[RidgeSolution], np.ndarray]:
            """Return a solution per subset, and the pseudo-labels derived from the `teacher_mask` rows."""
            targets, weights, classes = self._add_pseudo_labels(teacher_mask, inverse_penalties[0], priors[0])
            regression = RidgeRegression(self.design.rows[: len(targets)], targets, weights)
            pairs = zip(priors[:, : len(targets)], inverse_penalties, strict=True)
            return [regression.subtract_prior(prior).solve(scales) for prior, scales in pairs], classes

        solutions, pseudo_labels = solve_subsets(np.ones(row_count, bool))
        self._load_head(head, branch_subsets, solutions)
        if not row_count:
            return SolverResult()
        groups, labelled_priors = group_indices(self.groups), priors[:, :row_count]
        if len(pseudo_labels):
            # A sample's label must not leak into its own score through the pseudo-labels.
            folds = self.features.assign_folds(self.task, self.labelled_rows, PSEUDO_LABEL_FOLD_COUNT, 0)
            outputs = sum(
                _predict_held_out(
                    solve_subsets(folds != fold)[0], [group for group in groups if folds[group[0]] == fold]
                )
                for fold in np.unique(folds)
            )
        else:
            outputs = _predict_held_out(solutions, groups)
        out_of_fold = self._pool_outputs(
            head, branch_subsets, np.asarray(outputs)[:, :row_count] + labelled_priors
        )
        if not self.task.single_label or len(set(self.labels)) < MIN_CLASSES_FOR_CLASS_HOLDOUT:
            return SolverResult(out_of_fold)
        # Holding out a class removes its examples, its pseudo-labelled rows and its zero-shot score.
        classes = np.concatenate([self.targets.argmax(1), pseudo_labels])
        class_groups = [group for group in group_indices(classes) if classes[group[0]] != NO_CLASS]
        outputs = _predict_held_out(solutions, class_groups)[:, :row_count]
        outputs = outputs + labelled_priors * (self.targets == 0)
        return SolverResult(out_of_fold, self._pool_outputs(head, branch_subsets, outputs))

    def _add_pseudo_labels(
        self, teacher_mask: np.ndarray, inverse_penalties: np.ndarray, prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the targets and weights of all rows to fit on, and the unlabelled rows' class indices."""
        targets = self.targets * self.hyperparameters.compute_class_gains(self.task)
        if len(self.design.rows) == len(targets) or not self.task.single_label:
            return targets, self.weights, np.zeros(0, int)
        inputs = PseudoLabelInputs(self.design.rows, targets, self.weights * teacher_mask, prior)
        pseudo_targets, pseudo_weights, classes = assign_pseudo_labels(
            inputs, self.page_fractions[len(targets) :], inverse_penalties, self.task
        )
        return np.vstack([targets, pseudo_targets]), np.concatenate([self.weights, pseudo_weights]), classes

    def _load_head(self, head: RidgeHead, subsets: BranchSubsets, solutions: list[RidgeSolution]) -> None:
        """Copy the coefficients of `solutions` into `head`, omitting the columns of dropped branches."""
        spans = [self.design.spans[name] for name in head.branches]
        columns = np.concatenate([*(np.arange(span.start, span.stop) for span in spans), [-1]])
        masks = [[name in names for name in head.branches] for names in subsets.values()]
        coefficients = np.array([solution.coefficients for solution in solutions])[:, columns]
        state = head.state_dict() | {"patterns": torch.tensor(masks), "weight": torch.tensor(coefficients)}
        if self.prior and self.prior.branch in head.branches:
            state |= self.prior.to_head_state(head.branches, self.features, self.hyperparameters.prior_weight)
        head.load_state_dict(state)

    def _pool_outputs(self, head: RidgeHead, subsets: BranchSubsets, outputs: np.ndarray) -> SampleScores:
        """Pool [subsets, rows, outputs] by sample, using for every row the subset that `head` selects."""
        all_masks = self.features.get_presence_masks(self.labelled_rows)
        present, selected = {name: all_masks[name] for name in head.branches}, {}
        for subset, names in subsets.items():
            masks = np.stack([mask & (name in names) for name, mask in present.items()], axis=1)
            indices = head.select_branch_subsets(torch.from_numpy(masks).to(head.weight.device)).cpu().numpy()
            selected[subset] = outputs[indices, np.arange(len(indices))]
        return pool_pages(self.task, self.features.sample_indices[self.labelled_rows], selected, present, {})


def _predict_held_out(solutions: list[RidgeSolution], groups: list[np.ndarray]) -> np.ndarray:
    """Return [solutions, rows, outputs] of held-out predictions, with zeros for rows not in `groups`."""
    outputs = np.zeros((len(solutions), *solutions[0].regression.targets.shape))
    outputs[:, np.concatenate(groups)] = [solution.predict_held_out(groups) for solution in solutions]
    return outputs
