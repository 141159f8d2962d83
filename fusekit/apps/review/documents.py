"""Merges an inbox and its sorted directory into one index, with ids that are stable across moves."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fusekit.apps.sort.documents import FiledDocument
from fusekit.apps.sort.inbox_listing import load_inbox
from fusekit.apps.sort.journal import Action, SortEntry
from fusekit.apps.sort.naming import UNSURE_DIRECTORY
from fusekit.core.records import File, Record, TextFile
from fusekit.core.storage.cache import compute_digest
from fusekit.inference.run.manifest import RunManifest

ID_LENGTH = 20


@dataclass(frozen=True, slots=True)
class ReviewDocument:
    """One document of a review.

    Attributes:
        id: A hash. Sorting by it gives a random order that is the same in every session.
        name: The path relative to the inbox, or else the file name.
        record: The inputs for the model. `record.id` is the file's path.
        is_from_inbox: `False` for an example that was in the sorted directory before any sort or review.
        filed: The document's state in the sorted directory, if it is there.
    """

    id: str
    name: str
    record: Record
    is_from_inbox: bool
    filed: FiledDocument | None = None

    @property
    def path(self) -> Path:
        """The path of the filed copy, or else of the inbox file."""
        return self.filed.path if self.filed else Path(self.record.id)

    @property
    def label(self) -> str | None:
        return self.filed.label if self.filed else None

    @property
    def entry(self) -> SortEntry | None:
        """The latest log entry for the document."""
        return self.filed.entry if self.filed else None

    @property
    def sha256(self) -> str | None:
        """The content hash from the log, or else from the file."""
        return self.entry.sha256 if self.entry else _get_digest(get_document_file(self.record))

    @property
    def is_reviewed(self) -> bool:
        """Whether the user has labelled the document or set it aside."""
        return self.filed is not None and self.filed.labeller == "person"

    @property
    def decision(self) -> str | None:
        """The user's label: "" if the document is set aside, and `None` if it is not reviewed."""
        return (self.label or "") if self.is_reviewed else None


@dataclass(frozen=True)
class ReviewSnapshot:
    """The immutable state of a review after one action.

    Attributes:
        root: The sorted directory.
        documents: By id, in ascending order.
        classes: In the order of their number keys.
        class_renames: Maps the old name of a renamed or merged class to its current name.
        last_action: The action that the next undo reverts.
        logged_sample: The content hashes that the log records as the random sample.
    """

    inbox: Path
    root: Path
    documents: dict[str, ReviewDocument]
    classes: list[str]
    class_renames: dict[str, str]
    last_action: Action | None
    logged_sample: frozenset[str]

    @property
    def reviewed_labels(self) -> set[str]:
        """The classes to which the user has assigned a document."""
        return {document.decision for document in self.documents.values() if document.decision}


def get_document_file(record: Record) -> File | None:
    file = record.inputs.get("image") or record.inputs.get("text")
    return file if isinstance(file, File) else None


class DocumentIndex:
    """The documents in `inbox` when the review started, excluding a nested sorted directory `root`."""

    def __init__(self, inbox: Path, root: Path, manifest: RunManifest | None = None) -> None:
        self.dataset = load_inbox(inbox, manifest)
        self._by_source: dict[str, ReviewDocument] = {}
        # If the inbox is the `unsure` directory, all of its documents are already filed.
        is_inbox_in_root = inbox.is_relative_to(root) and inbox != root / UNSURE_DIRECTORY
        for record in self.dataset.records:
            source = Path(record.id).resolve()
            if is_inbox_in_root or not source.is_relative_to(root):
                name = Path(record.id).relative_to(inbox).as_posix()
                self._by_source.setdefault(str(source), ReviewDocument(_compute_id(name), name, record, True))
        self._filed: dict[str, ReviewDocument] = {}
        self._hashes_by_name: dict[str, str] = {}
        self._originals: dict[str, File] = {}

    def merge_documents(self, filed_documents: list[FiledDocument]) -> dict[str, ReviewDocument]:
        """Return the inbox's documents merged with `filed_documents`, by id in ascending order."""
        unfiled, documents = dict(self._by_source), {}
        previous, self._filed = self._filed, {}
        for filed in filed_documents:
            document = previous.get(filed.relative_path)
            if not document or document.filed != filed:
                document = self._create_document(filed)
            self._filed[filed.relative_path] = document
            if (entry := filed.entry) and entry.source in unfiled and self._is_part_of_inbox_file(filed):
                del unfiled[entry.source]
            if document.id in documents:  # A user copied a filed document.
                document = replace(document, id=_compute_id(filed.relative_path), is_from_inbox=False)
            documents[document.id] = document
        documents = {document.id: document for document in unfiled.values()} | documents
        return {key: documents[key] for key in sorted(documents)}

    def _is_part_of_inbox_file(self, filed: FiledDocument) -> bool:
        """Return whether `filed` was cut from the file now at its source path, by content hash."""
        if not ((entry := filed.entry) and entry.original):
            return False
        original = self._originals.setdefault(entry.original, File(filed.root / entry.original))
        return _get_digest(get_document_file(self._by_source[entry.source].record)) in (
            _get_digest(original),
            None,
        )

    def _create_document(self, filed: FiledDocument) -> ReviewDocument:
        inputs: dict[str, File] = {"image": File(filed.path)}
        if filed.path.suffix.lower() == ".txt":
            inputs = {"text": TextFile(filed.path)}
        elif filed.text_path:
            inputs["text"] = TextFile(filed.root / filed.text_path)
        record, entry = Record(str(filed.path), inputs), filed.entry
        if not (entry and entry.source):
            # The log has no hash for it before its first move. Name, size and mtime survive a move.
            return ReviewDocument(
                _compute_id(filed.path.name, _get_stat_key(filed.path)), filed.path.name, record, False, filed
            )
        original = self._by_source.get(entry.source)
        if entry.original:
            name = f"{entry.name}, {_format_page_range(entry)}"
            return ReviewDocument(_compute_id(name, entry.sha256), name, record, True, filed)
        if original and _get_digest(get_document_file(original.record)) in (entry.sha256, None):
            return replace(original, record=record, filed=filed)
        # It is no longer in the inbox, where another file may now have its name.
        owns_name = not original and self._hashes_by_name.setdefault(entry.name, entry.sha256) == entry.sha256
        key = _compute_id(entry.name) if owns_name else _compute_id(entry.name, entry.sha256)
        return ReviewDocument(key, entry.name, record, True, filed)


def _compute_id(*parts: object) -> str:
    return compute_digest(*parts)[:ID_LENGTH]


def _format_page_range(entry: SortEntry) -> str:
    first, last = entry.first_page, entry.last_page
    return f"page {first}" if first == last else f"pages {first} to {last}"


def _get_digest(file: File | None) -> str | None:
    """Return the content hash of `file`, or `None` if it was moved after it was listed."""
    with suppress(OSError):
        return file.digest if file else None
    return None


def _get_stat_key(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
