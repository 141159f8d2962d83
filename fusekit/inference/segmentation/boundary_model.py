"""Score the likelihood of a document boundary between two consecutive pages."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fusekit.core.interfaces.contracts import State
from fusekit.data.pages import Page
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.segmentation.text_features import (
    PRIOR_WEIGHTS,
    PageTextFeatures,
    compute_text_pair_features,
)

SIMILARITY_SCALE = 3.0
"""Scales cosine similarities to the range of the other features, since all weights have one L2 penalty."""
BRANCH_PRIOR_WEIGHTS = (6.0, 0.0, 0.0, 2.0, -2.0)
"""For the page's first-page and last-page scores, the previous page's, and the similarity of the two."""


class BranchPageScores(NamedTuple):
    """The boundary features of one page in one branch.

    Attributes:
        unit_vector: The standardized, L2-normalized encoding.
        first_page_score: Near 1 for the first page of a document, and near -1 otherwise.
        last_page_score: Near 1 for the last page of a document, and near -1 otherwise.
    """

    unit_vector: np.ndarray
    first_page_score: float
    last_page_score: float


class BoundaryFeatures(NamedTuple):
    """The per-page input of `BoundaryModel`. `branches` omits the branches whose input is absent."""

    branches: Mapping[str, BranchPageScores]
    text_features: PageTextFeatures | None


@dataclass
class PagePositionScorer:
    """Linear first-page and last-page classifiers over the encodings of one branch.

    Attributes:
        weights: Shape [2, width + 1], for the first-page and last-page scores. The last column is the bias.
    """

    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray

    def normalize_encodings(self, encodings: np.ndarray) -> np.ndarray:
        """Standardize and L2-normalize `encodings` [..., width], dropping any leading token features."""
        rows = (encodings[..., -len(self.mean) :] - self.mean) / self.scale
        return rows / (np.sqrt(np.square(rows).sum(-1, keepdims=True)) + 1e-9)

    def score_page(self, encoding: np.ndarray) -> BranchPageScores:
        unit_vector = self.normalize_encodings(encoding)
        # Unlike `@`, einsum starts no BLAS threads, which would contend with the other pages' workers.
        scores = np.einsum("sw,w->s", self.weights[:, :-1], unit_vector) + self.weights[:, -1]
        return BranchPageScores(unit_vector, *scores.tolist())


@dataclass
class BoundaryModel:
    """A logistic regression over the features of two consecutive pages. Field names are saved in the run.

    Attributes:
        scorers: The page position scorers, by branch name.
        texts: The names of the branches that read the page's text. If any do, text features are used too.
        weights: One weight per pair feature, then a bias that makes the sum a log likelihood ratio.
        means: The mean of every pair feature, which is imputed when its input is absent.
        rate: The fraction of training pages that start a document.
        label_noise: The probability that a continuation page is uninformative about its document's class.
    """

    scorers: dict[str, PagePositionScorer]
    texts: list[str]
    weights: np.ndarray
    means: np.ndarray
    rate: float
    label_noise: float = 0.5

    def to_state(self) -> State:
        return asdict(self)

    @classmethod
    def from_state(cls, state: State) -> Self:
        scorers = {name: PagePositionScorer(**fields) for name, fields in state["scorers"].items()}
        return replace(cls(**state), scorers=scorers)

    def extract_page_features(self, document: EncodedDocument, page_row: int) -> BoundaryFeatures:
        """Return the features of `document.pages[page_row]`, which every branch must have encoded."""
        page = document.pages[page_row]
        names = [name for name in self.scorers if name not in self.texts or has_page_level_text(page)]
        items = {name: document.items[name][page_row] for name in names}
        branches = {
            name: self.scorers[name].score_page(item.encoding)
            for name, item in items.items()
            if item is not None and item.encoding is not None
        }
        text_features = (
            PageTextFeatures.from_text(page.get_text() or "") if branches.keys() & self.texts else None
        )
        return BoundaryFeatures(branches, text_features)

    def compute_pair_features(self, previous: BoundaryFeatures, current: BoundaryFeatures) -> np.ndarray:
        """Return the features in the order of `get_prior_weights`, with NaN for absent inputs."""
        values: list[float] = []
        for name in self.scorers:
            left, right = previous.branches.get(name), current.branches.get(name)
            for scores in (right, left):
                values += [scores.first_page_score, scores.last_page_score] if scores else [np.nan] * 2
            similarity = np.einsum("w,w", left.unit_vector, right.unit_vector) if left and right else np.nan
            values.append(SIMILARITY_SCALE * similarity)
        if not self.texts:
            return np.array(values, float)
        return np.r_[values, compute_text_pair_features(previous.text_features, current.text_features)]

    def get_prior_weights(self) -> np.ndarray:
        """Return the center of the L2 penalty on `weights`, which makes few-shot fitting possible."""
        branch_weights = np.tile(np.array(BRANCH_PRIOR_WEIGHTS) / len(self.scorers), len(self.scorers))
        return np.r_[branch_weights, [*PRIOR_WEIGHTS.values()] if self.texts else []]

    def compute_log_ratio(self, previous: BoundaryFeatures, current: BoundaryFeatures) -> float:
        """Return the log likelihood ratio of a boundary between the two pages, against no boundary."""
        features = np.nan_to_num(self.compute_pair_features(previous, current) - self.means)
        return float(features @ self.weights[:-1] + self.weights[-1])


def has_page_level_text(page: Page) -> bool:
    """Return false if the text of `page` was supplied as a single string for a multi-page file."""
    return page.page_count == 1 or len(page.loader.supplied_texts) != 1
