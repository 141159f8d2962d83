"""File the documents of an inbox idempotently, so that a sort can be repeated after a crash."""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from fusekit.apps.sort.content_index import is_in_logged_directory
from fusekit.apps.sort.filing import Filing
from fusekit.apps.sort.fingerprints import get_digest
from fusekit.apps.sort.growth import is_continuation
from fusekit.apps.sort.held_files import HeldFiles
from fusekit.apps.sort.image_matching import compute_fingerprints
from fusekit.apps.sort.inbox import Inbox, InboxFile, group_by_file
from fusekit.apps.sort.inbox_listing import load_inbox
from fusekit.apps.sort.journal import SortEntry, build_prediction_fields
from fusekit.apps.sort.naming import (
    ORIGINALS_DIRECTORY,
    REPLACED_DIRECTORY,
    UNSURE_DIRECTORY,
    get_top_directory,
)
from fusekit.apps.sort.predictor import SortPredictor
from fusekit.apps.sort.stacks import copy_page_range, file_stack, has_parts
from fusekit.apps.sort.store import DocumentStore, resolve_directories
from fusekit.core.errors import InputError
from fusekit.core.records import Dataset, Record
from fusekit.inference.prediction import Part

DISK_FULL_ERRORS = {errno.ENOSPC, errno.EDQUOT}
OUTAGE_ERRORS = {errno.EROFS, errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ETIMEDOUT}


@dataclass
class _InboxDocument:
    """One inbox file and all links to it.

    Attributes:
        records: One record per path, the real path first.
        move: Whether to remove it from the inbox after filing.
        files: Per record, the document and then its sidecar.
        origins: The paths relative to the inbox, and then the resolved absolute path.
        previous: The entry, with current paths, of a shorter filed version that the file will replace.
    """

    records: list[Record]
    move: bool
    files: list[list[InboxFile]] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    previous: SortEntry | None = None

    @property
    def file(self) -> InboxFile:
        return self.files[0][0]


class Sorter:
    """Commits a copy of a document, and then removes it from the inbox if `move` is set.

    After a crash between these steps, the next sort finds the document in the inbox and completes them.
    The store is locked per document, and not during inference.
    """

    def __init__(
        self, inbox: str | os.PathLike[str], to: str | os.PathLike[str], *, move: bool, dry_run: bool = False
    ) -> None:
        source, root = resolve_directories(inbox, to)
        self.inbox, self.store = Inbox(source), DocumentStore(root, source, dry_run=dry_run)
        self.move, self._dry_run, self._display_root = move, dry_run, inbox
        self._index, self._journal = self.store.index, self.store.journal
        self._held_files = HeldFiles(source, self.store)

    def list_pending(self, predictor: SortPredictor) -> Dataset:
        """List the inbox. The inputs of `predictor` determine which text files are documents."""
        if not self._dry_run:
            self.inbox.recover_hidden_files()
        dataset = load_inbox(self.inbox.root, predictor.classifier.run.manifest)
        dataset.records = [record for record in dataset.records if self._is_pending(Path(record.id))]
        if not (dataset.records or dataset.notes or self._dry_run):
            self._held_files.discard_orphans()
        return dataset

    def _is_pending(self, path: Path) -> bool:
        """Return whether `path` is not a filed document. Either directory may be nested in the other."""
        resolved, inbox, root = Path(os.path.realpath(path)), self.inbox.root, self.store.root
        is_in_nested_inbox = inbox.is_relative_to(root) and resolved.is_relative_to(inbox)
        return is_in_nested_inbox or not resolved.is_relative_to(root)

    def file_records(
        self,
        records: list[Record],
        predictor: SortPredictor,
        held_ids: Collection[str] = (),
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> Iterator[Filing]:
        """File `records` until `is_stopped()`. Those in `held_ids` remain in the inbox, even with `move`."""
        with suppress(OSError), self.store.acquire_lock():  # The error recurs, and is reported, per document.
            self.store.refresh()
            self._held_files.find_orphans()
        unfiled = []
        for group in group_by_file(records):
            document = _InboxDocument(group, self.move and not any(record.id in held_ids for record in group))
            if filings := self._run_step(document, self._prepare_document):
                yield from filings
            else:
                unfiled.append(document)
        predictions = predictor.predict_parts([document.records[0] for document in unfiled])
        for parts, document in zip(predictions, unfiled, strict=True):
            yield from self._run_step(document, partial(self._file_parts, parts=parts, predictor=predictor))
            if is_stopped():
                return
        self.inbox.report_retained_files()

    def get_display_path(self, record: Record) -> str:
        """Return the `Filing.path` of `record`."""
        return str(Path(self._display_root, Path(record.id).relative_to(self.inbox.root)))

    def _run_step(
        self, document: _InboxDocument, step: Callable[[_InboxDocument], list[Filing]]
    ) -> list[Filing]:
        """Run `step` under the lock, and return its filings or its error for all paths of `document`."""
        path, *link_paths = map(self.get_display_path, document.records)
        try:
            with self.store.acquire_lock():
                filings = [replace(filing, path=path) for filing in step(document)]
        except InputError as error:
            filings = [Filing(path, error=str(error))]
        except OSError as error:
            is_full = error.errno in DISK_FULL_ERRORS
            location = self.store.root if is_full else error.filename2 or error.filename or path
            temporary = is_full or error.errno in OUTAGE_ERRORS or self.store.is_unmounted()
            filings = [Filing(path, error=f"{location}: {error.strerror}", temporary=temporary)]
        return filings + [
            Filing(link_path, first.to, error=first.error, earlier=not first.error, temporary=first.temporary)
            for first in filings[:1]
            for link_path in link_paths
        ]

    def _prepare_document(self, document: _InboxDocument) -> list[Filing]:
        """Hash the files, and complete an earlier filing. Return `[]` if a prediction is required."""
        for record in document.records:
            if record.error:
                raise InputError(record.error)
            document.files.append(self.inbox.hash_files(record))
        names = (Path(record.id).relative_to(self.inbox.root).as_posix() for record in document.records)
        document.origins = [*names, str(document.file.path.resolve())]
        filings = self._resume_filing(document)
        if not (filings or self._dry_run):
            self.store.check_free_space(document.file.path.stat().st_size)
        return filings

    def _resume_filing(self, document: _InboxDocument) -> list[Filing]:
        """Complete the filing of `document` if it is already filed. Otherwise set its `previous`."""
        file, index, document.previous = document.file, self._index, None
        current = self._get_current_entry(file)
        # A confident class does not resolve an uncertain boundary.
        if current and (current.doubtful_pages or index.get_provenance(current.to).labeller == "person"):
            return [Filing("", current.to, earlier=True, doubtful_pages=current.doubtful_pages)]
        entry = self._journal.find_entry(file.digest, document.origins) or self._recover_entry(document)
        copy = entry and index.find_copy(replace(entry, size=file.path.stat().st_size))
        is_held = self.move and file in self._held_files
        if entry and entry.folder == ORIGINALS_DIRECTORY:
            # A stack counts as filed while any of its parts is, even if the retained stack was deleted.
            if not (is_held or has_parts(self.store, entry.to)):
                document.previous = self.store.relocate_entry(entry, entry.to) if copy == entry.to else None
                return []
            if not copy and entry.to in index.paths:  # It was edited before it was cut.
                return self._archive_original(document, entry, entry.to)
            copy = copy or self._copy_unlogged_file(file, entry.to)
        if not copy:
            document.previous = self._find_previous_version(document)
        if entry and not copy:
            edited_copy = None if document.previous else index.find_edited_copy(entry, verified=self.move)
            if edited_copy or is_held:
                return self._archive_original(document, entry, edited_copy)
        if not (entry and copy) or (self.store.root / copy).resolve() == file.path.resolve():
            return []
        self._complete_filing(document, copy, entry)
        return [Filing("", copy, earlier=True)]

    def _get_current_entry(self, file: InboxFile) -> SortEntry | None:
        """Return the entry that filed `file` in its directory, if the inbox is inside the store."""
        if not file.path.is_relative_to(self.store.root):
            return None
        entry = self._index.match_entry(path := self.store.get_relative_path(file.path))[0]
        return replace(entry, to=path) if entry and is_in_logged_directory(entry, path) else None

    def _recover_entry(self, document: _InboxDocument) -> SortEntry | None:
        """Return an entry for a filed document that was renamed in the inbox, or whose log line is lost."""
        file, journal, index = document.file, self._journal, self._index
        if entry := self._held_files.claim_orphan(file) or self._find_renamed_source(file):
            entry = replace(entry, action=None, source=document.origins[-1], name=document.origins[0])
            self.store.write_lines(entry)
            return entry if entry.sha256 == file.digest else None
        if file.digest in journal.by_digest or not (journal.list_damaged_lines() or index.unlogged_paths):
            return None
        path = index.find_copy(entry := self.inbox.build_entry(file))
        return replace(entry, to=path, folder=get_top_directory(path)) if path else None

    def _find_renamed_source(self, file: InboxFile) -> SortEntry | None:
        """Return the entry that copied `file` from another inbox path. With `move`, all sources are gone."""
        for entry in reversed([] if self.move else self._journal.by_digest.get(file.digest, [])):
            source, is_current = Path(entry.source), self._journal.latest[entry.to] is entry
            is_from_inbox = source.is_relative_to(self.inbox.root) and not entry.original
            if is_current and is_from_inbox and get_digest(source) != file.digest:
                return entry
        return None

    def _find_previous_version(self, document: _InboxDocument) -> SortEntry | None:
        history = self._journal.iterate_history(document.origins)
        entry = next((entry for entry in history if entry.sha256 != document.file.digest), None)
        copy = entry and self._index.find_copy(entry)
        if entry and copy and is_continuation(document.file.path, self.store.root / copy):
            return self.store.relocate_entry(entry, copy)
        return None

    def _archive_original(self, document: _InboxDocument, entry: SortEntry, copy: str | None) -> list[Filing]:
        """Complete a filing whose `copy` was edited or removed. With `move`, archive the inbox file."""
        path = entry.to
        if document.move and not self._dry_run:
            path = self._copy_unlogged_file(document.file)
            self._complete_filing(document, path, entry)
        return [Filing("", copy or path, earlier=True)]

    def _copy_unlogged_file(self, file: InboxFile, target: str = "", *, replaces: str | None = None) -> str:
        """Copy `file` to `target`, by default into `REPLACED_DIRECTORY`, and return the target."""
        if not self._dry_run:
            with self.store.begin_transaction() as transaction:
                target = target or f"{REPLACED_DIRECTORY}/{transaction.id}/{file.path.name}"
                transaction.copy_file(file, target, replaces=replaces)
                transaction.commit_filing()
        return target

    def _file_parts(
        self, document: _InboxDocument, parts: list[Part], predictor: SortPredictor
    ) -> list[Filing]:
        if error := parts[0].error:
            raise InputError(error + self._describe_possible_prefix(document))
        if filings := self._resume_filing(document):  # Another process may have filed it during inference.
            return filings
        for file in document.files[0]:
            self.inbox.check_closed(file.path)
        renames = self._journal.resolve_labels(predictor.classifier.labels)
        directories = self.store.assign_directories(list(renames.values()))
        stack, entries = self.inbox.build_entry(document.file), []
        for part in parts:
            fields = build_prediction_fields(part, predictor.classifier.run.directory, renames)
            directory = UNSURE_DIRECTORY if fields["label"] is None else directories[fields["label"]]
            entries.append(replace(stack, folder=directory, **fields))
        was_cut = document.previous and document.previous.folder == ORIGINALS_DIRECTORY
        if len(parts) == 1 and not (parts[0].separators or parts[0].doubtful_pages or was_cut):
            return [self._file_document(document, entries[0])]
        entries = list(map(copy_page_range, entries, parts))
        stack, entries = file_stack(self.store, document.files[0], stack, entries, document.previous)
        self._complete_filing(document, stack.to, stack)
        return list(map(Filing.of, entries))

    def _describe_possible_prefix(self, document: _InboxDocument) -> str:
        """Return a hint for an unreadable file that a scanner reopened after its first pages were moved."""
        entry = next(self._journal.iterate_history(document.origins), None)
        if not (document.move and entry) or document.previous:
            return ""
        return f" (It may be the remainder of {entry.to}, which was filed from the same path.)"

    def _file_document(self, document: _InboxDocument, entry: SortEntry) -> Filing:
        """File an uncut document in `entry.folder`, replacing its previous version if there is one."""
        (file, *texts), previous = document.files[0], document.previous
        if file.path.is_relative_to(self.store.root / entry.folder):
            return replace(Filing.of(entry), to=self.store.get_relative_path(file.path), earlier=True)
        if previous:
            names = PurePosixPath(previous.to).name, previous.text and PurePosixPath(previous.text).name
        else:
            names = self.store.names.allocate(file.path.name, texts[0].path.name if texts else None)
        fingerprints = {} if self._dry_run else compute_fingerprints(file.path)
        entry = replace(entry.at(entry.folder, *names), **fingerprints)
        filing, target, text_target = Filing.of(entry), entry.to, entry.text
        if (current := self._get_current_entry(file)) and current.original and current.sha256 == file.digest:
            entry = copy_page_range(replace(entry, original=current.original), current)
        if previous:
            provenance = self._index.get_provenance(previous.to)
            if provenance.labeller != "model" or get_top_directory(previous.to) == entry.folder:
                target = previous.to
                text_target = names[1] and str(PurePosixPath(target).with_name(names[1]))
            if provenance.labeller != "model":  # The logged paths remain the evidence of a manual move.
                logged = provenance.entry or previous
                entry = replace(logged, sha256=entry.sha256, size=entry.size, action=None, **fingerprints)
                entry = replace(entry, source=document.origins[-1], name=document.origins[0])
        if not self._dry_run:
            with self.store.begin_transaction() as transaction:
                transaction.copy_file(file, target, replaces=previous.to if previous else None)
                old_text = previous.text if previous else None
                if old_text and text_target and not texts:
                    transaction.move_file(old_text, text_target)
                elif text_target:
                    transaction.copy_file(texts[0], text_target, replaces=old_text)
                transaction.commit_filing(entry)
        self._complete_filing(document, target, entry)
        return replace(filing, to=target)

    def _complete_filing(self, document: _InboxDocument, copy: str, entry: SortEntry) -> None:
        """Add missing sidecars to the filed `copy`, and remove `document` from the inbox if it is moved."""
        if self._dry_run:
            return
        copies = {}
        for file, *texts in document.files:
            copies[file] = copy
            copies |= {text: self._file_text(text, copy, entry, exact=document.move) for text in texts}
        if document.move:
            self.inbox.remove_files({file: self.store.root / path for file, path in copies.items()})
            self._held_files.discard(document.file.path)
        elif self.move:
            self._held_files.add(document.file)

    def _file_text(self, text: InboxFile, copy: str, entry: SortEntry, *, exact: bool) -> str:
        """Ensure that `copy` has a sidecar, with `exact` one identical to `text`, and return its path."""
        root, sidecars = self.store.root, self.store.list_texts(copy, entry)
        if identical := [path for path in sidecars if get_digest(root / path) == text.digest]:
            return identical[0]
        if not sidecars:
            path = PurePosixPath(copy)
            return self._copy_unlogged_file(
                text, str(path.with_name(self.store.names.allocate_text_name(path.name)))
            )
        if is_continuation(text.path, root / sidecars[0]):
            return self._copy_unlogged_file(text, sidecars[0], replaces=sidecars[0])
        if exact:
            raise InputError(
                f"it is already filed, with another text: {root / sidecars[0]}. Delete one text."
            )
        return sidecars[0]
