"""Batched prediction: from records through the cascade and the network to predictions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby, pairwise, repeat
from typing import NamedTuple

import numpy as np

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Record
from fusekit.data.loader import RecordLoader
from fusekit.data.reader import InputReader
from fusekit.inference.backends.interface import Network
from fusekit.inference.cascade import Cascade, select_stage_branches
from fusekit.inference.columns import resolve_date_order
from fusekit.inference.encoding import EncodedDocument, batch_records, encode_documents, open_documents
from fusekit.inference.postprocessing import DocumentScores, Postprocessor, format_branch_subset
from fusekit.inference.prediction import Prediction

TABULAR_BATCH_SIZE = 64
"""Records per batch when no file is decoded. Such records are small, and per-call overhead dominates."""

IndexedPredictions = list[tuple[int, Prediction]]
"""Predictions, each paired with the index of its record."""

PredictionJob = Callable[[], IndexedPredictions]


class PredictOptions(NamedTuple):
    """The keyword arguments of `Classifier.predict`."""

    per_page: bool = False
    min_confidence: float = 0.0
    early_exit: bool = True


@dataclass
class Predictor[N: Network]:
    """A network with its postprocessor, cascade and input reader. It is thread-safe."""

    model: N
    postprocessor: Postprocessor
    cascade: Cascade
    reader: InputReader

    def stream_predictions(self, records: Sequence[Record], options: PredictOptions) -> Iterator[Prediction]:
        """Predict `records` in parallel, and yield the predictions in order."""
        jobs, thread_count = self.create_jobs(records, options), self.reader.get_thread_count(records)
        yield from collect_predictions(map_parallel(lambda job: job(), jobs, thread_count))

    def validate_options(self, options: PredictOptions) -> None:
        """Raise `FusekitError` if `options.min_confidence` is out of range or unsupported by the task."""
        min_confidence, task = options.min_confidence, self.postprocessor.task
        if not 0 <= min_confidence <= 1:
            raise FusekitError(f"min_confidence={min_confidence:g} is out of range. Use a value from 0 to 1.")
        if min_confidence and not task.single_label:
            raise FusekitError(
                f"min_confidence={min_confidence:g} requires a single-label task, but the task is "
                f"{type(task).__name__}. Omit min_confidence."
            )

    def get_batch_size(self, records: Sequence[Record]) -> int:
        """Return the maximum number of `records` per batch, which is small if files are decoded."""
        takes_files = any(spec.takes not in ("text", "values") for spec in self.reader.input_specs)
        if takes_files or self.reader.will_ocr(records):
            return self.model.batch_size
        return max(self.model.batch_size, TABULAR_BATCH_SIZE)

    def create_jobs(self, records: Sequence[Record], options: PredictOptions) -> Iterator[PredictionJob]:
        """Yield one job per batch. Jobs may run in any thread, and `collect_predictions` merges them."""
        self.validate_options(options)
        batch_size = self.get_batch_size(records)
        if not options.per_page:
            start_index = 0
            for batch in batch_records(records, batch_size):
                yield partial(self._run_job, start_index, batch, None, options)
                start_index += len(batch)
            return
        for index, record in enumerate(records):
            pages = range(self._count_pages(record))
            for start in pages[::batch_size]:
                yield partial(self._run_job, index, [record], pages[start : start + batch_size], options)

    def map_batches[T](
        self, records: Sequence[Record], function: Callable[[list[EncodedDocument]], Iterable[T]]
    ) -> Iterator[T]:
        """Encode `records` with every branch in parallel, and chain `function` of each batch in order."""

        def process_batch(batch: list[Record]) -> list[T]:
            with open_documents(self.reader, batch) as documents:
                self.encode_documents(documents)
                return list(function(documents))

        records = resolve_date_order(records, self.model.branches.values())
        batches = batch_records(records, self.get_batch_size(records))
        for results in map_parallel(process_batch, batches, self.reader.get_thread_count(records)):
            yield from results

    def map_documents[T](
        self, records: Sequence[Record], function: Callable[[EncodedDocument], T]
    ) -> Iterator[T]:
        """Encode `records` with every branch in parallel, and yield `function` of each in order."""
        return self.map_batches(records, partial(map, function))

    def encode_documents(
        self, documents: Sequence[EncodedDocument], stage: Sequence[str] | None = None
    ) -> None:
        """Encode `documents` in the calling thread with the branches of `stage`, or with all branches."""
        branches = list(self.model.branches.values())
        for document in documents:
            document.preprocess_pages(
                branches if stage is None else select_stage_branches(document, stage, branches)
            )
        encode_documents(self.reader, documents, branches)

    def score_documents(
        self, documents: Sequence[EncodedDocument], masked_branches: Collection[str] = ()
    ) -> list[DocumentScores | None]:
        """Score `documents` in one batch, with `masked_branches` treated as absent.

        The result is `None` for a document that has an `error`, including one that scoring sets.
        """
        if len(documents) > 1 and any(document.has_file for document in documents):
            # Rounding depends on the batch size, and the head's cost is negligible beside decoding a file.
            return [self.score_documents([document], masked_branches)[0] for document in documents]
        scores: list[DocumentScores | None] = [None] * len(documents)
        valid = {index: document for index, document in enumerate(documents) if not document.error}
        if not valid:
            return scores
        branches, postprocessor = self.model.branches, self.postprocessor
        encodings, present = {}, {}
        for name, branch in branches.items():
            items = [item for document in valid.values() for item in document.get_items(branch)]
            encodings[name] = branch.stack_encodings(items)
            present[name] = np.array([item is not None and name not in masked_branches for item in items])
        result = self.model.score_encodings(encodings, present)
        offsets = np.cumsum([0, *(len(document.pages) for document in valid.values())])
        spans = [slice(*span) for span in pairwise(offsets.tolist())]
        is_finite = np.isfinite(result.outputs).all(1)
        outputs = np.where(is_finite[:, None], result.outputs, 0).astype(np.float64)
        subsets = [
            format_branch_subset(name for name in present if present[name][rows].any()) for rows in spans
        ]
        answers = postprocessor.compute_answers(postprocessor.task.pool_batch(outputs, offsets[:-1]), subsets)
        detector = postprocessor.ood_detector
        for (index, document), rows, subset, answer in zip(
            valid.items(), spans, subsets, answers, strict=True
        ):
            page_encodings = {name: array[rows] for name, array in encodings.items()}
            page_masks = {name: mask[rows] for name, mask in present.items()}
            with document.capture_input_error():
                if not is_finite[rows].all():
                    raise InputError("the model's output is not a number for this input")
                scores[index] = DocumentScores(
                    postprocessor,
                    answer,
                    subset,
                    detector.is_out_of_distribution(document, branches, page_encodings, page_masks),
                    result.embedding[rows].mean(0),
                    result.outputs[rows],
                    detector.describe_anomalies(document.record, branches, page_masks),
                )
        return scores

    def score_document(
        self, document: EncodedDocument, masked_branches: Collection[str] = ()
    ) -> DocumentScores:
        """Score one `document` with `masked_branches` treated as absent, or raise `InputError`."""
        [scores] = self.score_documents([document_copy := replace(document)], masked_branches)
        if scores is None:
            raise InputError(document_copy.error)
        return scores

    def predict_batch(
        self, documents: Sequence[EncodedDocument], options: Sequence[PredictOptions]
    ) -> list[Prediction]:
        """Run `documents` through the cascade as one batch, each with its own entry of `options`."""
        final_scores: dict[int, DocumentScores] = {}
        for stage in [*self.cascade.accumulate_stages(), None]:
            indices = [
                index
                for index, document in enumerate(documents)
                if index not in final_scores and not document.error
                if stage is None
                or (options[index].early_exit and self.postprocessor.can_exit_early(document))
            ]
            batch = [documents[index] for index in indices]
            self.encode_documents(batch, stage)
            for index, scores in zip(indices, self.score_documents(batch), strict=True):
                if scores and (
                    stage is None or self.cascade.should_exit(scores, options[index].min_confidence)
                ):
                    final_scores[index] = scores
        return [
            self._build_prediction(document, final_scores.get(index), options[index])
            for index, document in enumerate(documents)
        ]

    def _build_prediction(
        self, document: EncodedDocument, scores: DocumentScores | None, options: PredictOptions
    ) -> Prediction:
        if scores is None:
            return Prediction(path=document.record.id, error=document.error)
        prediction = self.postprocessor.build_prediction(document, scores, options.min_confidence)
        if options.per_page:
            prediction["page"] = document.pages[0].index + 1
        else:
            prediction |= {"pages": document.pages[0].page_count, "pages_read": len(document.pages)}
        prediction["early_exit"] = len(document.items) < len(self.model.branches)
        return prediction

    def _run_job(
        self, start_index: int, records: list[Record], page_indices: range | None, options: PredictOptions
    ) -> IndexedPredictions:
        """Predict `records`, or the `page_indices` of a single record, numbering them from `start_index`."""
        with open_documents(self.reader, records, page_indices) as documents:
            predictions = self.predict_batch(documents, [options] * len(documents))
        indices = count(start_index) if page_indices is None else repeat(start_index)
        return list(zip(indices, predictions, strict=False))

    def _count_pages(self, record: Record) -> int:
        try:
            with RecordLoader(self.reader, record) as loader:
                return loader.count_pages()
        except InputError:
            return 1  # The job for that page raises the same error and reports it.


def collect_predictions(results: Iterable[IndexedPredictions]) -> Iterator[Prediction]:
    """Flatten job `results`. If any page of a record failed, yield only its first error."""
    indexed_predictions = (pair for result in results for pair in result)
    for _, pairs in groupby(indexed_predictions, key=lambda pair: pair[0]):
        predictions = (prediction for _, prediction in pairs)
        if "page" not in (first := next(predictions)):
            yield first  # Advancing the group first would block on the next job.
            continue
        pages = [first, *predictions]
        yield from [page for page in pages if page.error][:1] or pages
