"""The cascade: branches grouped into stages by cost, and the rule for an early exit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from fusekit.inference.backends.interface import BaseBranch
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import DocumentScores

EARLY_EXIT_ERROR_FRACTION = 0.4
"""An early exit may use only this fraction of the error probability `1 - min_confidence`, because later
stages detect unknown classes better."""


def format_class_key(branch_subset: str, label: str) -> str:
    return f"{branch_subset}, for {label}"


@dataclass
class Cascade:
    """The early stages of a model. An implicit final stage encodes every branch.

    Attributes:
        stages: The branches that each stage adds.
        thresholds: The minimum confidence for an exit, by branch subset. Unlisted subsets never exit.
            A key from `format_class_key` overrides the subset's threshold for one class.
    """

    stages: list[list[str]] = field(default_factory=list)
    thresholds: dict[str, float] = field(default_factory=dict)

    def accumulate_stages(self) -> Iterator[list[str]]:
        """Yield the branches encoded by the end of each early stage, or nothing without `thresholds`."""
        return accumulate(self.stages if self.thresholds else [])

    def should_exit(self, scores: DocumentScores, min_confidence: float = 0.0) -> bool:
        """Return whether every page predicts the document's label with at least the threshold confidence."""
        label, subset = scores.answer["label"], scores.branch_subset
        threshold = self.thresholds.get(format_class_key(subset, label), self.thresholds.get(subset))
        if threshold is None:
            return False
        pages_agree = all(
            answer["label"] == label and answer["confidence"] >= threshold for answer in scores.page_answers
        )
        max_error = (1 - min_confidence) * EARLY_EXIT_ERROR_FRACTION if min_confidence else 1
        return pages_agree and 1 - scores.answer["confidence"] <= max_error


def select_stage_branches(
    document: EncodedDocument, stage: Sequence[str], branches: Sequence[BaseBranch]
) -> list[BaseBranch]:
    """Return the `branches` named in `stage`, and those whose text `document` provides without OCR."""

    def has_text_without_ocr(branch: BaseBranch) -> bool:
        reads_text = any(page.reader.may_ocr(branch.input_spec) for page in document.pages)
        return reads_text and not all(page.needs_ocr(branch.input_spec) for page in document.pages)

    return [branch for branch in branches if branch.name in stage or has_text_without_ocr(branch)]
