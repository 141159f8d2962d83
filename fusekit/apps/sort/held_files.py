"""Track the files that a watcher has filed, but holds in the inbox in case more pages are appended."""

from contextlib import suppress
from pathlib import Path

from fusekit.apps.sort.fingerprints import get_digest
from fusekit.apps.sort.growth import is_continuation
from fusekit.apps.sort.inbox import InboxFile
from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.store import DocumentStore
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.permissions import create_directory, create_shared_file

HELD_DIRECTORY = ".fusekit-held"


class HeldFiles:
    """One marker per held file of `inbox`, which proves that it was filed even if its copy is gone."""

    def __init__(self, inbox: Path, store: DocumentStore) -> None:
        self._inbox, self._store, self._directory = inbox, store, store.root / HELD_DIRECTORY
        self._orphans: list[SortEntry] = []

    def __contains__(self, file: InboxFile) -> bool:
        with suppress(FileNotFoundError, PermissionError):
            return self._get_marker_path(file.path).read_text() == _get_version(file)
        return False

    def add(self, file: InboxFile) -> None:
        create_directory(self._directory)
        create_shared_file(marker := self._get_marker_path(file.path), sources=[file.path.parent])
        marker.write_text(_get_version(file))

    def discard(self, path: Path) -> None:
        self._get_marker_path(path).unlink(missing_ok=True)

    def find_orphans(self) -> None:
        """Collect the entries of the held files that are no longer at their inbox path."""
        self._orphans = []
        for marker in self._directory.glob("*"):
            with suppress(OSError, ValueError):  # Another process removed it, or another account owns it.
                sha256 = marker.read_text().partition(" ")[0]
                entries = reversed(self._store.journal.by_digest.get(sha256, []))
                entry = next(
                    (entry for entry in entries if self._get_marker_path(self._inbox / entry.name) == marker),
                    None,
                )
                if entry and get_digest(self._inbox / entry.name) != sha256:
                    self._orphans.append(entry)

    def discard_orphans(self) -> None:
        """Delete the markers of missing files. The inbox must be empty, which rules out a rename."""
        with suppress(OSError):
            self.find_orphans()
            while self._orphans:
                self.discard(self._inbox / self._orphans.pop().name)

    def claim_orphan(self, file: InboxFile) -> SortEntry | None:
        """Return the entry of the held file that was renamed to `file`, and transfer its marker."""
        entry = next((entry for entry in self._orphans if entry.sha256 == file.digest), None)
        entry = entry or next((entry for entry in self._orphans if self._is_prefix_of(entry, file)), None)
        if entry:
            self._orphans.remove(entry)
            if not self._store.dry_run:
                if entry.sha256 == file.digest:
                    self.add(file)
                self.discard(self._inbox / entry.name)
        return entry

    def _is_prefix_of(self, entry: SortEntry, file: InboxFile) -> bool:
        copy = None if (self._inbox / entry.name).exists() else self._store.index.find_copy(entry)
        return copy is not None and is_continuation(file.path, self._store.root / copy)

    def _get_marker_path(self, path: Path) -> Path:
        return self._directory / compute_digest(str(path))


def _get_version(file: InboxFile) -> str:
    """Return a value that changes if the same content is written to the inbox again."""
    return f"{file.digest} {file.path.stat().st_ctime_ns}"
