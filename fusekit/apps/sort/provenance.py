"""Determine who labelled a file in a sorted directory, for training, sorting and review alike."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from fusekit.apps.sort.class_renames import detect_class_renames
from fusekit.apps.sort.content_index import ContentIndex, is_in_logged_directory
from fusekit.apps.sort.fingerprints import get_digest
from fusekit.apps.sort.journal import Journal, SortEntry
from fusekit.apps.sort.journal_damage import DamagedLine, LineSummary, read_summaries
from fusekit.apps.sort.naming import filter_scans, get_top_directory, is_text, list_companion_paths
from fusekit.core.console import first_few

type Labeller = Literal["model", "person", "unknown"]


@dataclass(frozen=True, slots=True)
class Provenance:
    """The class of a file, and who assigned it.

    Attributes:
        label: The class of the file's directory, or `None` in `unsure`.
        labeller: `person` if a person added, moved or confirmed the file, and `model` if it is where a model
            filed it. `unknown` if the log line that determines this is damaged or deleted.
        entry: The most recent log entry for the file's content, if any.
    """

    label: str | None
    labeller: Labeller
    entry: SortEntry | None


class ProvenanceIndex(ContentIndex):
    """Derives the `Provenance` of files from their log entries and from the damage to the log.

    Attributes:
        has_unlogged_renames: Whether `read_provenance` applied a class rename in memory only.
    """

    has_unlogged_renames = False

    def get_provenance(self, relative_path: str) -> Provenance:
        """Return who labelled the file at `relative_path`, such as `invoice/scan.pdf`."""
        entry, is_verified = self.match_entry(relative_path)
        labeller = entry and self._get_logged_labeller(relative_path, entry, is_verified=is_verified)
        if not labeller:  # Only the absence of a line shows that a person added or moved the file.
            is_lost = relative_path in self.unlogged_paths or self._may_have_lost_entry(relative_path, entry)
            labeller = "unknown" if is_lost else "person"
        if labeller == "person" and entry and self._may_be_undone(entry):
            labeller = "unknown"
        return Provenance(self.get_label(get_top_directory(relative_path)), labeller, entry)

    def _get_logged_labeller(self, path: str, entry: SortEntry, *, is_verified: bool) -> Labeller | None:
        """Return who moved `path` to its directory according to `entry`, or `None` if it is elsewhere."""
        if is_in_logged_directory(entry, path):
            return entry.by if is_verified or entry.by == "model" else None
        # Earlier releases moved a file before replacing it with its longer version, and may have been killed.
        latest = self.journal.latest.get(path)
        if latest and latest.source == entry.source and (latest.size or 0) > (entry.size or 0):
            return "model" if latest.by == entry.by == "model" and not latest.action else None
        return None

    def _may_have_lost_entry(self, relative_path: str, entry: SortEntry | None) -> bool:
        """Return whether a damaged line after `entry` may have moved the file to its directory."""
        lines = [
            line for line in self.journal.list_damaged_lines(entry) if line not in self._interrupted_lines
        ]
        if not (lines and entry):
            return bool(lines)
        # A model moves a filed document only in an action, or when its directory is sorted again.
        return (
            relative_path in self._action_targets
            or any(Path(inbox).name == entry.folder for inbox in self.journal.inboxes)
            or any(
                entry.folder in Path(line.source).parts
                if line.source
                else entry.label is None and not line.is_truncated
                for line in lines
            )
        )

    def _may_be_undone(self, entry: SortEntry) -> bool:
        """Return whether a damaged or deleted line may be the undo of `entry`."""
        action = self.journal.actions.get(entry.action or "")
        if not action:
            return False
        return LineSummary(action.id) in self._deleted_lines or (
            any(line.undoes == action.id for line in self.journal.list_damaged_lines(entry))
            and self.paths.isdisjoint(target for _, target in action.moves)
        )

    def is_partial_line_harmless(self) -> bool:
        """Return whether the log ends in an interrupted write whose removal changes no provenance."""
        line = self.journal.partial_line
        if not (line and line.is_truncated):
            return False
        return all(
            self.get_provenance(path).labeller != "unknown"
            for path in self._document_paths
            if self.is_displaced(path) or (line.undoes and self.journal.latest[path].action == line.undoes)
        )

    def describe_damage(self) -> str | None:
        """Return a warning about damaged or deleted log lines, or `None` if they affect no file."""
        paths = sorted(
            path for path in self.unlogged_paths if self.get_provenance(path).labeller == "unknown"
        )
        if (warning := self.journal.describe_damage()) or not paths:
            return warning
        return (
            f"{self.journal.path} is missing the lines for {first_few(paths)}. These files count as guesses. "
            "Restore the log from a backup, or confirm them in a review."
        )

    @cached_property
    def _deleted_lines(self) -> set[LineSummary]:
        """The summaries that have no counterpart in the log, excluding those of undone entries."""
        journal = self.journal
        undone_ids = {action.undoes for action in journal.actions.values() if action.undoes}
        return {
            line
            for line in read_summaries(journal.summary_path)
            if line.action not in undone_ids
            and all(entry.to != line.to for entry in journal.by_digest.get(line.sha256 or "", []))
        }

    @cached_property
    def unlogged_paths(self) -> set[str]:
        """The displaced files that have the path or the content of a deleted entry."""
        if not self._deleted_lines:
            return set()
        _, digests, sizes, targets = map(set, zip(*self._deleted_lines, strict=True))
        return {
            path
            for path in filter(self.is_displaced, self.paths)
            if path in targets or (self.get_size(path) in sizes and get_digest(self.root / path) in digests)
        }

    @cached_property
    def _action_targets(self) -> set[str]:
        return self.journal.list_action_targets()

    @cached_property
    def _document_paths(self) -> list[str]:
        """The paths of the files that are neither sidecar texts nor of an unsupported format."""
        scans = filter_scans(self.paths)
        sidecars = {name for path in scans for name in list_companion_paths(path)}
        sidecars.update(entry.text for entry in self.journal.entries if entry.text)
        return sorted([*scans, *filter(is_text, self.paths - sidecars)])

    @cached_property
    def _interrupted_lines(self) -> set[DamagedLine]:
        """The truncated lines whose file was never written. After any other, more lines may be lost."""
        lines = {line for line in self.journal.list_damaged_lines() if line.is_truncated and line.source}
        for path in self._document_paths:
            if candidates := {line for line in lines if line.matches_name(path)}:
                entry = self.match_entry(path)[0]
                if not (entry and is_in_logged_directory(entry, path)):
                    lines -= candidates
                elif entry.action:  # A review has since logged the file again.
                    lines -= candidates.difference(self.journal.list_damaged_lines(entry))
        return lines


def read_provenance(directory: str | os.PathLike[str]) -> ProvenanceIndex:
    """Index the sorted `directory`, including its renamed classes, without writing to it."""
    index = ProvenanceIndex(Journal(directory))
    index.refresh()
    for lines in detect_class_renames(index):
        index.journal.apply_lines(*lines)
        index.has_unlogged_renames = True
    return index
