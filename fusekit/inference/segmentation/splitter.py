"""Page stream segmentation: scores every page of a file in batches, and groups the pages into parts."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fusekit.core.console import first_few, progress
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Record
from fusekit.data.documents import Document
from fusekit.data.documents.cut_loss import find_cut_loss
from fusekit.data.inputs import get_input_file
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import IMAGE, TEXT
from fusekit.inference import encoding
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import (
    BLANK_PAGE_REASON,
    DocumentScores,
    Postprocessor,
    ScoredPage,
    is_blank,
)
from fusekit.inference.prediction import Part, extend_page_ranges
from fusekit.inference.predictor import Predictor
from fusekit.inference.segmentation.boundary_model import BoundaryFeatures, has_page_level_text
from fusekit.inference.segmentation.decoding import MIN_PAGE_CONFIDENCE
from fusekit.inference.segmentation.page_order import PageNumber, find_misordered_pages
from fusekit.inference.segmentation.patch_codes import detect_patch_code
from fusekit.inference.segmentation.separators import SeparatorMatcher, SeparatorPaths

SEPARATOR_CLASSES = ("separator", "separators")
MISORDERED_REASON = (
    "pages out of order: by their numbers, they were scanned last page first or one side at a time"
)


class PageObservation(NamedTuple):
    """The model's output for one page.

    Attributes:
        scored: `None` for a blank page or a separator sheet.
        is_boundary: A document starts at this page if it is `scored`, and otherwise after it.
    """

    number: int
    scored: ScoredPage | None = None
    features: Sequence[BoundaryFeatures] = ()
    is_boundary: bool = False
    error: str | None = None
    printed_number: PageNumber = PageNumber()


class PageRangeJob(NamedTuple):
    """One batch of pages of `record`, by 0-based index."""

    record: Record
    indices: range
    page_count: int


@dataclass
class StackSection:
    """The pages between two separator sheets, and the numbers of the dropped pages before them."""

    first_page: int
    separator_pages: list[int] = field(default_factory=list)
    pages: list[ScoredPage] = field(default_factory=list)


class StackSegmenter:
    """Accumulates a file's pages. Only the last page's encodings are kept, to bound memory."""

    def __init__(self, postprocessor: Postprocessor) -> None:
        self.postprocessor, self.sections = postprocessor, [StackSection(1)]
        self.error: str | None = None
        self._previous_features: Sequence[BoundaryFeatures] = ()
        self._printed_numbers: dict[int, PageNumber] = {}

    def add_page(self, page: PageObservation) -> None:
        self.error = self.error or page.error
        if page.is_boundary and self.sections[-1].pages:
            self.sections.append(StackSection(page.number))
        section = self.sections[-1]
        if page.scored:
            previous = section.pages[-1:]
            features = [*(self._previous_features if previous else ()), *page.features]
            section.pages.append(self.postprocessor.score_boundaries([*previous, page.scored], features)[-1])
            self._previous_features = page.features
            self._printed_numbers[page.number] = page.printed_number
        elif page.is_boundary or (section.separator_pages and not section.pages):
            # Blank pages that follow no document page are dropped with the separator.
            section.separator_pages += range(section.first_page, page.number + 1)
            section.first_page = page.number + 1

    def build_parts(self, path: str, page_count: int, min_confidence: float) -> list[Part]:
        if self.error:
            return [Part(path=path, error=self.error)]
        if not self.sections[0].pages:
            reason = "only separator sheets" if self.sections[0].separator_pages else BLANK_PAGE_REASON
            return [
                Part(path=path, first_page=1, last_page=page_count, label=None, confidence=0.0, reason=reason)
            ]
        parts: list[Part] = []
        stops = [[*section.separator_pages, section.first_page][0] for section in self.sections[1:]]
        for section, stop in zip(self.sections, [*stops, page_count + 1], strict=True):
            section_parts = (
                self.postprocessor.segment_pages(path, section.pages, min_confidence) if section.pages else []
            )
            if section_parts:
                extend_page_ranges(section_parts, stop - 1, section.first_page)
            if section.separator_pages:
                adjacent_part = section_parts[0] if section_parts else parts[-1]
                adjacent_part["separators"] = adjacent_part.separators + section.separator_pages
            parts += section_parts
        self._flag_misordered(parts)
        return parts

    def merge_parts(self, parts: Sequence[Part], page_count: int, loss: str) -> Part:
        """Return one unsure part with all `count` pages, for a file whose `parts` would lose `loss`."""
        merged = Part(path=parts[0].path, first_page=1, last_page=page_count, label=None)
        pages = [page for section in self.sections for page in section.pages]
        outputs = self.postprocessor.task.pool(np.array([page.outputs for page in pages], np.float64))
        merged |= self.postprocessor.compute_answer(
            outputs, max((page.branch_subset for page in pages), key=len)
        )
        merged.setdefault("confidence", 0.0)
        ranges = first_few(part.page_range for part in parts)
        self._mark_unsure(merged, f"not cut into {ranges}: the parts would lose {loss}")
        return merged

    def _flag_misordered(self, parts: Sequence[Part]) -> None:
        numbers = list(self._printed_numbers)
        starts = {bisect_left(numbers, part.first_page) for part in parts}
        misordered = {
            numbers[index] for index in find_misordered_pages([*self._printed_numbers.values()], starts)
        }
        for part in parts:
            if not misordered.isdisjoint(part.pages):
                self._mark_unsure(part, MISORDERED_REASON)
                part["confidence"] = 0.0  # The model's estimate assumes reading order.

    def _mark_unsure(self, part: Part, reason: str) -> None:
        part["reason"] = reason
        if self.postprocessor.task.single_label:
            part["label"] = None


class Splitter:
    """Splits files into documents with one predictor. Thread-safe.

    Args:
        min_confidence: A part with a lower confidence is marked unsure.
        separators: Paths of example separator sheets.
    """

    def __init__(
        self, predictor: Predictor, min_confidence: float = 0.0, separators: SeparatorPaths = ()
    ) -> None:
        if not 0 <= min_confidence <= 1:
            raise FusekitError(f"min_confidence must be between 0 and 1, not {min_confidence:g}.")
        self.predictor, self.min_confidence, self._matcher = (
            predictor,
            min_confidence,
            SeparatorMatcher(separators),
        )

    def split_records(
        self, records: Sequence[Record], *, show_progress: bool = False
    ) -> Iterator[list[Part]]:
        """Yield the list of parts for every record, in order. Pages are processed in parallel."""
        steps = self.split_incrementally(
            records, partial(map_parallel, thread_count=self.predictor.reader.get_thread_count(records))
        )
        for _ in records:
            # One progress bar per file, so that it is closed before the caller prints the parts.
            yield next(filter(None, progress(steps, "Pages read", None) if show_progress else steps))

    def split_incrementally(
        self, records: Sequence[Record], map_function: Callable = map
    ) -> Iterator[list[Part]]:
        """Yield once per page: the file's parts after its last page, and otherwise an empty list."""
        segmenter = StackSegmenter(self.predictor.postprocessor)
        for job, observations in map_function(
            lambda job: (job, self._observe_pages(job)), self._create_jobs(records)
        ):
            for page in observations:
                segmenter.add_page(page)
                if page is not observations[-1] or job.indices.stop < job.page_count:
                    yield []
            if job.indices.stop == job.page_count:
                yield self._cut_stack(segmenter, job)
                segmenter = StackSegmenter(self.predictor.postprocessor)

    def _cut_stack(self, segmenter: StackSegmenter, job: PageRangeJob) -> list[Part]:
        parts = segmenter.build_parts(job.record.id, job.page_count, self.min_confidence)
        if len(parts) == 1 and not parts[0].separators:
            return parts
        try:
            file = get_input_file(job.record, IMAGE)
            loss = file and find_cut_loss(file)
        except InputError as error:
            return [Part(path=job.record.id, error=str(error))]
        return [segmenter.merge_parts(parts, job.page_count, loss)] if loss else parts

    def _create_jobs(self, records: Sequence[Record]) -> Iterator[PageRangeJob]:
        batch_size = self.predictor.model.batch_size
        for input_record in records:
            record, page_count = self._inspect_record(input_record)
            for start in range(0, page_count, batch_size):
                yield PageRangeJob(record, range(start, min(start + batch_size, page_count)), page_count)

    def _inspect_record(self, record: Record) -> tuple[Record, int]:
        """Return `record`, with an error set or an unusable text removed, and its page count."""
        try:
            with RecordLoader(self.predictor.reader, record) as loader:
                if (file := get_input_file(record, IMAGE)) is None:
                    return record, loader.count_pages()
                with Document(file) as document:
                    page_count = document.page_count
        except InputError as error:
            return replace(record, error=str(error)), 1
        if page_count > 1 and len(loader.supplied_texts) not in (0, page_count):
            # The supplied text cannot be aligned with the pages, so it is ignored.
            record = replace(
                record, inputs={name: value for name, value in record.inputs.items() if name != TEXT}
            )
        return record, page_count

    def _observe_pages(self, job: PageRangeJob) -> list[PageObservation]:
        """Score the pages of `job` as one batch. After an error, return only the page that failed."""
        with encoding.open_documents(self.predictor.reader, [job.record], job.indices) as documents:
            self.predictor.encode_documents([document for document in documents if not is_blank(document)])
            printed = [document for document in documents if not (document.error or is_blank(document))]
            scores = dict(zip(map(id, printed), self.predictor.score_documents(printed), strict=True))
            observations = []
            for number, document in enumerate(documents, job.indices.start + 1):
                observation = PageObservation(number)
                if page_scores := scores.get(id(document)):
                    with document.capture_input_error():
                        observation = self._observe_page(number, document, page_scores)
                if document.error:
                    return [PageObservation(number, error=document.error)]
                observations.append(observation)
            return observations

    def _observe_page(
        self, number: int, document: EncodedDocument, scores: DocumentScores
    ) -> PageObservation:
        [page], postprocessor = document.pages, self.predictor.postprocessor
        is_separator_class = (
            postprocessor.task.single_label
            and str(scores.answer["label"]).lower() in SEPARATOR_CLASSES
            and scores.answer["confidence"] >= MIN_PAGE_CONFIDENCE
            and not scores.is_out_of_distribution
        )
        has_code, has_only_code = detect_patch_code(page)
        if is_separator_class or has_only_code or self._matches_separator(page):
            return PageObservation(number, is_boundary=True)
        [scored], features = postprocessor.extract_scored_pages(document, scores)
        return PageObservation(number, scored, features, has_code, printed_number=_read_page_number(page))

    def _matches_separator(self, page: Page) -> bool:
        return bool(self._matcher and page.loader.file) and self._matcher.is_separator(
            page.loader.get_view(page.index).image
        )


def _read_page_number(page: Page) -> PageNumber:
    """Parse the page's text if it is supplied or the model has read it. An image-only run starts no OCR."""
    has_text = page.supplied_text is not None or any(map(page.reader.may_ocr, page.reader.input_specs))
    if page.page_count > 1 and has_text and has_page_level_text(page):
        return PageNumber.from_text(page.get_text() or "")
    return PageNumber()
