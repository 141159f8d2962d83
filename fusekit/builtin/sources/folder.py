"""The source for directories of documents."""

# Unlike the `Path` predicates, those of `os.path` do not raise for an overlong name.
# ruff: noqa: PTH110, PTH112, PTH113

from collections.abc import Iterator, Mapping, Sequence
from os.path import exists, isdir, isfile
from pathlib import Path
from typing import Any

from fusekit import (
    Dataset,
    File,
    FusekitError,
    InputKind,
    Record,
    Source,
    TextFile,
    pair_texts,
    read_provenance,
)

from .layout import UNSURE_DIRECTORY, DirectoryLayout, Parts
from .listing import (
    DirectoryListing,
    TextDirectory,
    format_note,
    get_stem,
    get_suffix,
    list_related_files,
    normalize_name,
    walk_directory,
)

RecordFile = tuple[str, Mapping[str, File], str | None]
"""A file's name, its record's inputs, and its error."""
ListedFiles = list[tuple[DirectoryListing, list[RecordFile]]]
FileCounts = Mapping[Parts, tuple[int, int]]
"""For each directory, the number of texts that match no document, and the number of documents."""
Indexes = Mapping[Parts, Any]
"""The result of `read_provenance` for each sorted directory."""

# The maximum ratio of documents to texts at which a dataset still counts as text-only: if some class has only
# texts, and if every class has documents.
MAX_DOCUMENT_RATIO, MAX_MIXED_DOCUMENT_RATIO = 0.25, 0.05


class FolderSource(Source):
    """A directory of class directories, optionally nested under `train`, `val` and `test`.

    A sidecar `page.png.txt` or `page.txt` next to `page.png` supplies that file's text. If the remaining
    `.txt` files make up the dataset, rather than being orphaned sidecars, each is a text-only record.

    Args:
        path: The data directory.
        texts: A directory of precomputed texts, with the same relative paths as the documents.
        labelled: If false, `path` is any directory or a single file, and directory names are not classes.
        lone_texts: Whether a `.txt` file that matches no document is a record. By default this is inferred.
    """

    fallback = True

    def __init__(
        self, *, path: Path, texts: Path | None = None, labelled: bool = True, lone_texts: bool | None = None
    ) -> None:
        self.path, self.texts, self.labelled, self.lone_texts = path, texts, labelled, lone_texts

    @classmethod
    def locate(cls, location: str, labelled: bool) -> Mapping[str, Any] | None:
        if labelled:
            return {"path": location} if isdir(Path(location).expanduser()) else None
        # Accept a missing file too, so that it yields a per-record error and other inputs proceed.
        return {"path": location, "labelled": False}

    def check(self) -> None:
        for directory in (self.path if self.labelled else None, self.texts):
            if directory and not isdir(directory):
                raise FusekitError(f"{directory} is not a folder. Check the path.")

    def load(self) -> Dataset:
        self.check()
        if not isdir(self.path):
            return _build_dataset([_build_file_record(self.path)], [])
        listings = list(walk_directory(self.path))
        indexes = {
            listing.parts: read_provenance(listing.path)
            for listing in listings
            if listing.has_log and self.labelled
        }
        lone_texts = _find_lone_texts(listings)
        # Skip the root: a document next to class directories of texts does not make this a scan dataset.
        counts = {
            listing.parts: (len(lone_texts[listing.parts]), len(listing.documents))
            for listing in (listings[1:] if self.labelled else listings)
        }
        has_text_records = (
            self._has_text_records(counts, indexes) if self.lone_texts is None else self.lone_texts
        )
        if has_text_records and self.labelled and _is_text_dataset(counts):
            for listing in listings:  # A few scans would add an image branch to a text model.
                listing.other_files += listing.documents
                listing.documents = []
        is_text_only = has_text_records and not any(listing.documents for listing in listings)
        mirror = TextDirectory(self.texts) if self.texts and not is_text_only else None
        ignored: list[str] = []
        files_by_listing: ListedFiles = []
        for listing in listings:
            text_records = lone_texts[listing.parts] if has_text_records else ()
            files_by_listing.append((listing, list(_collect_files(listing, text_records, mirror, ignored))))
        if self.labelled:
            records, notes = self._build_labelled_records(files_by_listing, ignored, indexes)
        else:
            records, notes = list(_build_unlabelled_records(files_by_listing)), []
        notes += format_note("Left out, as neither a supported document nor the text of one", ignored)
        return _build_dataset(records, notes + (mirror.build_notes() if mirror else []))

    def _has_text_records(self, counts: FileCounts, indexes: Indexes) -> bool:
        """Return whether the texts that match no document are records, rather than orphaned sidecars."""
        text_count, document_count = _sum_counts(counts)
        if not (text_count and document_count):
            return text_count > 0
        if entries := [entry for index in indexes.values() for entry in index.journal.entries]:
            return any(get_suffix(entry.to) == ".txt" for entry in entries)
        if text_count <= document_count or not self.labelled:
            return text_count > document_count
        has_text_class = any(
            directory_text_count and not any(counts[parts[:end]][1] for end in range(1, len(parts) + 1))
            for parts, (directory_text_count, _) in counts.items()
        )
        return has_text_class or document_count <= MAX_MIXED_DOCUMENT_RATIO * text_count

    def _build_labelled_records(
        self, files_by_listing: ListedFiles, ignored: list[str], indexes: Indexes
    ) -> tuple[list[Record], list[str]]:
        inboxes = {(*parts, *inbox.split("/")) for parts, index in indexes.items() for inbox in index.inboxes}
        inbox_files: list[str] = []
        for listing, files in files_by_listing:
            if any(listing.parts[: len(inbox)] == inbox for inbox in inboxes):
                inbox_files += (listing.get_relative_path(name) for name, _, _ in files)
                files.clear()
        record_directories = {listing.parts: None for listing, files in files_by_listing if files}
        layout = DirectoryLayout(self.path, record_directories, indexes)
        class_parents = {class_directory[:-1] for class_directory in layout.classes}
        records: list[Record] = []
        unclassified: list[str] = []
        unsure: list[str] = []
        empty_directories: list[str] = []
        for listing, files in files_by_listing:
            if listing.error:
                raise FusekitError(f"{listing.path}: {listing.error} Make it readable, or move it away.")
            if (class_directory := layout.find_class_directory(listing.parts)) is None:
                is_unsure = UNSURE_DIRECTORY in map(str.lower, listing.parts)
                skipped = unsure if is_unsure else unclassified
                skipped.extend(listing.get_relative_path(name) for name, _, _ in files)
                is_expected = is_unsure or listing.parts in inboxes
                if listing.is_leaf and listing.parts[:-1] in class_parents and not (files or is_expected):
                    empty_directories.append("/".join(listing.parts))
                continue
            label, split = layout.classes[class_directory]
            if index := indexes.get(class_directory[:-1]):
                label = index.get_label(label) or label
            path_splits = [(listing.parts[:end], listing.parts[end:]) for end in range(len(listing.parts))]
            enclosing = [(indexes[start], "/".join(rest)) for start, rest in path_splits if start in indexes]
            for name, inputs, error in files:
                is_model_labelled = any(
                    index.get_provenance(f"{directory}/{name}").labeller != "person"
                    for index, directory in enclosing
                )
                record_id = listing.get_relative_path(name)
                records.append(Record(record_id, inputs, label, split, None, is_model_labelled, error))
        if not records:
            problem = "it holds no documents" + (f", only files such as {ignored[0]}" if ignored else "")
            if skipped := unclassified + unsure + inbox_files:
                problem = f"{skipped[0]} is in no class folder"
            raise FusekitError(f"{self.path}: {problem}. Give each class a folder, as in letter/scan.png.")
        return records, [
            *filter(None, (index.describe_damage() for index in indexes.values())),
            *layout.notes,
            *format_note("Left out, as they are in an inbox", inbox_files),
            *format_note("Left out, as they are in no class folder", unclassified),
            *format_note(f'Left out, as "{UNSURE_DIRECTORY}" is not a class', unsure),
            *format_note("Folders with no documents, which are not classes", empty_directories),
        ]


def _sum_counts(counts: FileCounts) -> tuple[int, int]:
    return sum(texts for texts, _ in counts.values()), sum(documents for _, documents in counts.values())


def _is_text_dataset(counts: FileCounts) -> bool:
    """Return whether the documents are few, and outnumber the texts in no directory."""
    text_count, document_count = _sum_counts(counts)
    is_few = document_count < text_count and document_count <= max(1, MAX_DOCUMENT_RATIO * text_count)
    return is_few and all(documents <= texts for texts, documents in counts.values())


def _find_lone_texts(listings: list[DirectoryListing]) -> dict[Parts, list[str]]:
    """Return each directory's texts that match no document in it or in its parent (`ocr/1.txt`)."""
    stems = {
        listing.parts: {normalize_name(key) for name in listing.documents for key in (name, get_stem(name))}
        for listing in listings
    }
    lone_texts = {}
    for listing in listings:
        known_stems = stems[listing.parts], stems[listing.parts[:-1]]
        lone_texts[listing.parts] = [
            name
            for name in listing.texts
            if not any(normalize_name(get_stem(name)) in keys for keys in known_stems)
        ]
    return lone_texts


def _collect_files(
    listing: DirectoryListing, text_records: Sequence[str], mirror: TextDirectory | None, ignored: list[str]
) -> Iterator[RecordFile]:
    """Yield the documents and `text_records` of `listing`. Append its other files to `ignored`."""
    ignored += map(listing.get_relative_path, listing.other_files)
    yield from ((name, {"text": TextFile(listing.path / name)}, None) for name in text_records)
    sidecars = list(pair_texts(listing.documents, listing.texts))
    used_texts = {*text_records, *(text for text, _ in sidecars)}
    ignored += (listing.get_relative_path(name) for name in listing.texts if name not in used_texts)
    mirrored = mirror.pair_documents("/".join(listing.parts), listing.documents) if mirror else None
    for index, name in enumerate(listing.documents):
        text, error = mirrored[index] if mirrored else (None, None)
        sidecar, sidecar_error = sidecars[index]
        if sidecar and not text:
            text, error = TextFile(listing.path / sidecar), sidecar_error
        image = File(listing.path / name)
        yield name, {"image": image, "text": text} if text else {"image": image}, error


def _build_unlabelled_records(files_by_listing: ListedFiles) -> Iterator[Record]:
    for listing, files in files_by_listing:
        if listing.error:
            yield Record(str(listing.path), {}, error=listing.error)
        yield from (Record(str(listing.path / name), inputs, error=error) for name, inputs, error in files)


def _build_file_record(path: Path) -> Record:
    if not isfile(path):
        error = "not a regular file." if exists(path) else "no such file or folder."
        return Record(str(path), {}, error=error)
    if get_suffix(path.name) == ".txt":
        return Record(str(path), {"text": TextFile(path)})
    files = _collect_files(list_related_files(path), (), None, [])
    return next(Record(str(path), inputs, error=error) for name, inputs, error in files if name == path.name)


def _build_dataset(records: list[Record], notes: list[str]) -> Dataset:
    kinds: tuple[InputKind, ...] = ("image", "text")
    supplied = [kind for kind in kinds if any(kind in record.inputs for record in records)]
    return Dataset(records, {kind: kind for kind in supplied}, notes)
