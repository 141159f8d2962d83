"""From network outputs to predictions: calibration, segmentation and abstention."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusekit.core.console import first_few
from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.tasks import Answer, Task
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.out_of_distribution import OutOfDistributionDetector
from fusekit.inference.prediction import Part, Prediction, extend_page_ranges
from fusekit.inference.segmentation.boundary_model import BoundaryFeatures, BoundaryModel
from fusekit.inference.segmentation.decoding import Segmentation, segment_by_class_change, segment_with_hmm

BLANK_PAGE_REASON = "blank page"
NO_INPUT_REASON = "none of the model's inputs is present"


def format_branch_subset(branches: Iterable[str]) -> str:
    """Return the key under which a run stores calibrations and thresholds for the set `branches`."""
    return " + ".join(sorted(branches))


@dataclass
class DocumentScores:
    """The model's results for one document, given the branches encoded so far.

    Attributes:
        branch_subset: The key of the present branches. Empty if none is present.
        embedding: The fusion's output, averaged over the pages.
        outputs: [pages, outputs] from the network.
        anomalies: A description of the table cells that are out of distribution, if any.
    """

    postprocessor: "Postprocessor" = field(repr=False)
    answer: Answer
    branch_subset: str
    is_out_of_distribution: bool
    embedding: np.ndarray
    outputs: np.ndarray
    anomalies: str | None = None

    @cached_property
    def page_answers(self) -> list[Answer]:
        return self.postprocessor.compute_answers(self.outputs, self.branch_subset)


class ScoredPage(NamedTuple):
    """The per-page results that segmentation needs.

    Attributes:
        number: The 1-based page number.
        boundary_log_odds: The boundary model's log likelihood ratio that the page starts a document.
    """

    number: int
    outputs: np.ndarray
    branch_subset: str
    is_out_of_distribution: bool = False
    boundary_log_odds: float = 0.0


@dataclass
class Postprocessor:
    """The task, and the state fitted on held-out predictions.

    Attributes:
        calibrations: By branch subset. The first entry is for all branches, and is the fallback.
        boundary_model: The page stream segmentation model, if training fitted one.
    """

    task: Task
    calibrations: dict[str, State] = field(default_factory=dict)
    ood_detector: OutOfDistributionDetector = field(default_factory=OutOfDistributionDetector)
    boundary_model: BoundaryModel | None = None

    @property
    def is_calibrated(self) -> bool:
        return any(self.calibrations.values())

    def get_calibration(self, branch_subset: str) -> State:
        return self.calibrations.get(branch_subset, next(iter(self.calibrations.values()), {}))

    def compute_answer(self, outputs: np.ndarray, branch_subset: str) -> Answer:
        """Return the calibrated answer for the [outputs] of one page or document."""
        return self.task.answer(outputs.astype(np.float64), self.get_calibration(branch_subset))

    def compute_answers(self, outputs: np.ndarray, branch_subsets: str | Sequence[str]) -> list[Answer]:
        """Return the calibrated answers for [rows, outputs], given one branch subset or one per row."""
        if isinstance(branch_subsets, str):
            return self.task.answer_batch(outputs.astype(np.float64), self.get_calibration(branch_subsets))
        indices_by_subset, answers = defaultdict(list), dict[int, Answer]()
        for index, subset in enumerate(branch_subsets):
            indices_by_subset[subset].append(index)
        for subset, indices in indices_by_subset.items():
            answers.update(zip(indices, self.compute_answers(outputs[indices], subset), strict=True))
        return [answers[index] for index in range(len(outputs))]

    def can_exit_early(self, document: EncodedDocument) -> bool:
        """Return false if `document` has several pages and the boundary model needs all their branches."""
        return self.boundary_model is None or len(document.pages) == 1

    def build_prediction(
        self, document: EncodedDocument, scores: DocumentScores, min_confidence: float
    ) -> Prediction:
        """Convert `scores` to a prediction, with a `reason` if it abstains."""
        prediction = Prediction(path=document.record.id, **scores.answer)
        page_count, settings = document.pages[0].page_count, document.pages[0].reader.settings
        parts = self._segment_document(document, scores)
        is_sampled = settings.get_page_limit(page_count) < page_count
        reason = None
        if is_blank(document):
            reason = BLANK_PAGE_REASON
        elif len(parts) > 1:
            reason = f"several documents in one file: {'; '.join(map(self._describe_part, parts))}"
            if not is_sampled:
                extend_page_ranges(parts, page_count)  # Only blank pages were skipped.
            prediction["parts"] = parts
        elif parts and (page_numbers := parts[0].doubtful_pages):
            reason = f"may be several documents: one could start at page {first_few(map(str, page_numbers))}"
        elif is_sampled and not settings.max_pages:
            reason = f"too long to read whole: {len(document.pages)} of {page_count} pages were read"
        reason = (
            reason
            or scores.anomalies
            or self._find_abstention_reason(
                prediction, scores.branch_subset, scores.is_out_of_distribution, min_confidence
            )
        )
        self._apply_abstention(prediction, reason)
        return prediction

    def segment_pages(
        self, path: str, pages: Sequence[ScoredPage], min_confidence: float = 0.0
    ) -> list[Part]:
        """Split the consecutive `pages` of the file `path` into documents, and classify each."""
        is_start, boundary_confidence, is_uncertain = self._decode_boundaries(pages)
        parts = []
        for start, stop in pairwise([*np.flatnonzero(is_start).tolist(), len(pages)]):
            part_pages, boundaries = pages[start:stop], slice(start, stop + 1)
            subset = max((page.branch_subset for page in part_pages), key=len)
            outputs = self.task.pool(np.array([page.outputs for page in part_pages], np.float64))
            part = Part(
                path=path, first_page=pages[start].number, last_page=pages[stop - 1].number, label=None
            )
            part |= self.compute_answer(outputs, subset)
            part["confidence"] = part.get("confidence", 1.0) * float(boundary_confidence[boundaries].prod())
            if offsets := np.flatnonzero(is_uncertain[boundaries]).tolist():
                part["doubtful_pages"] = [pages[start + offset].number for offset in offsets]
                reason: str | None = f"doubtful cut: before page {first_few(map(str, part.doubtful_pages))}"
            else:
                is_outlier = all(page.is_out_of_distribution for page in part_pages)
                reason = self._find_abstention_reason(part, subset, is_outlier, min_confidence)
            self._apply_abstention(part, reason)
            parts.append(part)
        return parts

    def extract_scored_pages(
        self, document: EncodedDocument, scores: DocumentScores
    ) -> tuple[list[ScoredPage], list[BoundaryFeatures]]:
        """Split `scores` by page, and extract each page's boundary features if there is a boundary model."""
        pages = [
            ScoredPage(page.index + 1, outputs, scores.branch_subset, scores.is_out_of_distribution)
            for page, outputs in zip(document.pages, scores.outputs, strict=True)
        ]
        if self.boundary_model is None:
            return pages, []
        return pages, [
            self.boundary_model.extract_page_features(document, index) for index in range(len(pages))
        ]

    def score_boundaries(
        self, pages: Sequence[ScoredPage], features: Sequence[BoundaryFeatures]
    ) -> list[ScoredPage]:
        """Return consecutive `pages` with `boundary_log_odds` set from each adjacent pair of `features`."""
        if self.boundary_model is None:
            return list(pages)
        log_odds = [0.0, *(self.boundary_model.compute_log_ratio(*pair) for pair in pairwise(features))]
        return [page._replace(boundary_log_odds=value) for page, value in zip(pages, log_odds, strict=True)]

    def compute_class_probabilities(self, pages: Sequence[ScoredPage]) -> np.ndarray:
        """Return [pages, classes] probabilities, or [pages, 1] of ones if the task has no classes."""
        outputs = np.array([page.outputs for page in pages])
        answers = self.compute_answers(outputs, [page.branch_subset for page in pages])
        if not (self.task.single_label and "probabilities" in answers[0]):
            return np.ones((len(pages), 1))
        return np.array([list(answer["probabilities"].values()) for answer in answers])

    def _decode_boundaries(self, pages: Sequence[ScoredPage]) -> Segmentation:
        probabilities, model = self.compute_class_probabilities(pages), self.boundary_model
        if model is None:
            return segment_by_class_change(probabilities)
        log_odds = np.array([page.boundary_log_odds for page in pages])
        return segment_with_hmm(log_odds, probabilities, model.rate, model.label_noise)

    def _segment_document(self, document: EncodedDocument, scores: DocumentScores) -> list[Part]:
        if len(document.pages) == 1 or not scores.branch_subset:
            return []
        pages = self.score_boundaries(*self.extract_scored_pages(document, scores))
        return self.segment_pages(document.record.id, pages)

    def _describe_part(self, part: Part) -> str:
        label = self.task.single_label and (part.label or part.guess)
        return f"{part.page_range} {label}" if label else part.page_range

    def _find_abstention_reason(
        self, prediction: Prediction, branch_subset: str, is_out_of_distribution: bool, min_confidence: float
    ) -> str | None:
        if not branch_subset:
            return NO_INPUT_REASON
        if is_out_of_distribution:
            return "unlike anything in training"
        if min_confidence and prediction["confidence"] < min_confidence:
            return f"confidence below {min_confidence:.3g}"
        return self.task.get_abstention_reason(prediction, self.get_calibration(branch_subset))

    def _apply_abstention(self, prediction: Prediction, reason: str | None) -> None:
        """Set `reason` on `prediction` and clear its `label`. Also flag an uncalibrated confidence."""
        if self.task.single_label and not self.is_calibrated:
            prediction["calibrated"] = False
        if reason:
            prediction |= {"label": None, "reason": reason} if self.task.single_label else {"reason": reason}


def is_blank(document: EncodedDocument) -> bool:
    return all(page.is_blank and not page.loader.has_columns for page in document.pages)
