"""Thread pool that runs predictions for HTTP requests, with a bounded queue."""

import asyncio
import io
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fastapi import HTTPException
from PIL import Image

from fusekit.apps.serve.previews import add_preview
from fusekit.apps.serve.uploads import build_dataset
from fusekit.core.errors import FusekitError
from fusekit.core.parallel import cores, limit_torch_threads, mark_cores_busy
from fusekit.core.records import Dataset, Record
from fusekit.data.documents import get_document_suffixes
from fusekit.inference.classifier import Classifier
from fusekit.inference.encoding import open_documents
from fusekit.inference.prediction import Prediction
from fusekit.inference.predictor import PredictOptions, collect_predictions

logger = logging.getLogger(__name__)


class _PendingRequest(NamedTuple):
    record: Record
    options: PredictOptions
    future: Future[Prediction]


class PredictionPool:
    """One thread per core. A long request is requeued after every batch, so short requests overtake it."""

    def __init__(self, classifier: Classifier, queue_size: int) -> None:
        self.classifier, self.predictor = classifier, classifier.predictor
        thread_count = max(cores(), self._start_ocr())
        self.free_slot_count = thread_count + queue_size
        self.executor = ThreadPoolExecutor(thread_count, initializer=limit_torch_threads)
        self._multipage_suffixes = tuple(get_document_suffixes(multipage_only=True))
        self._pending_requests: deque[_PendingRequest] = deque()

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Hold a request slot, or raise status 503 if none is free. Call only from the event loop thread."""
        if not self.free_slot_count:
            raise HTTPException(503, "The server is busy. Try again in a moment.", {"Retry-After": "1"})
        self.free_slot_count -= 1
        try:
            yield
        finally:
            self.free_slot_count += 1

    async def predict_dataset(self, dataset: Dataset, options: PredictOptions) -> list[Prediction]:
        """Predict the records of `dataset`. After cancellation, no further job is started."""
        records = self.classifier.admit(dataset)
        if not options.per_page and self._is_batchable(records):
            request = _PendingRequest(records[0], options, Future())
            self._pending_requests.append(request)
            self.executor.submit(self._predict_pending_batch)
            return [await asyncio.wrap_future(request.future)]
        jobs, results = self.predictor.create_jobs(records, options), []

        def run_next_job() -> list | None:
            job = next(jobs, None)  # Runs in a worker thread, because creating a job opens its file.
            return job() if job else None

        while result := await asyncio.wrap_future(self.executor.submit(run_next_job)):
            results.append(result)
        return list(collect_predictions(results))

    async def predict_with_previews(self, dataset: Dataset, options: PredictOptions) -> list[Prediction]:
        """Call `predict_dataset`, and add the key `preview` to every prediction."""
        predictions = await self.predict_dataset(dataset, options)
        for record, prediction in zip(dataset.records, predictions, strict=True):
            await asyncio.wrap_future(self.executor.submit(add_preview, self.classifier, record, prediction))
        return predictions

    def _is_batchable(self, records: list[Record]) -> bool:
        """Return whether `records` is one single-page document that needs no OCR."""
        is_single_page = len(records) == 1 and not records[0].id.lower().endswith(self._multipage_suffixes)
        return is_single_page and not self.predictor.reader.will_ocr(records)

    def _predict_pending_batch(self) -> None:
        """Predict up to one batch of the pending requests, without waiting for more to arrive."""
        batch: list[_PendingRequest] = []
        with suppress(IndexError):
            while len(batch) < self.predictor.model.batch_size:
                request = self._pending_requests.popleft()
                if request.future.set_running_or_notify_cancel():
                    batch.append(request)
        if not batch:
            return
        try:
            # A batch of several requests implies that every thread is busy.
            with (
                mark_cores_busy(len(batch) > 1),
                open_documents(self.predictor.reader, [request.record for request in batch]) as documents,
            ):
                predictions = self.predictor.predict_batch(documents, [request.options for request in batch])
        except Exception as error:
            for request in batch:
                request.future.set_exception(error)
        else:
            for request, prediction in zip(batch, predictions, strict=True):
                request.future.set_result(prediction)

    async def warm_up_model(self) -> None:
        """Predict a synthetic page, so that the first request does not pay for lazy initialisation."""
        page = io.BytesIO()
        Image.linear_gradient("L").save(page, "PNG")
        with suppress(FusekitError):
            uploads = build_dataset([("page.png", page.getvalue()), ("page.txt", b"page")])
            await self.predict_dataset(uploads, PredictOptions(early_exit=False))

    def _start_ocr(self) -> int:
        """Start the OCR engine if the model may need it. Return its concurrency if it is remote, else 0."""
        reader = self.predictor.reader
        if not any(map(reader.may_ocr, reader.input_specs)):
            return 0
        try:
            engine = reader.ocr.start_engine()
        except FusekitError as error:
            logger.warning(
                "OCR is unavailable, so only uploads with a .txt file can be predicted: %s", str(error)
            )
            return 0
        return engine.concurrency if engine.remote else 0
