"""A sorted directory that is open for writing: its lock, journal, index and transactions."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from fusekit.apps.sort.class_renames import detect_class_renames, tag_directory
from fusekit.apps.sort.journal import Action, Journal, JournalLine, SortEntry, serialize_entry
from fusekit.apps.sort.naming import (
    INBOX_MARKER,
    FileNameAllocator,
    assign_class_directories,
    get_top_directory,
    list_text_names,
)
from fusekit.apps.sort.provenance import ProvenanceIndex
from fusekit.apps.sort.transaction import Transaction, complete_transactions
from fusekit.core.errors import FusekitError
from fusekit.core.registry import notify_plugins
from fusekit.core.storage.locks import create_lock, hold_exclusive_lock
from fusekit.core.storage.permissions import create_directory, create_shared_file

logger = logging.getLogger(__name__)

SORT_LOCK_FILE = ".fusekit-sort.lock"
WRITE_LOCK_FILE = ".fusekit-filing.lock"
LOCK_POLL_SECONDS = 0.005


def resolve_directories(inbox: str | os.PathLike[str], to: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Return `inbox` and `to` as absolute paths. Raise `FusekitError` if they are not a valid pair."""
    source, root = Path(inbox).resolve(), Path(to).resolve()
    if not source.is_dir():
        raise FusekitError(f"{inbox} is not a directory. Pass the directory of the documents to sort.")
    if root == source or root.is_file():
        example = Path(inbox, "sorted")
        raise FusekitError(f"cannot sort {inbox} into {to}. Pass another directory to --to, as in {example}.")
    return source, root


def lock_directory(root: Path) -> AbstractContextManager[None]:
    """Create `root`, and exclude other one-off sorts from it."""
    return hold_exclusive_lock(
        root / SORT_LOCK_FILE, f"another process is sorting into {root}. Wait for it to end."
    )


class DocumentStore:
    """A sorted directory. A file counts as filed only if it is both in `journal` and in `index`.

    Args:
        root: The sorted directory.
        inbox: The source directory. New files and directories are no more readable than it is.
        dry_run: Acquire no lock, and apply log lines in memory only.

    Attributes:
        index: The files and their provenance, as of the last `refresh`.
        names: The file names in use.
    """

    def __init__(self, root: Path, inbox: Path | None, *, dry_run: bool = False) -> None:
        self.root, self._inbox, self.dry_run = root, inbox, dry_run
        self.journal = Journal(root, [inbox] if inbox else [])
        self.index = ProvenanceIndex(self.journal, inbox)
        self.names = FileNameAllocator()
        self._lock = create_lock(root / WRITE_LOCK_FILE)
        self._directories: set[str] = set()
        self._filed_documents: list[tuple[str, SortEntry]] = []
        self._reported_damage: str | None = None
        self._requires_log = False

    def create_root(self, *, require_log: bool = False) -> None:
        """Create `root`, and mark an inbox inside it. With `require_log`, enable `check_mounted`."""
        create_directory(self.root, sources=self.journal.sources)
        inbox = self._inbox
        is_nested = inbox and inbox.is_relative_to(self.root)
        if inbox and is_nested and not self.index.is_destination(self.get_relative_path(inbox)):
            with suppress(OSError):  # The inbox is read-only. The log also identifies it.
                create_shared_file(inbox / INBOX_MARKER)
        if require_log:
            self.journal.create_file()
            self._requires_log = True

    def is_unmounted(self) -> bool:
        """Return whether a required log is missing. Files written to a bare mount point would be hidden."""
        return self._requires_log and not os.path.lexists(self.journal.path)

    def check_mounted(self) -> None:
        """Raise `ESTALE` if `is_unmounted()`."""
        if self.is_unmounted():
            message = "the directory or its log is missing. Restore it, or restart the sort"
            raise OSError(errno.ESTALE, message, str(self.root))

    def check_free_space(self, size: int) -> None:
        """Raise `ENOSPC` if fewer than `size` bytes are free."""
        usage = shutil.disk_usage(self.root)
        if usage.total and usage.free < size:  # Some network file systems report zero for both.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the write lock, after crash recovery. On release, call `fusekit_document_filed`."""
        if self.dry_run:
            yield
            return
        self.check_mounted()
        try:
            with self._lock.acquire(poll_interval=LOCK_POLL_SECONDS):
                has_changed = self.journal.read_new_lines()
                # Filing into a class directory that has just been renamed would create it again.
                is_renamed = not self._directories <= set(os.listdir(self.root))  # noqa: PTH208
                if self._complete_transactions() or has_changed or is_renamed:
                    self.refresh()
                yield
        finally:
            filed_documents, self._filed_documents = self._filed_documents, []
            for path, entry in filed_documents:
                arguments = {"path": self.root / path, "entry": serialize_entry(entry)}
                notify_plugins("fusekit_document_filed", directory=self.root, **arguments)

    @contextmanager
    def begin_transaction(self) -> Iterator[Transaction]:
        """Yield a transaction, and apply it on exit if it was committed. The lock must be held."""
        transaction = Transaction(self.journal)
        try:
            yield transaction
        finally:
            self._complete_transactions(transaction.commit_record)

    def _complete_transactions(self, current: Action | None = None) -> bool:
        """Apply all committed transactions to the disk and the index, and return whether there were any."""
        commits = complete_transactions(self.journal, current)
        for commit in commits:
            for source, target in commit.moves:
                self.index.register_move(source, target)
            targets = [
                path for _, path in commit.moves if path in self.index.paths and not path.startswith(".")
            ]
            self._register_directories(set(map(get_top_directory, targets)) - self._directories)
            if (filing := self.journal.last_filing) and filing[1].id == commit.id:
                self._filed_documents += [(path, filing[0]) for path in targets[:1]]
            elif commit.kind not in ("rename", "undo"):
                entries = filter(None, map(self.journal.latest.get, targets))
                self._filed_documents += [(entry.to, entry) for entry in entries if entry.action == commit.id]
        return bool(commits)

    def refresh(self) -> None:
        """Read the log and list the directory again. The lock must be held, or a file may be filed twice."""
        self.journal.read_new_lines()
        self.index.refresh()
        if not self.dry_run and self.index.is_partial_line_harmless():
            self.journal.discard_partial_line()
            logger.info("Removed the last line of %s: an interrupted write of no file.", self.journal.path)
        if (warning := self.index.describe_damage()) and warning != self._reported_damage:
            self._reported_damage = warning
            logger.warning("%s", warning)
        for lines in detect_class_renames(self.index):
            self.write_lines(*lines)
            for old, new in next(reversed(self.journal.actions.values())).renamed.items():
                logger.info('The class "%s" is now "%s", because its directory was renamed.', old, new)
        self._directories.clear()
        self._register_directories(set(self.index.list_directories()))
        # Parts refer to their stack by name, so that name stays reserved even if the stack is deleted.
        self.names.reset(path.rpartition("/")[2] for path in chain(self.index.paths, self.journal.parts))

    def _register_directories(self, names: set[str]) -> None:
        self._directories |= names
        for name in () if self.dry_run else names:
            tag_directory(self.root / name)

    def write_lines(self, *lines: JournalLine) -> None:
        """Log `lines` that move no file. A dry run only applies them in memory."""
        (self.journal.apply_lines if self.dry_run else self.journal.append_lines)(*lines)

    def get_relative_path(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def assign_directories(self, labels: Sequence[str]) -> dict[str, str]:
        """Map `labels`, and the classes in the log, to directory names."""
        return assign_class_directories(labels, self.journal.labels, self.index.list_directories())

    def list_texts(self, relative_path: str, entry: SortEntry) -> list[str]:
        """Return the sidecars of the document at `relative_path`, including one left at `entry.text`."""
        paths = list_text_names(relative_path)
        if entry.text and self.journal.latest.get(entry.to, entry).source == entry.source:
            paths.append(entry.text)
        # Unlike `Path.is_file`, `os.path.isfile` does not raise on a name that is too long.
        paths = [path for path in paths if os.path.isfile(self.root / path)]  # noqa: PTH113
        return [path for path in paths if not (self.root / path).is_symlink()]

    def relocate_entry(self, entry: SortEntry, relative_path: str) -> SortEntry:
        """Return `entry` with `to=relative_path` and its current sidecar. `folder` remains as logged."""
        return replace(entry, to=relative_path, text=next(iter(self.list_texts(relative_path, entry)), None))
