"""Fits and evaluates the document boundary model, on synthetic stacks of the training documents."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from fusekit.inference.postprocessing import Postprocessor, ScoredPage, format_branch_subset
from fusekit.inference.segmentation.boundary_model import BoundaryModel, PagePositionScorer
from fusekit.inference.segmentation.decoding import MIN_LABEL_NOISE, compute_class_likelihood_ratios
from fusekit.inference.segmentation.stack_metrics import ReferenceDocument, SegmentationMetrics
from fusekit.training.boundary_features import BoundaryTrainingPages, list_page_branches
from fusekit.training.feature_store import FeatureStore
from fusekit.training.scoring import SampleScores

MIN_MULTI_PAGE_DOCUMENTS = 5
SHUFFLE_COUNT = 4
FOLD_COUNT = 5
L2_PENALTY = 0.7
PAIR_LABEL_NOISE = 0.03
"""The assumed fraction of mislabelled page pairs, since some training files are themselves stacks."""
MAX_RELATIVE_LOSS = 0.8
"""A model is rejected if its held-out loss exceeds this fraction of the loss at chance."""
MAX_ABLATION_LOSS_RATIO = 1.1
"""A branch is required if removing it raises the held-out loss by more than this factor."""
BOUNDARY_RATE_RANGE = (0.05, 0.9)


class PagePairs(NamedTuple):
    """Adjacent pages in the synthetic stacks.

    Attributes:
        page_indices: [pairs, 2] of indices into `BoundaryTrainingPages.page_features`.
        weights: [pairs]. The pairs that end at a document's first page have a total weight of 1.
        folds: [pairs, 2] of the folds of the two pages' documents.
    """

    page_indices: np.ndarray
    is_boundary: np.ndarray
    weights: np.ndarray
    folds: np.ndarray


class StackEvaluation(NamedTuple):
    """The segmentation metrics of a split and, by sample index, the rate of exactly correct segmentation."""

    metrics: dict[str, Any]
    exact_match_rates: dict[int, float]


class BoundaryLearner:
    """Learns document boundaries from the train and validation splits.

    Pages are encoded on first use, which for trainable encoders must be after training.

    Attributes:
        unsupported_reason: Why no boundary model can be fitted, if `fit` returned `None`.
    """

    def __init__(self, features: FeatureStore) -> None:
        self.features, (self.page_branches, self.text_branches) = features, list_page_branches(features)
        self.unsupported_reason: str | None = None
        labelled_indices = features.sample_indices[features.get_rows("train", "val")]
        self.sample_indices, self.page_counts = np.unique(labelled_indices, return_counts=True)
        group_count = len(
            {features.samples[index].group for index in self.sample_indices[self.page_counts > 1]}
        )
        if group_count < MIN_MULTI_PAGE_DOCUMENTS:
            self.unsupported_reason = (
                f"that takes {MIN_MULTI_PAGE_DOCUMENTS} training documents with two printed pages or more, "
                f"and it had {group_count}"
            )
        elif not self.page_branches:
            self.unsupported_reason = "none of its branches reads a page's image or text"

    @cached_property
    def pages(self) -> BoundaryTrainingPages:
        return BoundaryTrainingPages(self.features, self.sample_indices, with_text=bool(self.text_branches))

    @cached_property
    def scorers(self) -> dict[str, PagePositionScorer]:
        if self.unsupported_reason:
            return {}
        return {
            name: scorer
            for name in self.page_branches
            if (scorer := self.pages.fit_scorer(name, is_text=name in self.text_branches))
        }

    @cached_property
    def folds(self) -> dict[int, int]:
        """The fold of every sample index, with multi-page groups distributed evenly."""
        documents = self.pages.documents
        groups = {index: self.features.samples[index].group for index in documents}
        multi_page = {groups[index] for index, pages in documents.items() if len(pages) > 1}
        order = sorted(set(groups.values()), key=lambda group: (group not in multi_page, group))
        group_folds = {group: position % FOLD_COUNT for position, group in enumerate(order)}
        return {index: group_folds[group] for index, group in groups.items()}

    @cached_property
    def pairs(self) -> PagePairs:
        """The training pairs. Half of the stacks are sorted by class, to make similar documents adjacent."""
        samples, documents = self.features.samples, self.pages.documents
        indices = sorted(documents, key=lambda index: samples[index].identity)
        rows = [(*pair, 0, index, index) for index in indices for pair in pairwise(documents[index])]
        for seed in range(SHUFFLE_COUNT):
            order = np.random.default_rng(seed).permutation(indices).tolist()
            if seed % 2:
                order.sort(key=lambda index: samples[index].label)
            for previous, current in pairwise([*order, order[0]]):
                rows.append((documents[previous][-1], documents[current][0], 1, previous, current))
        table = np.array(rows)
        folds = np.vectorize(self.folds.__getitem__)(table[:, 3:])
        return PagePairs(table[:, :2], table[:, 2] > 0, np.where(table[:, 2], 1 / SHUFFLE_COUNT, 1.0), folds)

    def select_required_branches(self, candidates: list[str]) -> list[str]:
        """Return those of `candidates` whose removal would degrade the boundary model."""
        if not (removable := [name for name in candidates if name in self.scorers]):
            return []
        names = list(self.scorers)
        # The constant keeps a branch from being required for a gain too small to change a boundary.
        max_loss = MAX_ABLATION_LOSS_RATIO * self._compute_relative_loss(names) + 0.01
        for removed in removable:
            if (
                self._compute_relative_loss(remaining := [name for name in names if name != removed])
                <= max_loss
            ):
                names = remaining
        return [name for name in candidates if name in names]

    def fit(
        self, branches: Collection[str], postprocessor: Postprocessor, held_out: SampleScores | None
    ) -> BoundaryModel | None:
        """Fit a model on the page-level `branches`, and estimate its label noise from `held_out`."""
        names = [name for name in self.scorers if name in branches]
        if self._compute_relative_loss(names) > MAX_RELATIVE_LOSS:
            reason = "its documents' first pages are too like their later ones"
            self.unsupported_reason = self.unsupported_reason or reason
            return None
        label_noise = self._estimate_label_noise(postprocessor, held_out)
        return replace(self._fit_fold_models(names)[0], label_noise=label_noise)

    def evaluate_splits(
        self, postprocessor: Postprocessor, scores: Mapping[str, SampleScores]
    ) -> dict[str, StackEvaluation]:
        """Segment stacks of every split's samples, always with a model that was not fitted on them."""
        if (model := postprocessor.boundary_model) is None:
            return {}
        evaluations = {split: self._evaluate_split(postprocessor, model, scores[split]) for split in scores}
        return {
            split: evaluation for split, evaluation in evaluations.items() if evaluation.exact_match_rates
        }

    def _evaluate_split(
        self, postprocessor: Postprocessor, model: BoundaryModel, scores: SampleScores
    ) -> StackEvaluation:
        samples = self.features.samples
        if samples[scores.sample_indices[0]].split == "test":
            pages = BoundaryTrainingPages(self.features, scores.sample_indices, with_text=bool(model.texts))
            for name, scorer in model.scorers.items():
                pages.apply_scorer(name, scorer, is_text=name in model.texts)
            jobs = [(model, list(pages.documents))]
        else:
            pages, scored_indices = self.pages, scores.sample_indices.tolist()
            jobs = [
                (replace(fold_model, label_noise=model.label_noise), indices)
                for fold, fold_model in enumerate(self._fit_fold_models(list(model.scorers))[1:])
                if (indices := [index for index in scored_indices if self.folds.get(index) == fold])
            ]
        metrics, exact_match_rates = SegmentationMetrics(), dict[int, float]()
        for job_model, indices in jobs:
            documents = [
                ReferenceDocument(
                    samples[index].label,
                    _get_scored_pages(scores, index),
                    [pages.page_features[page] for page in pages.documents[index]],
                )
                for index in indices
            ]
            rates = metrics.update(replace(postprocessor, boundary_model=job_model), documents)
            exact_match_rates.update(zip(indices, rates.tolist(), strict=True))
        return StackEvaluation(metrics.compute(), exact_match_rates)

    def _fit_fold_models(self, names: Sequence[str]) -> list[BoundaryModel]:
        """Return a model fitted on all pairs, followed by one model per held-out fold."""
        (model, rows), pairs = self._build_design_matrix(names), self.pairs
        masks = [(pairs.folds != fold).all(1) for fold in (-1, *range(FOLD_COUNT))]
        return [
            replace(
                model, weights=_fit_logistic(rows[mask], pairs.is_boundary[mask], pairs.weights[mask], model)
            )
            for mask in masks
        ]

    def _build_design_matrix(self, names: Sequence[str]) -> tuple[BoundaryModel, np.ndarray]:
        """Return a model without weights, and [pairs, features + 1] of centred features and a bias column."""
        scorers = {name: self.scorers[name] for name in names}
        text_branches = [name for name in self.text_branches if name in names]
        rate = float(np.clip(len(self.page_counts) / self.page_counts.sum(), *BOUNDARY_RATE_RANGE))
        model, pages = (
            BoundaryModel(scorers, text_branches, np.zeros(0), np.zeros(0), rate),
            self.pages.page_features,
        )
        rows = np.array(
            [
                model.compute_pair_features(pages[left], pages[right])
                for left, right in self.pairs.page_indices
            ]
        )
        weights = ~np.isnan(rows) * self.pairs.weights[:, None]
        model.means = (np.nan_to_num(rows) * weights).sum(0) / np.maximum(weights.sum(0), 1e-9)
        return model, np.c_[np.nan_to_num(rows - model.means), np.ones(len(rows))]

    def _compute_relative_loss(self, names: Sequence[str]) -> float:
        """Return the class-balanced, cross-validated log loss in bits, which is 1 at chance."""
        if not names:
            return 1.0
        weights = np.array([model.weights for model in self._fit_fold_models(names)[1:]])
        log_odds = (self._build_design_matrix(names)[1] * weights[self.pairs.folds[:, 1]]).sum(1)
        is_boundary = self.pairs.is_boundary
        losses = -np.log2(_apply_label_noise(expit(np.where(is_boundary, log_odds, -log_odds))))
        return float(losses[is_boundary].mean() + losses[~is_boundary].mean()) / 2

    def _estimate_label_noise(self, postprocessor: Postprocessor, scores: SampleScores | None) -> float:
        """Return the posterior mean of `label_noise`, given the class `scores` of non-first pages."""
        candidates = np.linspace(MIN_LABEL_NOISE, 1, 50)
        log_likelihood, classes = np.zeros(len(candidates)), list(postprocessor.task.outputs)
        if scores is None:
            return float(candidates.mean())
        indices = set(scores.page_outputs) & set(scores.sample_indices.tolist()) & set(self.pages.documents)
        for index in sorted(indices):
            probabilities = postprocessor.compute_class_probabilities(_get_scored_pages(scores, index))[1:]
            if probabilities.shape[1] > 1 and (label := self.features.samples[index].label) in classes:
                ratios = compute_class_likelihood_ratios(probabilities, candidates[:, None, None])
                log_likelihood += np.log(ratios[..., classes.index(label)]).mean(1)
        return float(np.average(candidates, weights=np.exp(log_likelihood - log_likelihood.max())))


def _get_scored_pages(scores: SampleScores, sample_index: int) -> list[ScoredPage]:
    position = int(np.searchsorted(scores.sample_indices, sample_index))
    subset = format_branch_subset(name for name, present in scores.present.items() if present[position])
    pooled_outputs = next(iter(scores.outputs.values()))[position : position + 1]
    page_outputs = scores.page_outputs.get(sample_index, pooled_outputs)
    return [ScoredPage(number, outputs, subset) for number, outputs in enumerate(page_outputs, 1)]


def _apply_label_noise(probabilities: np.ndarray) -> np.ndarray:
    """Return the likelihood under `PAIR_LABEL_NOISE`, which bounds the influence of any single pair."""
    return PAIR_LABEL_NOISE + (1 - 2 * PAIR_LABEL_NOISE) * probabilities


def _fit_logistic(
    rows: np.ndarray, is_boundary: np.ndarray, weights: np.ndarray, model: BoundaryModel
) -> np.ndarray:
    """Fit logistic regression, regularised towards the prior weights. The bias omits the base rate."""
    prior_weights = np.r_[model.get_prior_weights(), 0]
    penalties = np.r_[np.full(len(prior_weights) - 1, L2_PENALTY), 0.01]
    prior_log_odds = np.log((weights[is_boundary].sum() + 0.5) / (weights[~is_boundary].sum() + 0.5))
    signs = np.where(is_boundary, 1, -1)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = expit(signs * (rows @ coefficients + prior_log_odds))
        likelihood, offsets = _apply_label_noise(probabilities), coefficients - prior_weights
        slopes = signs * (1 - 2 * PAIR_LABEL_NOISE) * probabilities * (1 - probabilities) / likelihood
        loss = (penalties * offsets) @ offsets / 2 - weights @ np.log(likelihood)
        return loss, penalties * offsets - rows.T @ (weights * slopes)

    return minimize(compute_loss_and_gradient, prior_weights, jac=True, method="L-BFGS-B").x
