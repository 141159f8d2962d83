"""The write-ahead protocol that commits every file move in a sorted directory.

1. New files are written to `STAGING_DIRECTORY/<transaction id>/`, and fsynced.
2. A commit record with the id and all moves is appended to the journal.
3. The moves are applied as renames, and the staging directory is deleted.

Recovery repeats step 3 for a staging directory with a commit record, and deletes one without. The caller
must hold the directory's lock throughout.
"""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fusekit.apps.sort.fingerprints import get_digest
from fusekit.apps.sort.growth import is_superset
from fusekit.apps.sort.inbox import InboxFile
from fusekit.apps.sort.journal import Action, Journal, SortEntry
from fusekit.apps.sort.naming import REPLACED_DIRECTORY, find_unused_path, generate_numbered_paths
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import File
from fusekit.core.storage.atomic import sync_to_disk, write_atomically
from fusekit.core.storage.permissions import create_directory

logger = logging.getLogger(__name__)

STAGING_DIRECTORY = ".fusekit-staging"
LEGACY_STAGING_FILE = ".fusekit-sort.draft"


class Transaction:
    """Collects file moves and log entries until a commit. All `str` paths are relative to the root.

    Attributes:
        archived_edits: By former path, the archive path of every file that was edited after it was filed.
        commit_record: Set by `commit_action` and `commit_filing`.
    """

    def __init__(self, journal: Journal) -> None:
        self.id = secrets.token_hex(8)
        self._journal, self._root = journal, journal.root
        self._staged_paths = (f"{STAGING_DIRECTORY}/{self.id}/{index}" for index in count())
        self._entries: list[SortEntry] = []
        self._moves: list[tuple[str, str]] = []
        self._copies: dict[str, str] = {}
        self.archived_edits: dict[str, str] = {}
        self.commit_record: Action | None = None
        create_directory(self._root / STAGING_DIRECTORY / self.id)

    def create_file(self, target: str) -> Path:
        """Return an empty staged file that the commit moves to `target`."""
        self.move_file(staged := next(self._staged_paths), target)
        (self._root / staged).touch(0o600)
        return self._root / staged

    def copy_file(self, file: InboxFile, target: str, *, replaces: str | None = None) -> Path:
        """Stage a verified copy of `file` for `target`, and return the staged path.

        The file at `replaces` is deleted if the copy contains it entirely, and archived otherwise.
        """
        staged_path = self._root / (staged := next(self._staged_paths))
        staged_path.touch(0o600)
        file.copy_to(staged_path)
        if replaces:
            digest = File(self._root / replaces).digest
            if is_superset(staged_path, self._root / replaces):
                self.delete_file(replaces, digest)
            else:
                self.archive_file(replaces)
        self.move_file(staged, target)
        self._copies[target] = str(file.path)
        return staged_path

    def move_file(self, source: str, target: str) -> None:
        """Schedule a rename. Raise `InputError` if `target` exists and no earlier move vacates it."""
        if source != target:
            if os.path.lexists(self._root / target) and all(target != path for path, _ in self._moves):
                raise InputError(f"{self._root / target} already exists. Rename it, and try again.")
            self._moves.append((source, target))

    def delete_file(self, path: str, sha256: str) -> None:
        """Delete `path`, whose content `sha256` exists elsewhere. If it changes meanwhile, archive it."""
        self.move_file(path, f"{next(self._staged_paths)}-{sha256}")

    def archive_file(self, path: str) -> None:
        """Move `path` to `REPLACED_DIRECTORY`, because it may contain a user's edits."""
        self.move_file(path, target := f"{REPLACED_DIRECTORY}/{self.id}/{path}")
        entry = self._journal.latest.get(path)
        if entry and get_digest(self._root / path) not in (entry.sha256, None):
            self.archived_edits[path] = target

    def archive_documents(self, entries: Iterable[SortEntry]) -> None:
        """Archive the file and the sidecar of all `entries`."""
        for entry in entries:
            for path in filter(None, (entry.to, entry.text)):
                self.archive_file(path)

    def add_entry(self, entry: SortEntry) -> None:
        """Add `entry` to the lines that `commit_action` writes."""
        self._entries.append(replace(entry, action=self.id))

    def commit_undo(self, action: Action) -> None:
        """Commit the inverse of `action`."""
        for _, target in action.moves:
            if not _resolve_logged_path(self._root, target).exists():
                raise FusekitError(f"cannot undo that, as {target} has been moved. Undo later steps first.")
        for source, target in reversed(action.moves):
            if not source.startswith(STAGING_DIRECTORY):
                self.move_file(target, source)
            elif target in action.copies:
                copy = InboxFile(self._root / target, File(self._root / target).digest)
                _restore_source(copy, Path(action.copies[target]))
                self.delete_file(target, copy.digest)
            else:
                self.archive_file(target)
        self.commit_action("undo", undoes=action.id, emptied=action.classes, classes=action.emptied)

    def commit_action(self, kind: str, **fields: Any) -> None:
        """Commit with an `Action` line of `kind` and further `fields`, which can be undone."""
        fields |= {"id": self.id, "kind": kind, "moves": self._moves, "copies": self._copies}
        action = Action.model_validate(fields)
        self._flush_staged_files()
        self._journal.append_lines(*self._entries, action)
        self.commit_record = action
        for path, target in self.archived_edits.items():
            logger.warning("%s was edited after filing. The edited file is now %s", path, self._root / target)

    def commit_filing(self, entry: SortEntry | None = None) -> None:
        """Commit copies of inbox files, with `entry` as the commit record. Its document must be staged first.

        Without `entry`, nothing is logged, and after a crash the next sort copies the files again.
        """
        sources = [*self._journal.sources, *(Path(source).parent for source in self._copies.values())]
        for target in self._copies:
            create_directory((self._root / target).parent, sources=sources)
        self._flush_staged_files()
        if entry:
            self._journal.append_lines(entry, transaction=self.id, moves=self._moves)
        self.commit_record = Action(id=self.id, kind="place", moves=self._moves)

    def _flush_staged_files(self) -> None:
        directory = self._root / STAGING_DIRECTORY / self.id
        for path in [*directory.iterdir(), directory, directory.parent]:
            sync_to_disk(path)


def complete_transactions(journal: Journal, current: Action | None = None) -> list[Action]:
    """Apply the committed transactions in the staging directory, discard the others, and return the former.

    `current` is the commit record of this process's own transaction, which may not be in `journal`.
    """
    staging_root = journal.root / STAGING_DIRECTORY
    (journal.root / LEGACY_STAGING_FILE).unlink(missing_ok=True)
    if not staging_root.exists():
        return []
    journal.read_new_lines()
    filings = {
        commit.id: commit for commit in (current, journal.last_filing and journal.last_filing[1]) if commit
    }
    names = [path.name for path in staging_root.iterdir()]
    commits = [commit for name in names if (commit := journal.actions.get(name) or filings.get(name))]
    for commit in commits:
        try:
            _apply_moves(commit, journal)
        except OSError:
            # The source is still in the inbox, so an unwritable target need not block all other documents.
            if commit.id not in journal.actions:
                _rescue_staged_files(commit, journal, include_copies=False)
                shutil.rmtree(staging_root / commit.id)
            raise
    shutil.rmtree(staging_root)
    return commits


def _apply_moves(commit: Action, journal: Journal) -> None:
    """Apply the moves of `commit` idempotently."""
    root, staging_root = journal.root, journal.root / STAGING_DIRECTORY
    moves = [(_resolve_logged_path(root, old), _resolve_logged_path(root, new)) for old, new in commit.moves]
    # The log lists all file names, so it is as restricted as the inboxes were.
    sources = {journal.path, *(Path(source).parent for source in commit.copies.values())}
    sources |= {source.parent for source, _ in moves if not source.is_relative_to(staging_root)}
    for directory in commit.classes:
        create_directory(_resolve_logged_path(root, directory), sources=sources)
    # A path that has received its staged file no longer contains the file that an earlier move removed.
    written = {new for old, new in moves if old.is_relative_to(staging_root) and not os.path.lexists(old)}
    for source, target in moves:
        if source not in written and os.path.lexists(source) and not os.path.lexists(target):
            create_directory(target.parent, sources=sources)
            source.rename(target)
    _rescue_staged_files(commit, journal, include_copies=True)
    for parent in {path.parent for move in moves for path in move} - {staging_root / commit.id}:
        if parent.exists():
            sync_to_disk(parent)
    for directory in commit.emptied:
        for subdirectory, _, _ in os.walk(_resolve_logged_path(root, directory), topdown=False):
            with suppress(OSError):  # It contains other files.
                Path(subdirectory).rmdir()


def _rescue_staged_files(commit: Action, journal: Journal, *, include_copies: bool) -> None:
    """Archive deleted files that changed meanwhile, and with `include_copies` files whose target is taken."""
    for source, target in commit.moves:
        for staged, filed in [(target, source), (source, target)][: 1 + include_copies]:
            path = journal.root / staged
            is_present = staged.startswith(STAGING_DIRECTORY) and path.is_file()
            if is_present and not staged.endswith(f"-{File(path).digest}"):
                archive_path = journal.root / REPLACED_DIRECTORY / commit.id / filed
                create_directory(archive_path.parent, sources=[journal.path, (journal.root / filed).parent])
                path.rename(archive_path := find_unused_path(archive_path))
                sync_to_disk(archive_path.parent)
                logger.warning("%s changed during a move. The other version is now %s", filed, archive_path)


def _resolve_logged_path(root: Path, relative_path: str) -> Path:
    """Join `relative_path` to `root`. A log is untrusted input, and must not move files outside `root`."""
    if Path(relative_path).anchor or ".." in Path(relative_path).parts:
        raise FusekitError(f"the log of {root} names {relative_path}, which is outside it. Remove that line.")
    return root / relative_path


def _restore_source(copy: InboxFile, source: Path) -> None:
    """Ensure that the content of `copy` exists at `source`, or at a numbered variant of that path."""
    for path in generate_numbered_paths(source):
        if not os.path.lexists(path):
            create_directory(path.parent, sources=[copy.path.parent])
            with write_atomically(path, durable=True, private=True) as staging_path:
                copy.copy_to(staging_path)
            return
        if path.is_file() and path.resolve() != copy.path.resolve() and File(path).digest == copy.digest:
            return
