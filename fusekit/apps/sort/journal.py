"""The sort log: an append-only JSONL journal of the files and actions in a sorted directory."""

import heapq
import json
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter

from fusekit.apps.sort.fingerprints import get_scan_hash
from fusekit.apps.sort.journal_damage import DamagedLine, LineSummary
from fusekit.apps.sort.naming import fold_name, get_stem
from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.core.storage.atomic import sync_to_disk
from fusekit.core.storage.permissions import create_shared_file, restrict_permissions
from fusekit.inference.prediction import Prediction

logger = logging.getLogger(__name__)

SORT_LOG = ".fusekit-sort.jsonl"
SUMMARY_FILE = ".fusekit-sort.index"

InternedString = Annotated[str, AfterValidator(sys.intern)]


# A watcher stores an entry per filed document, and a pydantic model would add 3 kB to every instance.
@dataclass(frozen=True, slots=True, kw_only=True)
class SortEntry:
    """A log line about one file. It is written before the file is moved to `to`, which may not exist.

    Attributes:
        source: The file's absolute source path, with links resolved. Its key in the log is `from`.
        name: Its source path, relative to the inbox.
        to: Its target path, relative to the sorted directory.
        text: The target path of its sidecar text.
        folder: The first component of `to`.
        sha256: The content hash.
        size: The length in bytes. Older logs omit it.
        fingerprint: For a PDF, a hash of its first pages that annotation does not change.
        thumbnail: For an image, a 12 x 12 greyscale thumbnail of its first page, in base64.
        label: The class, or `None` if the model abstained.
        guess: The most probable class, also on abstention. Older logs omit it.
        confidence: The probability of `guess`.
        reason: Why the model abstained.
        pages: The page count. Older logs omit it.
        pages_read: The number of pages that the prediction used.
        run: The absolute path of the run that classified the file. Older logs omit it.
        by: Who chose `label`: the `model`, or a `person` in a review.
        confirmations: How many consecutive times a person chose `label`.
        original: For a part of a stack, the relative path of the retained stack. `source` and `name` are
            those of the stack, unless the part was sorted again.
        first_page: The 1-based number of the part's first page in the stack.
        last_page: The number of its last page.
        separators: The dropped stack pages directly before the part, or after the last part.
        doubtful_pages: The stack pages, from `first_page` on, where a document boundary is uncertain.
        action: The id of the `Action` that commits this entry, if any.
    """

    source: Annotated[str, Field(alias="from")] = ""
    name: str = ""
    to: str
    text: str | None = None
    folder: InternedString
    sha256: str
    size: int | None = None
    fingerprint: str | None = None
    thumbnail: str | None = None
    label: InternedString | None
    guess: InternedString | None = None
    confidence: float | None = None
    reason: InternedString | None = None
    pages: int | None = None
    pages_read: int | None = None
    run: InternedString | None = None
    by: Literal["model", "person"] = "model"
    confirmations: int = 0
    original: InternedString | None = None
    first_page: int | None = None
    last_page: int | None = None
    separators: tuple[int, ...] = ()
    doubtful_pages: tuple[int, ...] = ()
    action: InternedString | None = None

    def at(self, folder: str, name: str, text: str | None) -> Self:
        """Return a copy whose file is `folder/name` and whose sidecar is `folder/text`."""
        return replace(self, folder=folder, to=f"{folder}/{name}", text=text and f"{folder}/{text}")


_ENTRY_ADAPTER = TypeAdapter(SortEntry)


def build_prediction_fields(prediction: Prediction, run: Path, renames: Mapping[str, str]) -> dict[str, Any]:
    """Return the `SortEntry` fields for a `prediction` of `run`, with `renames` applied to its classes."""
    return {
        "label": prediction.label and renames.get(prediction.label, prediction.label),
        "guess": prediction.guess and renames.get(prediction.guess, prediction.guess),
        "confidence": prediction.confidence,
        "reason": prediction.reason,
        "pages": prediction.get("pages"),
        "pages_read": prediction.get("pages_read"),
        "run": str(run.resolve()),
        "by": "model",
    }


class Action(BaseModel):
    """The commit record of a transaction. It commits all entries whose `action` is `id`.

    Attributes:
        id: The transaction id.
        kind: The operation.
        moves: The source and target path of every moved file, relative to the sorted directory.
        copies: By target path, the absolute source path of every file that is copied from outside.
        classes: By directory name, the label of every class that is created.
        emptied: By directory name, the label of every class that is removed.
        renamed: By old label, the new label of every class that is renamed or merged.
        undoes: The id of the action that is reverted.
        unticked: By content hash, the class from which a person excluded a document.
        sample: The content hashes that are added to a review's random sample.
    """

    model_config = ConfigDict(frozen=True)

    id: str
    kind: Literal["place", "refile", "add", "rename", "split", "join", "cut", "keep", "undo"]
    moves: list[tuple[str, str]] = []
    copies: dict[str, str] = {}
    classes: dict[str, str] = {}
    emptied: dict[str, str] = {}
    renamed: dict[str, str] = {}
    undoes: str | None = None
    unticked: dict[str, str] = {}
    sample: list[str] = []


type JournalLine = SortEntry | Action


class Journal:
    """Reads, indexes and appends to a sort log. Undone and uncommitted lines are excluded from the indexes.

    Args:
        directory: The sorted directory.
        sources: The inboxes whose file names will be logged. The log is no more readable than they are.

    Attributes:
        entries: The lines about files, oldest first.
        actions: The actions by id, oldest first.
        last_filing: The most recent entry that is its own commit record, and that record.
        parts: By stack path, the entries of its parts, including replaced parts.
        latest: By `to`, the most recent entry.
        by_digest: By `sha256`, the entries, oldest first.
        by_fingerprint: The same by `fingerprint`, and by its scan hash.
        by_stem: The same by file name without its suffix.
        sizes: The values of `size` in `entries`.
        inboxes: The absolute paths of the directories that were sorted from.
        labels: By directory name, the class labels in order of creation.
        class_renames: By former label, the current label. A label that was reused is omitted.
        partial_line: The last line, if it is damaged and has no line ending.
    """

    def __init__(self, directory: str | os.PathLike[str], sources: Sequence[Path] = ()) -> None:
        self.root, self.sources = Path(directory), sources
        self.path, self.summary_path = self.root / SORT_LOG, self.root / SUMMARY_FILE
        self._reset_state()
        self.read_new_lines()

    def _reset_state(self) -> None:
        self._offset = self._line_count = 0
        self._is_restricted = False
        self._last_text = b""
        self._uncommitted: dict[str, list[SortEntry]] = defaultdict(list)
        self._damaged_lines: list[DamagedLine] = []
        self._damage_counts: dict[int, int] = {}  # By `id(entry)`, the number of damaged lines before it.
        self._rewritten_lines: set[DamagedLine] = set()
        self._undone_ids: set[str] = set()
        self.partial_line: DamagedLine | None = None
        self.last_filing: tuple[SortEntry, Action] | None = None
        self._rebuild_indexes([])

    def _rebuild_indexes(self, lines: list[JournalLine]) -> None:
        self._lines: list[JournalLine] = []
        self._indices_by_origin: dict[str, list[int]] = defaultdict(list)
        self._runs: set[str] = set()
        self._run_labels: list[list[str]] | None = None
        self._moved_entry_ids: set[int] = set()
        self._class_actions: list[Action] = []
        self.entries: list[SortEntry] = []
        self.actions: dict[str, Action] = {}
        self.parts: dict[str, list[SortEntry]] = defaultdict(list)
        self.latest: dict[str, SortEntry] = {}
        self.by_digest: dict[str, list[SortEntry]] = {}
        self.by_fingerprint: dict[str, list[SortEntry]] = {}
        self.by_stem: dict[str, list[SortEntry]] = {}
        self.sizes: set[int | None] = set()
        self.inboxes: set[str] = set()
        self.labels: dict[str, str] = {}
        self.class_renames: dict[str, str] = {}
        for line in lines:
            self._index_line(line)

    def read_new_lines(self) -> bool:
        """Index the lines that were appended since the last call, and return whether the log changed."""
        previous_offset = self._offset
        try:
            stream = self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            self._reset_state()
            return previous_offset > 0
        except PermissionError:
            raise FusekitError(
                f"{self.path}: permission denied. A sort log is no more readable than the inboxes that it "
                "lists. Ask its owner for access, or use another directory."
            ) from None
        with stream:
            stream.seek(self._offset - len(self._last_text))
            if stream.read(len(self._last_text)) != self._last_text:  # The file was edited or replaced.
                self._reset_state()
                previous_offset = -1
                stream.seek(0)
            self.partial_line = None
            for text in stream:
                if line := self._parse_line(text):
                    self.apply_lines(line)
                elif text.strip():
                    damaged_line = DamagedLine.parse(text, self._line_count + 1, self._get_last_action_id())
                    if not text.endswith(b"\n"):  # The write may be in progress, so it is parsed again.
                        self.partial_line = damaged_line
                        break
                    self._damaged_lines.append(damaged_line)
                self._offset += len(text)
                self._line_count += text.endswith(b"\n")
                self._last_text = text
        if self._undone_ids:
            self._rebuild_indexes(
                [line for line in self._lines if _get_action_id(line) not in self._undone_ids]
            )
            self._undone_ids.clear()
        return self._offset != previous_offset

    def _parse_line(self, text: bytes) -> JournalLine | None:
        """Parse `text` and update `last_filing`. Return `None` if the line is damaged."""
        with suppress(ValueError):
            fields = json.loads(text)
            if isinstance(fields, dict) and "kind" in fields:
                return Action.model_validate(fields)
            entry = _ENTRY_ADAPTER.validate_python(fields)
            if entry.to.startswith(f"{entry.folder}/"):
                if "transaction" in fields:
                    moves = fields.get("moves")
                    self.last_filing = entry, Action(id=fields["transaction"], kind="place", moves=moves)
                return entry
        return None

    def apply_lines(self, *lines: JournalLine) -> None:
        """Index `lines` in memory, without writing them."""
        for line in lines:
            if isinstance(line, Action):
                if line.undoes:
                    self._undone_ids.add(line.undoes)
                for committed_line in self._uncommitted.pop(line.id, []):
                    self._index_line(committed_line)
                self._index_line(line)
                continue
            if self._damaged_lines:
                self._damage_counts[id(line)] = len(self._damaged_lines)
                if line.by == "model" and not line.action:  # `to` was unused, so that write was interrupted.
                    self._rewritten_lines.update(
                        damaged for damaged in self._damaged_lines if damaged.to == line.to
                    )
            if line.action:
                self._uncommitted[line.action].append(line)
            else:
                self._index_line(line)

    def _index_line(self, line: JournalLine) -> None:
        self._lines.append(line)
        if isinstance(line, Action):
            self.actions[line.id] = line
            if not line.undoes:
                self._update_classes(line)
                moved_entries = filter(None, (self.latest.get(source) for source, _ in line.moves))
                self._moved_entry_ids.update(id(entry) for entry in moved_entries if entry.action != line.id)
            return
        if line.original:
            self.parts[line.original].append(line)
        if not (line.original and line.action):  # A part has its own origin only if it was sorted again.
            for origin in {line.name, line.source} - {""}:
                self._indices_by_origin[origin].append(len(self.entries))
        self.entries.append(line)
        self.latest[line.to] = line
        self.by_digest.setdefault(line.sha256, []).append(line)
        self.by_stem.setdefault(get_stem(line.to), []).append(line)
        for key in filter(None, (line.fingerprint, get_scan_hash(line.fingerprint))):
            self.by_fingerprint.setdefault(key, []).append(line)
        self.sizes.add(line.size)
        if line.source.endswith(suffix := os.sep + line.name.replace("/", os.sep)):
            self.inboxes.add(line.source.removesuffix(suffix))
        if line.run and line.run not in self._runs:
            self._runs.add(line.run)
            self._run_labels = None
        if line.label is not None:
            self.labels[line.folder] = line.label

    def _update_classes(self, action: Action) -> None:
        if not (action.classes or action.emptied or action.renamed):
            return
        self._class_actions.append(action)
        self.class_renames = {
            old: action.renamed.get(new, new)
            for old, new in self.class_renames.items()
            if old not in action.classes.values()
        } | action.renamed
        labels: dict[str, str] = {}
        for directory, label in self.labels.items():  # A renamed class retains its index.
            labels |= action.classes if directory in action.emptied else {directory: label}
        self.labels = labels | action.classes

    def resolve_labels(self, labels: Iterable[str]) -> dict[str, str]:
        """Map the `labels` of one run or data set to their current names, by replaying the class renames.

        After `b` to `c` and then `a` to `b`, the label `b` is ambiguous. It denotes the second class if
        `labels` also contains `c`. A label that a new class has reused denotes that class.
        """
        identity = {label: label for label in labels}
        current = dict(identity)
        for index, action in enumerate(self._class_actions):
            for old, new in action.renamed.items():
                reuse = next(
                    (later for later in self._class_actions[index + 1 :] if old in later.classes.values()),
                    None,
                )
                if not reuse or (reuse.renamed and new not in current.values()):
                    current = {label: new if name == old else name for label, name in current.items()}
        return identity if set(current.values()) == identity.keys() else current

    def read_run_labels(self) -> list[set[str]]:
        """Return the current, case-folded labels of every logged run that still exists."""
        if self._run_labels is None:
            from fusekit.inference.run.directory import Run  # It imports NumPy, which listing must not.

            self._run_labels = []
            for run in self._runs:
                with suppress(FusekitError, OSError):
                    self._run_labels.append(Run(run).labels)
        return [set(map(fold_name, self.resolve_labels(labels).values())) for labels in self._run_labels]

    def was_moved(self, entry: SortEntry) -> bool:
        """Return whether a later action moved the file away from `entry.to`."""
        return id(entry) in self._moved_entry_ids

    def iterate_history(self, origins: Iterable[str]) -> Iterator[SortEntry]:
        """Yield the entries whose `source` or `name` is in `origins`, most recent first."""
        index_lists = (reversed(self._indices_by_origin.get(origin, [])) for origin in origins)
        return (self.entries[index] for index in heapq.merge(*index_lists, reverse=True))

    def find_entry(self, digest: str, origins: Collection[str]) -> SortEntry | None:
        """Return the most recent entry with the content hash `digest` and a source in `origins`."""
        for entry in reversed(self.by_digest.get(digest, [])):
            if (entry.name in origins or entry.source in origins) and not (entry.original and entry.action):
                return entry
        return None

    def _get_last_action_id(self) -> str | None:
        actions = reversed(self.actions.values())
        return next(
            (action.id for action in actions if not (action.undoes or action.id in self._undone_ids)), None
        )

    def list_damaged_lines(self, after: SortEntry | None = None) -> list[DamagedLine]:
        """Return the damaged lines that were not rewritten: all, or those that follow the entry `after`."""
        lines = [*self._damaged_lines[self._damage_counts.get(id(after), 0) :], self.partial_line]
        return [line for line in lines if line and line not in self._rewritten_lines]

    def list_action_targets(self) -> set[str]:
        """Return the paths that actions moved files to, including actions whose commit record is missing."""
        uncommitted = (entry for entries in self._uncommitted.values() for entry in entries)
        return {
            *(entry.to for entry in uncommitted if entry.by == "model"),
            *(
                target
                for action in self.actions.values()
                if action.kind != "place"
                for _, target in action.moves
            ),
        }

    def describe_damage(self) -> str | None:
        """Return a warning with the numbers of the damaged lines, or `None` if there are none."""
        if not (lines := self.list_damaged_lines()):
            return None
        return (
            f"{self.path} is damaged at line {first_few(str(line.number) for line in lines)}. Files that it "
            "may describe count as guesses until a review confirms them. Restore the log from a backup, or "
            "confirm those files and then delete the damaged lines."
        )

    def discard_partial_line(self) -> None:
        """Truncate the file before `partial_line`. The caller must hold the directory's lock."""
        os.truncate(self.path, self._offset)
        self.partial_line = None

    def create_file(self) -> None:
        """Create the log if it is absent, and restrict it to the accounts that can read `sources`."""
        if not self.path.exists():  # The summaries describe a log that was deleted.
            self.summary_path.unlink(missing_ok=True)
        create_shared_file(self.path, sources=self.sources)
        for path in (self.path, self.summary_path):
            restrict_permissions(path, sources=self.sources)
        self._is_restricted = True

    def append_lines(self, *lines: JournalLine, **extra_fields: Any) -> None:
        """Append `lines` with `extra_fields`, and fsync. The caller must hold the directory's lock."""
        if not (self._is_restricted and self.path.exists()):
            self.create_file()
        _append_json_lines(self.path, [_serialize_line(line) | extra_fields for line in lines])
        sync_to_disk(self.path)
        sync_to_disk(self.root)
        self.read_new_lines()
        with suppress(OSError):  # The commit is already durable, and must not fail.
            if not self.summary_path.exists():
                create_shared_file(self.summary_path, sources=[self.path, *self.sources])
                lines = tuple(self._lines)
            _append_json_lines(self.summary_path, list(filter(None, map(_summarize_line, lines))))


def _append_json_lines(path: Path, values: Sequence[object]) -> None:
    size = path.stat().st_size
    try:
        with path.open("r+b") as stream:
            stream.seek(max(0, size - 1))
            separator = "" if stream.read(1) in (b"", b"\n") else "\n"
            stream.write((separator + "".join(json.dumps(value) + "\n" for value in values)).encode())
    except OSError:
        with suppress(OSError):  # A full disk must not leave a partial line, which would count as damage.
            os.truncate(path, size)
        raise


def _serialize_line(line: JournalLine) -> dict[str, Any]:
    if isinstance(line, Action):
        return line.model_dump()
    unset_keys = {key for key in ("fingerprint", "thumbnail") if not getattr(line, key)}
    fields: dict[str, Any] = _ENTRY_ADAPTER.dump_python(line, by_alias=True, exclude=unset_keys)
    return fields


def serialize_entry(entry: SortEntry) -> dict[str, Any]:
    """Return `entry` as the JSON object of its log line."""
    return dict(json.loads(json.dumps(_serialize_line(entry))))


def _summarize_line(line: JournalLine) -> LineSummary | None:
    if isinstance(line, Action):
        return LineSummary(line.undoes) if line.undoes else None
    return LineSummary(line.action, line.sha256, line.size, line.to) if line.by == "model" else None


def _get_action_id(line: JournalLine) -> str | None:
    return line.id if isinstance(line, Action) else line.action


def read_sort_log(folder: str | os.PathLike[str]) -> list[SortEntry]:
    """Return the committed log entries of the sorted directory `folder`, oldest first, or `[]` if none."""
    journal = Journal(folder)
    if warning := journal.describe_damage():
        logger.warning("%s", warning)
    return journal.entries
