"""Samples documents for the boundary model, and scores their pages as first or last."""

import numpy as np
import torch

from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import PAGE_IMAGE, PAGE_TEXT, WORDS
from fusekit.inference.segmentation.boundary_model import (
    BoundaryFeatures,
    BranchPageScores,
    PagePositionScorer,
    has_page_level_text,
)
from fusekit.inference.segmentation.text_features import PageTextFeatures
from fusekit.models.tokens import get_pooled_width
from fusekit.training.feature_store import FeatureStore
from fusekit.training.solvers.ridge_regression import group_indices

MAX_PAGES = 2000
L2_PENALTY = 1.0


def list_page_branches(features: FeatureStore) -> tuple[list[str], list[str]]:
    """Return the branches whose input varies by page, and those of them that read the page's text."""
    specs = {name: stored.branch.input_spec for name, stored in features.branch_features.items()}
    text_branches = [name for name, spec in specs.items() if spec == PAGE_TEXT and features.reader.reads_text]
    visual_branches = [name for name, spec in specs.items() if spec == PAGE_IMAGE or spec.takes == WORDS]
    return visual_branches + text_branches, text_branches


def _sample_document_rows(features: FeatureStore, sample_indices: np.ndarray) -> dict[int, np.ndarray]:
    """Return rows by sample index, for about `MAX_PAGES` pages. At least half is for multi-page ones."""
    starts = np.searchsorted(features.sample_indices, sample_indices)
    sizes = np.searchsorted(features.sample_indices, sample_indices, "right") - starts
    # Sorted by content hash, so that the selection does not depend on file or class names.
    order = np.argsort([features.samples[index].identity for index in sample_indices])
    multi_page, single_page = order[sizes[order] > 1], order[sizes[order] == 1]
    page_budget = MAX_PAGES - min(len(single_page), MAX_PAGES // 2)
    multi_page = multi_page[np.cumsum(sizes[multi_page]) - sizes[multi_page] < page_budget]
    selected = np.sort(np.r_[multi_page, single_page[: max(0, MAX_PAGES - sizes[multi_page].sum())]])
    return {int(sample_indices[index]): starts[index] + np.arange(int(sizes[index])) for index in selected}


def _extract_text_features(features: FeatureStore, rows: np.ndarray) -> list[PageTextFeatures | None]:
    """Return the text features of one document's `rows`, with `None` where a page has no page-level text."""
    with RecordLoader(features.reader, features.get_sample(rows[0]).record) as loader:
        pages = [Page(loader, int(index)) for index in features.page_indices[rows]]
        texts = [page.get_text() if has_page_level_text(page) else None for page in pages]
    return [None if text is None else PageTextFeatures.from_text(text) for text in texts]


class BoundaryTrainingPages:
    """The boundary features of the pages of a sample of documents.

    Attributes:
        documents: By sample index, the indices of its pages in `page_features`.
    """

    def __init__(self, features: FeatureStore, sample_indices: np.ndarray, *, with_text: bool) -> None:
        rows_by_sample = _sample_document_rows(features, sample_indices)
        self.features, self.rows = features, np.concatenate(list(rows_by_sample.values()))
        self.documents: dict[int, np.ndarray] = {}
        self.page_features: list[BoundaryFeatures] = []
        for index, rows in rows_by_sample.items():
            self.documents[index] = len(self.page_features) + np.arange(len(rows))
            texts = _extract_text_features(features, rows) if with_text else [None] * len(rows)
            self.page_features += [BoundaryFeatures({}, text) for text in texts]

    def apply_scorer(self, name: str, scorer: PagePositionScorer, *, is_text: bool) -> None:
        """Store the scores of branch `name`, from a `scorer` that was fitted on other pages."""
        for page, encoding in zip(*self._get_encodings(name, is_text), strict=True):
            self.page_features[page].branches[name] = scorer.score_page(encoding)

    def fit_scorer(self, name: str, *, is_text: bool) -> PagePositionScorer | None:
        """Fit a scorer for branch `name` by ridge regression, and store leave-one-group-out scores.

        Return `None` if most non-first pages lack the branch's input.
        """
        pages, encodings = self._get_encodings(name, is_text)
        first_and_last = np.array([indices[[0, -1]] for indices in self.documents.values()]).T
        targets = np.stack([np.where(np.isin(pages, indices), 1.0, -1.0) for indices in first_and_last], 1)
        if 2 * (targets[:, 0] < 0).sum() <= len(self.rows) - len(self.documents):
            return None
        encodings = encodings[:, -get_pooled_width(self.features.branch_features[name].branch.encoder) :]
        deviations = encodings.std(0)
        # The offset limits the scaling of near-constant features. Text features already share one scale.
        scale = (
            np.ones_like(deviations) if is_text else deviations + 0.5 * deviations.mean() + np.float32(1e-12)
        )
        scorer = PagePositionScorer(encodings.mean(0), scale, np.zeros(0))
        unit_vectors = scorer.normalize_encodings(encodings)
        rows = torch.from_numpy(unit_vectors)
        inverse = torch.linalg.inv((rows @ rows.T).double() + 1 + L2_PENALTY * torch.eye(len(rows))).numpy()
        duals = inverse @ targets
        scorer.weights = np.c_[duals.T.astype(np.float32) @ unit_vectors, duals.sum(0)].astype(np.float32)
        for group in group_indices(
            np.array([self.features.get_sample(row).group for row in self.rows[pages]])
        ):
            held_out = targets[group] - np.linalg.solve(inverse[np.ix_(group, group)], duals[group])
            for index, scores in zip(group, held_out.tolist(), strict=True):
                self.page_features[pages[index]].branches[name] = BranchPageScores(
                    unit_vectors[index], *scores
                )
        return scorer

    def _get_encodings(self, name: str, is_text: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the pages that have the input of branch `name`, and their encodings."""
        stored = self.features.branch_features[name]
        has_text = np.array([page.text_features is not None for page in self.page_features])
        pages = np.flatnonzero(stored.present[self.rows] & (has_text | (not is_text)))
        return pages, self.features.encode_in_batches(name, self.rows[pages])
