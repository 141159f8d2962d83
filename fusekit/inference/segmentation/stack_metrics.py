"""Evaluate page stream segmentation on synthetic stacks of held-out documents."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fusekit.core.interfaces.tasks import Answer
from fusekit.inference.postprocessing import Postprocessor, ScoredPage
from fusekit.inference.prediction import Part
from fusekit.inference.segmentation.boundary_model import BoundaryFeatures

STACK_SIZE = 25
SHUFFLE_COUNT = 3


class ReferenceDocument(NamedTuple):
    """A ground-truth document, with the held-out scores and boundary features of its pages."""

    label: str
    pages: list[ScoredPage]
    features: list[BoundaryFeatures]


class SegmentationMetrics:
    """Accumulate segmentation counts with `update`, and derive the metrics with `compute`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def update(self, postprocessor: Postprocessor, documents: Sequence[ReferenceDocument]) -> np.ndarray:
        """Segment `documents` in shuffled stacks and singly, and return their exact-match rates."""
        exact_counts, counts = np.zeros(len(documents)), self._counts
        for seed in range(SHUFFLE_COUNT):
            order = np.random.default_rng(seed).permutation(len(documents))
            for indices in np.array_split(order, -(-len(order) // STACK_SIZE)):
                stack = [documents[index] for index in indices.tolist()]
                exact_counts[indices] += self._add_stack(postprocessor, stack)
        counts["documents"] += len(documents)
        for document in documents:
            if len(document.pages) > 1:
                counts["multi_page"] += 1
                counts["oversegmented"] += len(_segment_stack(postprocessor, [document])) > 1
        return exact_counts / SHUFFLE_COUNT

    def _add_stack(self, postprocessor: Postprocessor, stack: Sequence[ReferenceDocument]) -> list[bool]:
        predicted = {part.pages: part for part in _segment_stack(postprocessor, stack)}
        boundaries = np.cumsum([1, *(len(document.pages) for document in stack)]).tolist()
        matches = [predicted.get(range(*bounds)) for bounds in pairwise(boundaries)]
        counts = self._counts
        # Page 1 always starts a document, so it does not count as a boundary.
        counts["true_boundaries"] += len(stack) - 1
        counts["predicted_boundaries"] += len(predicted) - 1
        counts["true_positives"] += len({pages.start for pages in predicted} & set(boundaries)) - 1
        counts["exact"] += sum(part is not None for part in matches)
        counts["uncertain"] += sum(bool(part.doubtful_pages) for part in predicted.values())
        counts["parts"] += len(predicted)
        if postprocessor.task.single_label:
            pairs = zip(matches, stack, strict=True)
            counts["correct"] += sum(
                part is not None and part.guess == document.label for part, document in pairs
            )
        return [part is not None for part in matches]

    def compute(self) -> dict[str, Any]:
        """Return the metrics defined in docs/splitting.md. A ratio with a zero denominator is `None`."""
        counts = self._counts

        def divide_counts(numerator: int, denominator: int) -> float | None:
            return numerator / denominator if denominator else None

        trial_count, true_positives = counts["documents"] * SHUFFLE_COUNT, counts["true_positives"]
        return {
            "f1": divide_counts(
                2 * true_positives, counts["true_boundaries"] + counts["predicted_boundaries"]
            ),
            "precision": divide_counts(true_positives, counts["predicted_boundaries"]),
            "recall": divide_counts(true_positives, counts["true_boundaries"]),
            "cut_right": divide_counts(counts["exact"], trial_count),
            "cut_and_labelled_right": divide_counts(counts["correct"], trial_count)
            if "correct" in counts
            else None,
            "doubtful": divide_counts(counts["uncertain"], counts["parts"]),
            "wrongly_cut": divide_counts(counts["oversegmented"], counts["multi_page"]),
            "documents": counts["documents"],
            "multi_page": counts["multi_page"],
        }


def build_segmentation_answers(exact_match_rates: Iterable[float]) -> list[Answer]:
    """Convert `exact_match_rates` to the answers that a task without labels is scored on."""
    return [{"cut_right": rate} for rate in exact_match_rates]


def _segment_stack(postprocessor: Postprocessor, documents: Sequence[ReferenceDocument]) -> list[Part]:
    pages = [page for document in documents for page in document.pages]
    pages = [page._replace(number=number) for number, page in enumerate(pages, 1)]
    features = [page_features for document in documents for page_features in document.features]
    return postprocessor.segment_pages("", postprocessor.score_boundaries(pages, features))
