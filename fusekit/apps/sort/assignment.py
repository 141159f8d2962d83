"""Assign documents to classes in one transaction: copy those in the inbox, and move those that are filed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusekit.apps.sort.documents import FiledDocument, list_documents
from fusekit.apps.sort.image_matching import compute_fingerprints
from fusekit.apps.sort.inbox import Inbox, InboxFile, resolve_parent
from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, UNSURE_DIRECTORY, list_companion_paths
from fusekit.apps.sort.store import DocumentStore
from fusekit.apps.sort.transaction import Transaction
from fusekit.core.errors import InputError
from fusekit.core.options import create

type EntryFields = dict[str, Any]


class ClassAssigner:
    """Stages class assignments in `store`, whose lock must be held."""

    def __init__(self, store: DocumentStore, inbox: Inbox) -> None:
        self._store, self._index, self._inbox = store, store.index, inbox

    def commit_assignments(self, kind: str, assignments: Mapping[Path, EntryFields], **fields: Any) -> None:
        """File the keys of `assignments` with those `SortEntry` fields, as an `Action` with `fields`."""
        directories, created = self.plan_directories(
            updates["label"] for updates in assignments.values() if updates["label"]
        )
        filed, unfiled = self.locate_documents(assignments)
        with self._store.begin_transaction() as transaction:
            for document, updates in filed.items():
                # A confident class does not resolve an uncertain boundary.
                is_doubtful = document.entry and document.entry.doubtful_pages
                if updates["by"] == "person" or (document.labeller == "model" and not is_doubtful):
                    entry = self.move_document(transaction, document, directories[updates["label"]])
                    transaction.add_entry(_update_entry(entry, updates))
            for files, updates in unfiled.items():
                entry = self._copy_document(transaction, files, directories[updates["label"]])
                transaction.add_entry(_update_entry(entry, updates))
            transaction.commit_action(kind, classes=created, **fields)

    def get_class_directories(self) -> dict[str, str]:
        """Map the labels of the existing classes to their directories, in order of creation."""
        indices = {name: index for index, name in enumerate(self._store.journal.labels)}
        names = sorted(self._index.list_directories(), key=lambda name: indices.get(name, -1))
        return {label: name for name in names if (label := self._index.get_label(name))}

    def plan_directories(self, labels: Iterable[str]) -> tuple[dict[str | None, str], dict[str, str]]:
        """Return the directory of every label (`None` is `unsure`), and the label of every new directory."""
        existing = self.get_class_directories()
        new_labels = sorted(set(labels) - existing.keys())
        directories: dict[str | None, str] = {None: UNSURE_DIRECTORY}
        directories.update((self._store.assign_directories([*existing, *new_labels]) | existing).items())
        return directories, {directories[label]: label for label in new_labels}

    def locate_documents(
        self, assignments: Mapping[Path, EntryFields]
    ) -> tuple[dict[FiledDocument, EntryFields], dict[tuple[InboxFile, ...], EntryFields]]:
        """Partition `assignments` into the filed documents and the inbox files that must be copied."""
        store, index, filed, unfiled = self._store, self._index, {}, {}
        for given_path, updates in assignments.items():
            path = resolve_parent(Path(given_path))
            if path.is_relative_to(store.root) and store.get_relative_path(path) in index.paths:
                filed[store.get_relative_path(path)] = updates
                continue
            files = self._hash_inbox_files(path)
            entry = store.journal.find_entry(files[0].digest, [str(path.resolve())])
            if copy := entry and (index.find_copy(entry) or index.find_edited_copy(entry, verified=False)):
                if copy.startswith(ORIGINALS_DIRECTORY) and updates["by"] == "person":
                    raise InputError(f"{path} has been cut into parts. Label those instead.")
                filed[copy] = updates
            else:
                unfiled[files] = updates
        paths = {name for path in filed for name in list_companion_paths(path)} & index.paths
        documents = list_documents(index, paths)
        return {
            document: filed[document.relative_path]
            for document in documents
            if document.relative_path in filed
        }, unfiled

    def _hash_inbox_files(self, path: Path) -> tuple[InboxFile, ...]:
        if not path.is_file():
            raise InputError(f"{path} is no longer there. It may have been moved meanwhile.")
        [record] = create("sources", "folder", path=path, labelled=False).load().records
        if record.error:
            raise InputError(f"{path}: {record.error}")
        return tuple(self._inbox.hash_files(record))

    def _copy_document(
        self, transaction: Transaction, files: tuple[InboxFile, ...], directory: str
    ) -> SortEntry:
        file, *texts = files
        names = self._store.names.allocate(file.path.name, texts[0].path.name if texts else None)
        for inbox_file, name in zip(files, names, strict=False):
            transaction.copy_file(inbox_file, f"{directory}/{name}")
        return replace(self._inbox.build_entry(file).at(directory, *names), **compute_fingerprints(file.path))

    def move_document(self, transaction: Transaction, document: FiledDocument, directory: str) -> SortEntry:
        """Stage the move of `document` and its sidecar to `directory`, and return its updated entry."""
        old = document.build_entry()
        if old.folder == directory:
            return old
        new = old.at(directory, old.to.partition("/")[2], old.text and old.text.partition("/")[2])
        if not self._index.paths.isdisjoint(list_companion_paths(new.to)):
            names = self._store.names.allocate(Path(old.to).name, old.text and Path(old.text).name)
            new = old.at(directory, *names)
        transaction.move_file(old.to, new.to)
        if old.text and new.text:
            transaction.move_file(old.text, new.text)
        return new


def _update_entry(entry: SortEntry, updates: EntryFields) -> SortEntry:
    count = entry.confirmations if entry.label == updates["label"] else 0
    return replace(entry, **updates, confirmations=count + 1 if updates["by"] == "person" else 0)
