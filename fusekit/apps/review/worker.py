"""The two background threads of a review: one reads documents and extracts features, the other refits."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from fusekit.apps.review.document_info import DocumentInfo
from fusekit.apps.review.documents import ReviewDocument, ReviewSnapshot
from fusekit.apps.review.model import ReviewFeatures, ReviewModel, needs_extraction
from fusekit.apps.review.suggestion_snapshot import SuggestionSnapshot, build_suggestions
from fusekit.core.errors import FusekitError, InputError

if TYPE_CHECKING:
    from fusekit.training.plan import TrainingPlan

logger = logging.getLogger(__name__)

MIN_INITIAL_DOCUMENTS = 12
MIN_READ_SECONDS = 2.0
READ_TO_EXTRACT_RATIO = 4
"""An extraction covers all documents read so far, so the interval between extractions grows with its cost."""


class ReviewWorker:
    """Keeps `suggestions` up to date with a review's snapshots. No user action waits for it.

    A refit uses the latest features at once. If the labels have changed the data that the encoders are
    fitted on, the features are extracted again and a second refit follows, which then equals `train`.

    Args:
        pretrained_classes: The classes of the run that the review started from.
        on_change: Called after every change of state.

    Attributes:
        infos: The documents that have been read, by id.
        errors: The error message of every unreadable document, by id.
        failure: The error that stopped a thread, if any.
    """

    def __init__(
        self,
        snapshot: ReviewSnapshot,
        model: ReviewModel,
        pretrained_classes: Collection[str],
        on_change: Callable[[], None],
    ) -> None:
        self.infos: dict[str, DocumentInfo] = {}
        self.errors: dict[str, str] = {}
        self.suggestions = SuggestionSnapshot()
        self.failure: str | None = None
        self._snapshot, self._model, self._on_change = snapshot, model, on_change
        self._pretrained_classes = pretrained_classes
        self._features: ReviewFeatures | None = None
        self._fit_inputs: tuple[ReviewFeatures | None, ReviewSnapshot] = None, snapshot
        self._plan: TrainingPlan | None = None
        self._last_fit_error: str | None = None
        self._outdated_features: ReviewFeatures | None = None
        self._is_extracting = self._is_paused = self._is_stopped = False
        self._condition, self._fit_lock = threading.Condition(), threading.Lock()
        loops = self._run_extraction_loop, self._run_fit_loop
        self._threads = [threading.Thread(target=self._capture_failure, args=(loop,)) for loop in loops]
        for thread in self._threads:
            thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether `suggestions` does not yet reflect every action and document."""
        with self._condition:
            has_work = self._is_extracting or self._needs_fit() or self._needs_extraction()
            return has_work and not self.failure

    def get_unusable_ids(self) -> set[str]:
        """Return the ids of the blank and unreadable documents."""
        return {*self.errors.copy(), *(key for key, info in self.infos.copy().items() if info.is_blank)}

    def set_snapshot(self, snapshot: ReviewSnapshot) -> None:
        self._snapshot = snapshot
        self._notify_change()

    def set_paused(self, is_paused: bool) -> None:
        """Suspend or resume both threads. Suspending waits for the current fit and extraction."""
        self._is_paused = is_paused
        self._notify_change()
        if is_paused:
            with self._fit_lock:
                self._wait_until(lambda: not self._is_extracting or self.failure)

    def stop_threads(self) -> None:
        self._is_stopped = True
        self._notify_change()
        for thread in self._threads:
            thread.join()

    def _notify_change(self) -> None:
        with self._condition:
            self._condition.notify_all()
        self._on_change()

    def _capture_failure(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self.failure = str(error) if isinstance(error, FusekitError) else repr(error)
            logger.error("%s", self.failure)
            self._notify_change()

    def _wait_until(self, predicate: Callable[[], object]) -> bool:
        """Block until `predicate` is true. Return `False` if the worker was stopped instead."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_stopped or predicate())
            return not self._is_stopped

    def _is_cancelled(self) -> bool:
        return self._is_stopped or self._is_paused

    def _list_unread(self) -> list[ReviewDocument]:
        documents = self._snapshot.documents.items()
        return [document for key, document in documents if key not in self.infos and key not in self.errors]

    def _needs_extraction(self) -> bool:
        is_missing = self._features is None and not self.infos.keys().isdisjoint(self._snapshot.documents)
        is_outdated = self._features is not None and self._features is self._outdated_features
        return is_missing or is_outdated or bool(self._list_unread())

    def _needs_fit(self) -> bool:
        features, snapshot = self._fit_inputs
        return self._features is not None and (
            features is not self._features or snapshot is not self._snapshot
        )

    def _run_extraction_loop(self) -> None:
        extraction_seconds = 0.0
        while self._wait_until(lambda: not self._is_paused and self._needs_extraction()):
            self._is_extracting = True
            has_new_documents = bool(self._list_unread())
            self._read_documents(max(MIN_READ_SECONDS, READ_TO_EXTRACT_RATIO * extraction_seconds))
            # The plan lists file paths, so it must come from the latest snapshot.
            self._wait_until(lambda: self._is_paused or self.failure or not self._needs_fit())
            if not self._is_cancelled() and (has_new_documents or self._needs_extraction()):
                start = time.monotonic()
                self._extract_features(self._snapshot)
                extraction_seconds = time.monotonic() - start
            with self._condition:
                self._is_extracting = False
            self._notify_change()

    def _read_documents(self, seconds: float) -> None:
        """Read unread documents for about `seconds`: the reviewed ones first, then in sampling order."""
        if not (unread := sorted(self._list_unread(), key=lambda document: not document.is_reviewed)):
            return
        results = self._model.read_records([document.record for document in unread])
        deadline = time.monotonic() + seconds
        for document, result in zip(unread, results, strict=True):
            current = self._snapshot.documents.get(document.id)
            with self._condition:
                if not isinstance(result, InputError):
                    self.infos[document.id] = result
                elif current and current.record.id == document.record.id:  # A moved file is read again.
                    self.errors[document.id] = str(result)
            self._notify_change()
            if self._is_cancelled() or (
                time.monotonic() > deadline and len(self.infos) >= MIN_INITIAL_DOCUMENTS
            ):
                return

    def _extract_features(self, snapshot: ReviewSnapshot) -> None:
        try:
            features = self._model.extract_features(
                snapshot, self.infos.copy(), self._plan, self._is_cancelled
            )
        except (FusekitError, OSError) as error:
            if snapshot is not self._snapshot or self._list_unread():
                return  # An action moved a file, or a branch has no input yet. The loop retries.
            if self._features is None:
                raise
            self._log_fit_error(error)
            self._outdated_features = None
            return
        unreadable = features.extracted.unreadable if features and features.extracted else frozenset()
        if features is None or (unreadable and snapshot is not self._snapshot):
            return
        with self._condition:
            for key in [key for key, info in self.infos.items() if info.sample.identity in unreadable]:
                self.errors[key] = "the file was changed or removed during the review"
                del self.infos[key]
            self._features = features

    def _run_fit_loop(self) -> None:
        while self._wait_until(lambda: not self._is_paused and self._needs_fit()):
            assert self._features is not None
            with self._fit_lock:
                if not self._is_paused:
                    self._refit_model(self._features, self._snapshot)
            self._notify_change()

    def _refit_model(self, features: ReviewFeatures, snapshot: ReviewSnapshot) -> None:
        infos, unusable_ids = self.infos.copy(), self.get_unusable_ids()
        try:
            plan = self._model.create_plan(snapshot, infos, unusable_ids)
            predictions = self._model.predict_documents(snapshot, infos, plan, features)
        except (FusekitError, OSError) as error:
            if snapshot is not self._snapshot:
                return  # An action moved a file while it was listed. The loop retries.
            self._log_fit_error(error)
            plan, predictions = None, self._model.predict_documents(snapshot, infos, None, features)
        self.suggestions = build_suggestions(
            snapshot, features.embeddings, predictions, unusable_ids, self._pretrained_classes
        )
        is_outdated = needs_extraction(features, snapshot, infos, plan)
        with self._condition:
            self._plan, self._fit_inputs = plan, (features, snapshot)
            self._outdated_features = features if is_outdated else None

    def _log_fit_error(self, error: Exception) -> None:
        """Log `error` unless it repeats. The threads continue, because the next action may resolve it."""
        if str(error) != self._last_fit_error:
            self._last_fit_error = str(error)
            logger.warning("Cannot fit a model to the current labels: %s", self._last_fit_error)
