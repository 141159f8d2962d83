"""Match the files of a sorted directory to log entries, also after they were moved, renamed or edited."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fusekit.apps.sort.directory_index import DirectoryIndex
from fusekit.apps.sort.fingerprints import get_digest, get_fingerprint, get_scan_hash
from fusekit.apps.sort.image_matching import find_similar_thumbnails, is_annotated_copy
from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import filter_scans, fold_name, get_stem, get_top_directory, is_text

MAX_IMAGE_COMPARISONS = 200
MAX_THUMBNAIL_CANDIDATES = 2000


def is_in_logged_directory(entry: SortEntry, relative_path: str) -> bool:
    """Return whether `relative_path` is below `entry.folder`."""
    return fold_name(entry.folder) == fold_name(get_top_directory(relative_path))


class ContentIndex(DirectoryIndex):
    """Matches files to entries by hash, by fingerprint, by name within a class, and by image similarity."""

    def refresh(self) -> None:
        super().refresh()
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def match_entry(self, relative_path: str) -> tuple[SortEntry | None, bool]:
        """Return the entry of the file at `relative_path`, and whether its content verifies the match."""
        entry, is_verified = self._match_hash_or_name(relative_path)
        if entry is None and not is_text(relative_path) and (entry := self._renamed_edits.get(relative_path)):
            return entry, True
        return entry, is_verified

    def _match_hash_or_name(self, relative_path: str) -> tuple[SortEntry | None, bool]:
        path, journal = self.root / relative_path, self.journal
        has_logged_size = not journal.sizes.isdisjoint([self.get_size(relative_path), None])
        if has_logged_size and (entries := journal.by_digest.get(get_digest(path) or "")):
            return self._select_entry(entries, relative_path), True
        if journal.by_fingerprint and (entries := self._find_by_fingerprint(get_fingerprint(path))):
            return self._select_entry(entries, relative_path), True
        # An edit may change every hash. The name only selects the candidates.
        candidates = self._filter_missing(
            entry
            for entry in journal.by_stem.get(get_stem(relative_path), [])
            if journal.latest[entry.to] is entry and is_text(entry.to) == is_text(relative_path)
        )
        entry = self._select_entry(candidates, relative_path) if candidates else None
        if entry and is_in_logged_directory(entry, relative_path):
            # Without the assumption of an edit, a model's label would count as a person's.
            return entry, False
        entries = [entry for entry in candidates if self._is_edit_of(relative_path, entry)]
        return (entries[-1], True) if entries else (None, False)

    def _find_by_fingerprint(self, fingerprint: str | None) -> list[SortEntry]:
        if entries := self._filter_missing(self.journal.by_fingerprint.get(fingerprint or "", [])):
            return entries
        entries = self.journal.by_fingerprint.get(get_scan_hash(fingerprint), [])
        # An image that occurs in several source files, such as a letterhead, identifies none of them.
        return self._filter_missing(entries) if len({entry.source for entry in entries}) == 1 else []

    @cached_property
    def _renamed_edits(self) -> dict[str, SortEntry]:
        """By path, the entries of the scans that only an image comparison identifies."""
        displaced = sorted(filter(self.is_displaced, self.paths))
        matches = {path: self._match_hash_or_name(path)[0] for path in displaced}
        present_digests = {entry.sha256 for entry in matches.values() if entry}
        present_digests |= {self.journal.latest[path].sha256 for path in self.paths.difference(displaced)}
        missing = [entry for entry in self.journal.latest.values() if entry.sha256 not in present_digests]
        unmatched = filter_scans(path for path, entry in matches.items() if entry is None)
        indexed = [entry for entry in missing if entry.thumbnail][-MAX_THUMBNAIL_CANDIDATES:]
        unindexed = [entry for entry in missing if not (entry.thumbnail or entry.original)]
        unindexed = [entry for entry in unindexed if os.path.isfile(entry.source)]  # noqa: PTH113
        if len(unmatched) * len(unindexed) > MAX_IMAGE_COMPARISONS:
            unindexed = []
        thumbnails, edits = [str(entry.thumbnail) for entry in indexed], {}
        for path in unmatched:
            similar = [indexed[index] for index in find_similar_thumbnails(self.root / path, thumbnails)]
            if entries := [entry for entry in unindexed + similar if self._is_edit_of(path, entry)]:
                edits[path] = entries[-1]
        return edits

    def _select_entry(self, entries: list[SortEntry], relative_path: str) -> SortEntry:
        """Prefer a current entry, then one with `relative_path`, then its directory, then the most recent."""
        return max(
            reversed(entries),
            key=lambda entry: (
                not self.journal.was_moved(entry),
                entry.to == relative_path,
                is_in_logged_directory(entry, relative_path),
            ),
        )

    def _filter_missing(self, entries: Iterable[SortEntry]) -> list[SortEntry]:
        """Return the `entries` that have no unchanged copy. Only their files can have been edited."""
        return [entry for entry in entries if not self.find_copy(entry)]

    def _is_edit_of(self, relative_path: str, entry: SortEntry) -> bool:
        """Compare a file with `entry.source` if that is unchanged, and otherwise with `entry.thumbnail`."""
        path, source = self.root / relative_path, Path(entry.source)
        if get_digest(source) == entry.sha256:
            return is_annotated_copy(path, source)
        return bool(entry.thumbnail and find_similar_thumbnails(path, [entry.thumbnail]))

    def find_edited_copy(self, entry: SortEntry, *, verified: bool) -> str | None:
        """Return the path of an edited copy of `entry`'s file. With `verified`, its content must match."""
        path = self._displaced_paths.get(entry.sha256, entry.to)  # An edit in place may preserve the size.
        match, is_verified = self.match_entry(path) if path in self.paths else (None, False)
        if not (match and match.sha256 == entry.sha256):
            return None
        return path if is_verified or not verified or self._is_edit_of(path, entry) else None

    @cached_property
    def _displaced_paths(self) -> dict[str, str]:
        """By logged `sha256`, the path of the displaced file that matches it."""
        paths = sorted(filter(self.is_displaced, self.paths))
        return {entry.sha256: path for path in paths if (entry := self.match_entry(path)[0])}
