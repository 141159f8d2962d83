"""List the files of a sorted directory, and look them up by content hash."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fusekit.apps.sort.fingerprints import get_digest
from fusekit.apps.sort.journal import Journal, SortEntry
from fusekit.apps.sort.naming import (
    INBOX_MARKER,
    ORIGINALS_DIRECTORY,
    UNSURE_DIRECTORY,
    fold_name,
    get_top_directory,
    normalize_name,
)
from fusekit.data.system_files import is_system_name


class DirectoryIndex:
    """A listing of a sorted directory. Files are hashed only on demand.

    Args:
        journal: The directory's log.
        inbox: A directory to exclude, because it is being sorted.

    Attributes:
        paths: The files in the subdirectories, relative to the root, as of the last `refresh`.
        inboxes: The subdirectories that are or were sorted from. Their files are not in `paths`.
    """

    def __init__(self, journal: Journal, inbox: Path | None = None) -> None:
        self.journal, self.root, self._inbox = journal, journal.root, inbox
        self.paths: set[str] = set()
        self.inboxes: set[str] = set()
        self._sizes: dict[str, int | None] = {}
        self._displaced_by_size: dict[int | None, list[str]] | None = None
        self._displaced_by_digest: dict[int | None, dict[str | None, str]] = {}

    def refresh(self) -> None:
        """List the directory again."""
        self.paths, self.inboxes, self._sizes, self._displaced_by_size = set(), set(), {}, None
        for top_directory in self.root.glob("*/"):
            for directory, subdirectories, names in os.walk(top_directory):
                path = Path(directory)
                relative_path, resolved = path.relative_to(self.root).as_posix(), path.resolve()
                is_marked = INBOX_MARKER in names or str(resolved) in self.journal.inboxes
                if (is_marked or resolved == self._inbox) and not self.is_destination(relative_path):
                    self.inboxes.add(relative_path)
                is_hidden = is_system_name(path.name) and relative_path != ORIGINALS_DIRECTORY
                if is_hidden or relative_path in self.inboxes or resolved == self._inbox:
                    subdirectories.clear()
                else:
                    self.paths.update(f"{relative_path}/{name}" for name in names if not is_system_name(name))

    def register_move(self, source: str, target: str) -> None:
        """Update `paths` for a file that was moved after the last `refresh`."""
        self.paths.discard(source)
        if target.startswith(ORIGINALS_DIRECTORY) or not is_system_name(get_top_directory(target)):
            self.paths.add(target)
        self._sizes.pop(target, None)
        self._displaced_by_size = None

    def is_destination(self, relative_path: str) -> bool:
        """Return whether a directory is `unsure` or a class, even if it is also used as an inbox."""
        if not self.get_label(get_top_directory(relative_path)) or relative_path in self.journal.labels:
            return True
        return any(fold_name(relative_path) in labels for labels in self.journal.read_run_labels())

    def list_directories(self) -> list[str]:
        """Return the names of the top-level directories, except those that only contain an inbox."""
        names = {path.name for path in self.root.glob("*/") if not is_system_name(path.name)}
        for name in set(map(get_top_directory, self.inboxes)) - self.journal.labels.keys():
            if not any(path.startswith(f"{name}/") for path in self.paths):
                names.discard(name)
        return sorted(names)

    def get_label(self, directory: str) -> str | None:
        """Return the class of the top-level `directory`, or `None` for `unsure`."""
        if fold_name(directory) == UNSURE_DIRECTORY:
            return None
        labels, normalized = self.journal.labels, normalize_name(directory)
        return labels.get(directory) or labels.get(normalized, normalized)

    def get_size(self, relative_path: str) -> int | None:
        """Return a file's size in bytes, or `None` if it cannot be read."""
        if relative_path not in self._sizes:
            self._sizes[relative_path] = None
            with suppress(OSError):
                self._sizes[relative_path] = (self.root / relative_path).stat().st_size
        return self._sizes[relative_path]

    def is_displaced(self, relative_path: str) -> bool:
        """Return whether the log lists no file of this path and size. Only such files are searched."""
        entry = self.journal.latest.get(relative_path)
        return not entry or self.journal.was_moved(entry) or entry.size != self.get_size(relative_path)

    def find_copy(self, entry: SortEntry) -> str | None:
        """Return the path of a regular file with the content hash of `entry`, preferably `entry.to`."""
        for logged_entry in [entry, *reversed(self.journal.by_digest.get(entry.sha256, []))]:
            if logged_entry.to in self.paths and self._get_digest(logged_entry.to) == entry.sha256:
                return logged_entry.to
        if self._displaced_by_size is None:
            self._displaced_by_size, self._displaced_by_digest = defaultdict(list), {}
            for path in sorted(filter(self.is_displaced, self.paths), reverse=True):
                for size in {self.get_size(path), None}:  # Older entries have no size, and match any.
                    self._displaced_by_size[size].append(path)
        if entry.size not in self._displaced_by_digest:
            candidates = self._displaced_by_size[entry.size]
            self._displaced_by_digest[entry.size] = {self._get_digest(path): path for path in candidates}
        return self._displaced_by_digest[entry.size].get(entry.sha256)

    def _get_digest(self, relative_path: str) -> str | None:
        path = self.root / relative_path
        return None if path.is_symlink() else get_digest(path)
