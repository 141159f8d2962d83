"""The operations of a review on a sorted directory. They are logged in the same journal as a sort's."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusekit.apps.sort.assignment import ClassAssigner, EntryFields
from fusekit.apps.sort.documents import FiledDocument, list_documents
from fusekit.apps.sort.inbox import Inbox
from fusekit.apps.sort.journal import Action, SortEntry, build_prediction_fields
from fusekit.apps.sort.naming import UNSURE_DIRECTORY, fold_name, get_top_directory, normalize_name
from fusekit.apps.sort.resegmentation import stage_cut, stage_join
from fusekit.apps.sort.stacks import list_parts
from fusekit.apps.sort.store import DocumentStore
from fusekit.core.errors import FusekitError, InputError, format_suggestion
from fusekit.inference.prediction import Prediction


class LabelStore:
    """Lists and labels filed documents, safely for concurrent threads, processes and sorts.

    Every mutating method commits one durable, atomic `Action` that `undo_action` can revert. Error
    messages appear on the review page.

    Args:
        root: The sorted directory, which is created if absent.
        inbox: The directory of the unfiled documents.
        run: The run that the review uses. Training on `root` builds on it.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        inbox: str | os.PathLike[str],
        run: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root, source = Path(root).resolve(), Path(inbox).resolve()
        self._run = str(Path(run).resolve()) if run else None
        self._store = DocumentStore(self.root, None if source == self.root / UNSURE_DIRECTORY else source)
        self._store.create_root()
        self._journal, self._index = self._store.journal, self._store.index
        self._assigner = ClassAssigner(self._store, Inbox(source))
        self._mutex = threading.RLock()

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        try:
            with self._mutex, self._store.acquire_lock():
                self._store.refresh()
                yield
        except OSError as error:
            path = error.filename2 or error.filename or self.root
            raise FusekitError(f"{path}: {error.strerror}.") from error

    def list_documents(self) -> list[FiledDocument]:
        with self._acquire_lock():
            return list_documents(self._index, self._index.paths)

    def get_version(self) -> tuple[int, ...]:
        """Return a value that changes with the log or a class directory. No lock is acquired."""
        paths = [self._journal.path, *(self.root / name for name in self._index.list_directories())]
        with suppress(OSError):
            return tuple(
                value for status in map(Path.stat, paths) for value in (status.st_mtime_ns, status.st_size)
            )
        return ()

    def list_classes(self) -> list[str]:
        """Return the labels, including those of empty classes, in order of creation."""
        with self._acquire_lock():
            return list(self._assigner.get_class_directories())

    def list_actions(self) -> list[Action]:
        """Return the actions that can be undone, oldest first."""
        with self._acquire_lock():
            return self._list_undoable_actions()

    def get_class_renames(self, run_labels: Iterable[str] = ()) -> dict[str, str]:
        """Map renamed labels to their current names. `run_labels` disambiguates a label that was reused."""
        with self._acquire_lock():
            renames = self._journal.class_renames | self._journal.resolve_labels(run_labels)
            return {old: new for old, new in renames.items() if old != new}

    def assign_labels(self, labels: Mapping[Path, str | None], **fields: Any) -> None:
        """File inbox or filed documents under a person's `labels`, where `None` means `unsure`.

        A document that already has its label is confirmed. `fields` are further fields of the `Action`.
        """
        with self._acquire_lock():
            names = {name: self._normalize_label(name) for name in set(labels.values()) if name is not None}
            updates: EntryFields = {"by": "person", "run": self._run, "doubtful_pages": ()}
            assignments = {path: updates | {"label": names.get(name or "")} for path, name in labels.items()}
            self._assigner.commit_assignments("place", assignments, **fields)

    def file_predictions(self, predictions: Iterable[Prediction], run: str | os.PathLike[str]) -> None:
        """File documents according to the `predictions` of `run`, except those that a person labelled."""
        with self._acquire_lock():
            predictions = [prediction for prediction in predictions if not prediction.error]
            labels = {label for prediction in predictions for label in prediction.get("probabilities") or ()}
            renames = self._journal.class_renames | self._journal.resolve_labels(labels)
            assignments = {
                Path(prediction.path): build_prediction_fields(prediction, Path(run), renames)
                for prediction in predictions
            }
            self._assigner.commit_assignments("refile", assignments)

    def add_class(self, label: str) -> None:
        """Create an empty class directory for `label`."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            _, created = self._assigner.plan_directories([self._normalize_label(label)])
            transaction.commit_action("add", classes=created)

    def rename_class(self, old: str, new: str) -> None:
        """Rename the class `old`, or merge it into `new` if that exists. Every file retains its labeller."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            classes = self._assigner.get_class_directories()
            if old not in classes:
                raise FusekitError(f'there is no class "{old}". {format_suggestion(old, classes)}')
            new = self._normalize_label(new, ignored=old)
            if fold_name(new) == fold_name(old):  # A case-insensitive file system has one directory for both.
                directory, created, emptied = classes[old], {classes[old]: new}, {}
            else:
                directories, created = self._assigner.plan_directories([new])
                directory, emptied = directories[new], {classes[old]: old}
            paths = [path for path in self._index.paths if get_top_directory(path) == classes[old]]
            for document in list_documents(self._index, paths):
                entry = self._assigner.move_document(transaction, document, directory)
                updates: EntryFields = {"by": "person" if document.labeller == "person" else "model"}
                transaction.add_entry(replace(entry, label=new, run=None, **updates))
            renamed = {old: new} if new != old else {}
            transaction.commit_action("rename", classes=created, emptied=emptied, renamed=renamed)

    def join_parts(self, first: Path, second: Path) -> None:
        """Join the adjacent parts `first` and `second` of a stack into one document in `unsure`."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            stage_join(self._store, transaction, list(map(self._get_filed_entry, (first, second))))
            transaction.commit_action("join")

    def cut_document(self, path: Path, page: int) -> None:
        """Cut the document at `path` before `page`, numbered as in its stack, into two parts in `unsure`."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            stage_cut(self._store, transaction, self._get_filed_entry(path), page)
            transaction.commit_action("cut")

    def confirm_boundary(self, path: Path, page: int) -> None:
        """Remove `page` from the `doubtful_pages` of all parts in the stack of `path`. No file is moved."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            entry = self._get_filed_entry(path)
            if not entry.original or page not in entry.doubtful_pages:
                raise InputError(f"page {page} of {entry.to} is not in doubt.")
            for part in list_parts(self._store, entry.original):
                if page in part.doubtful_pages:
                    remaining = tuple(number for number in part.doubtful_pages if number != page)
                    # The logged path is retained, because it is the evidence of a manual move.
                    logged = self._index.match_entry(part.to)[0] or part
                    transaction.add_entry(replace(logged, doubtful_pages=remaining, run=None))
            transaction.commit_action("keep")

    def undo_action(self, action_id: str | None = None) -> None:
        """Revert the action `action_id`, by default the most recent one."""
        with self._acquire_lock(), self._store.begin_transaction() as transaction:
            matches = [action for action in self._list_undoable_actions() if action_id in (None, action.id)]
            if not matches:
                raise FusekitError("that was undone already." if action_id else "there is nothing to undo.")
            transaction.commit_undo(matches[-1])

    def _list_undoable_actions(self) -> list[Action]:
        return [action for action in self._journal.actions.values() if action.kind not in ("undo", "split")]

    def _get_filed_entry(self, path: Path) -> SortEntry:
        filed, _ = self._assigner.locate_documents({path: {"by": "person"}})
        if not filed:
            raise InputError(f"{path} is not filed. Give it a class first.")
        return next(iter(filed)).build_entry()

    def _normalize_label(self, label: str, ignored: str | None = None) -> str:
        """Return the existing spelling of `label`. Training rejects classes that differ only in case."""
        if not (label := normalize_name(label).strip()):
            raise FusekitError("a class needs a name. Type one.")
        labels = self._assigner.get_class_directories()
        return next(
            (name for name in labels if name != ignored and fold_name(name) == fold_name(label)), label
        )
