"""A review in progress. Its only persistent state is the sorted directory and the sort log."""

import logging
import threading
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from fusekit.apps.review import quality
from fusekit.apps.review.documents import DocumentIndex, ReviewDocument, ReviewSnapshot
from fusekit.apps.review.finalization import ReviewFinalizer
from fusekit.apps.review.model import ReviewModel
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.worker import ReviewWorker
from fusekit.apps.sort.label_store import LabelStore
from fusekit.apps.sort.naming import fold_name
from fusekit.apps.sort.retraining import SortHistory
from fusekit.apps.sort.stacks import list_part_pages
from fusekit.apps.sort.store import resolve_directories
from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.data.reader import IMAGE, TEXT, WORDS
from fusekit.inference.classifier import Classifier, load

logger = logging.getLogger(__name__)


class ReviewSession:
    """Applies a user's actions to the sorted directory, and refits a model in the background. Thread-safe.

    Attributes:
        snapshot: The documents and classes after the last action.
        version: Changes with every change of the state that the page displays.
        finalization_status: Empty, or the `step`, `result` or `error` of the last finalisation.
    """

    def __init__(self, inbox: Path, output_directory: Path, options: ReviewOptions) -> None:
        self._inbox, self._root = resolve_directories(inbox, output_directory)
        self.options = options
        options.validate_options()
        self._classifier = classifier = self._load_classifier()
        self._index = DocumentIndex(self._inbox, self._root, classifier.run.manifest if classifier else None)
        for note in self._index.dataset.notes:
            logger.info("%s", note)
        if not (self._index.dataset.records or any(self._root.glob("*/*"))):
            raise FusekitError(f"{inbox} holds no documents. Pass a directory of scans.")
        self._store = LabelStore(self._root, self._inbox, classifier.run.directory if classifier else None)
        self.finalization_status: dict[str, Any] = {}
        self._finalization_thread: threading.Thread | None = None
        # Versions start at the current time, so an open page never sees one repeated after a server restart.
        self._lock, self._versions = threading.RLock(), count(time.time_ns() // 1000)
        self._increment_version()
        self.snapshot = self._read_snapshot()
        model = ReviewModel(self.snapshot, options, classifier)
        record_ids = {record.id for record in self._index.dataset.records}
        self._finalizer = ReviewFinalizer(
            model, self._store, options, classifier, record_ids, lambda step: self._set_status({"step": step})
        )
        self.worker = ReviewWorker(
            self.snapshot, model, classifier.labels if classifier else (), self._increment_version
        )

    def _load_classifier(self) -> Classifier | None:
        """Load `options.run` or, with no run and no config, the run that last sorted the directory."""
        directory = self.options.run
        if directory is None and self.options.config is None:
            directory = next((run.directory for run in SortHistory([self._root]).list_runs()), None)
        if directory is None:
            return None
        classifier = load(directory, cache=True, allow_remote=self.options.allow_remote)
        if not classifier.task.single_label or classifier.config.task.kind == "split":
            raise FusekitError(
                f'{directory} has task.kind="{classifier.config.task.kind}", and review assigns one class. '
                "Pass a classification run as --run, or pass --config."
            )
        if columns := set(classifier.run.manifest.inputs) - {IMAGE, TEXT, WORDS}:
            raise FusekitError(
                f"{directory} reads the table columns {first_few(sorted(columns))}, which a directory lacks. "
                "Pass a run that was trained on documents only as --run, or pass --config."
            )
        logger.info("Starting from %s.", directory)
        return classifier

    def close(self) -> None:
        self.worker.stop_threads()
        if self._finalization_thread and self._finalization_thread.is_alive():
            logger.info("Waiting for the review to be finished.")
            self._finalization_thread.join()

    def _increment_version(self) -> None:
        self.version = next(self._versions)

    def _read_snapshot(self) -> ReviewSnapshot:
        self._store_version = self._store.get_version()
        run_labels = self._classifier.labels if self._classifier else ()
        renames, stored_classes = self._store.get_class_renames(run_labels), self._store.list_classes()
        spellings = {fold_name(name): name for name in stored_classes}
        # Initial classes may have no directory yet. They come first, so that their number keys are stable.
        initial_classes = [renames.get(name, name) for name in [*run_labels, *self.options.classes]]
        classes = [
            *(spellings.setdefault(fold_name(name), name) for name in initial_classes),
            *stored_classes,
        ]
        actions = self._store.list_actions()
        return ReviewSnapshot(
            inbox=self._inbox,
            root=self._root,
            documents=self._index.merge_documents(self._store.list_documents()),
            classes=list(dict.fromkeys(classes)),
            class_renames=renames,
            last_action=actions[-1] if actions else None,
            logged_sample=frozenset(sha256 for action in actions for sha256 in action.sample),
        )

    def _refresh_snapshot(self) -> None:
        with self._lock:
            self.snapshot = self._read_snapshot()
            self.worker.set_snapshot(self.snapshot)

    def load_external_changes(self) -> None:
        """Refresh `snapshot` if another process, such as `sort --watch`, has changed the sorted directory."""
        with self._lock:
            if self._store.get_version() != self._store_version:
                self._refresh_snapshot()

    @contextmanager
    def _begin_action(self) -> Iterator[None]:
        with self._lock:
            if "step" in self.finalization_status:
                raise FusekitError("the review is being finished. Wait for that to end.")
            self.load_external_changes()
            try:
                yield
            finally:
                self._refresh_snapshot()

    def get_document(self, document_id: str) -> ReviewDocument:
        if document := self.snapshot.documents.get(document_id):
            return document
        raise FusekitError("that document is no longer there. It may have been moved or joined meanwhile.")

    def label_documents(
        self,
        expected_decisions: Mapping[str, str | None],
        label: str | None,
        deselected_ids: Iterable[str] = (),
    ) -> None:
        """Assign `label` to documents, or set them aside if it is `None`.

        Args:
            expected_decisions: By document id, the `decision` that the client saw. A mismatch is a conflict.
            deselected_ids: The documents of the same group that the user excluded from `label`.
        """
        with self._begin_action():
            documents = [self.get_document(key) for key in expected_decisions]
            label = label and self._resolve_class_name(label)
            conflicts = [
                document.name
                for document in documents
                if document.decision not in (expected_decisions[document.id], label or "")
            ]
            if conflicts:
                raise FusekitError(
                    f"nothing was changed, as {first_few(conflicts)} was just labelled elsewhere."
                )
            deselected = filter(None, map(self.snapshot.documents.get, deselected_ids))
            self._store.assign_labels(
                {document.path: label for document in documents},
                unticked={document.sha256: label for document in deselected if label and document.sha256},
                sample=self._list_new_sample_hashes(expected_decisions),
            )

    def _list_new_sample_hashes(self, labelled_ids: Container[str]) -> list[str]:
        """Return the unlogged content hashes of the random sample, once `labelled_ids` are reviewed too."""
        ordered = list(
            quality.iter_sample_order(self.snapshot.documents.values(), self.worker.get_unusable_ids())
        )
        sample = list(
            takewhile(lambda document: document.is_reviewed or document.id in labelled_ids, ordered)
        )
        if len(sample) < min(len(ordered), quality.MIN_SAMPLE_SIZE):
            return []  # A shorter prefix may have been labelled through groups, which is biased.
        hashes = (document.sha256 for document in sample)
        return [sha256 for sha256 in hashes if sha256 and sha256 not in self.snapshot.logged_sample]

    def add_class(self, label: str) -> None:
        with self._begin_action():
            if (name := self._resolve_class_name(label)) in self.snapshot.classes:
                raise FusekitError(f'there is a class "{name}" already.')
            self._store.add_class(label)

    def rename_class(self, old: str, new: str) -> None:
        """Rename the class `old` to `new`, merging the two if `new` exists."""
        with self._begin_action():
            if old in self.snapshot.classes and old not in self._store.list_classes():
                self._store.add_class(old)
            is_case_change = fold_name(new.strip()) == fold_name(old)
            self._store.rename_class(old, new if is_case_change else self._resolve_class_name(new))

    def join_parts(self, first_id: str, second_id: str) -> None:
        with self._begin_action():
            self._store.join_parts(self.get_document(first_id).path, self.get_document(second_id).path)

    def cut_document(self, document_id: str, page_number: int) -> None:
        """Cut a filed document before its 1-based `page_number`."""
        with self._begin_action():
            self._store.cut_document(*self._locate_stack_page(document_id, page_number))

    def confirm_boundary(self, document_id: str, page_number: int) -> None:
        """Mark the uncertain boundary before the 1-based `page_number` as correct."""
        with self._begin_action():
            self._store.confirm_boundary(*self._locate_stack_page(document_id, page_number))

    def _locate_stack_page(self, document_id: str, page_number: int) -> tuple[Path, int]:
        """Return a document's path, and its 1-based `page_number` converted to a page number of its stack."""
        document = self.get_document(document_id)
        if not (document.entry and document.entry.original):
            return document.path, page_number
        stack_pages = list_part_pages(document.entry)
        if not 1 <= page_number <= len(stack_pages):
            raise FusekitError(
                f"{document.name} was filed with {len(stack_pages)} pages, and has no page {page_number}."
            )
        return document.path, stack_pages[page_number - 1]

    def undo_action(self, action_id: str) -> None:
        with self._begin_action():
            if not self.snapshot.last_action or self.snapshot.last_action.id != action_id:
                raise FusekitError("that is no longer the last action, so it was not undone.")
            self._store.undo_action(action_id)
            self.finalization_status = {}

    def _resolve_class_name(self, label: str) -> str:
        """Return the existing class that matches `label` case-insensitively, or else `label`."""
        key = fold_name(label.strip())
        return next((name for name in self.snapshot.classes if fold_name(name) == key), label)

    def start_finalization(self) -> None:
        """Start `ReviewFinalizer` in a thread, which reports through `finalization_status`."""
        with self._begin_action():
            self._set_status({"step": "Training"})
            self._finalization_thread = threading.Thread(target=self._run_finalization)
            self._finalization_thread.start()

    def _run_finalization(self) -> None:
        self.worker.set_paused(True)
        status: dict[str, Any]
        try:
            status = {
                "result": self._finalizer.finalize_review(self.snapshot, self.worker.get_unusable_ids())
            }
        except Exception as error:
            status = {"error": str(error) if isinstance(error, FusekitError | OSError) else repr(error)}
            logger.error("%s", status["error"])
        try:
            self._refresh_snapshot()
        finally:
            self._set_status(status)
            self.worker.set_paused(False)

    def _set_status(self, status: dict[str, Any]) -> None:
        self.finalization_status = status
        self._increment_version()
