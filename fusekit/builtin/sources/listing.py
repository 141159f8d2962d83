"""Directory traversal, and pairing of documents with their supplied texts."""

# Unlike the `Path` predicates, those of `os.path` do not raise for an overlong name.
# ruff: noqa: PTH110, PTH113

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import exists, isfile
from pathlib import Path

from fusekit import (
    SORT_LOG,
    File,
    FusekitError,
    TextFile,
    first_few,
    get_document_suffixes,
    is_system_name,
    pair_texts,
)


@dataclass(slots=True)
class DirectoryListing:
    """The sorted names of the non-hidden files directly in one directory."""

    path: Path
    parts: tuple[str, ...]
    documents: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    is_leaf: bool = True
    has_log: bool = False
    error: str | None = None

    def get_relative_path(self, name: str) -> str:
        return "/".join((*self.parts, name))


def get_stem(name: str) -> str:
    """Return `name` without its extension."""
    return name.rpartition(".")[0] or name


def get_suffix(name: str) -> str:
    """Return the lowercase extension of `name`, including the dot."""
    return name[len(get_stem(name)) :].lower()


def walk_directory(
    path: Path, parts: tuple[str, ...] = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[DirectoryListing]:
    """Yield a listing of `path` and of every directory below it. Symlinks are followed unless cyclic."""
    listing, subdirectories, ancestors = DirectoryListing(path, parts), [], ancestors or (path.resolve(),)
    document_suffixes = get_document_suffixes()
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        entries, listing.error = [], f"cannot list this folder: {error.strerror}."
    for entry in entries:
        name, suffix = entry.name, get_suffix(entry.name)
        if is_system_name(name):
            listing.has_log |= name == SORT_LOG
        elif entry.is_symlink() and not exists(entry):
            # Keep a broken symlink to a document, so that it is reported like any unreadable file.
            (listing.documents if suffix in document_suffixes else listing.other_files).append(name)
        elif entry.is_dir():
            real_path = (path / name).resolve() if entry.is_symlink() else ancestors[-1] / name
            if not (entry.is_symlink() and any(ancestor.is_relative_to(real_path) for ancestor in ancestors)):
                subdirectories.append((name, real_path))
        elif entry.is_file() and suffix in document_suffixes:
            listing.documents.append(name)
        else:
            (listing.texts if entry.is_file() and suffix == ".txt" else listing.other_files).append(name)
    listing.is_leaf = not subdirectories
    yield listing
    for name, real_path in subdirectories:
        yield from walk_directory(path / name, (*parts, name), (*ancestors, real_path))


def list_related_files(path: Path) -> DirectoryListing:
    """List `path`, its candidate texts and same-stem documents, without scanning the directory."""

    def select_existing(names: list[str]) -> list[str]:
        # On a case-insensitive file system, several names refer to the same file.
        existing = [name for name in reversed(names) if isfile(directory + name)]
        return list({(path.parent / name).stat().st_ino or name.lower(): name for name in existing}.values())

    name, stem, directory = path.name, get_stem(path.name), f"{path.parent}{os.sep}"
    texts = select_existing([base + suffix for base in (name, stem) for suffix in (".txt", ".TXT")])
    if not texts:
        return DirectoryListing(path.parent, (), [name])
    suffixes = get_document_suffixes()
    candidates = [stem + variant for suffix in suffixes for variant in (suffix, suffix.upper())]
    return DirectoryListing(path.parent, (), select_existing([name, *candidates]), texts)


class TextDirectory:
    """A directory tree of texts that mirrors a tree of documents."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # By normalized relative path: the directory's path as stored on disk, and its unpaired texts.
        self.unused_texts: dict[str, tuple[str, list[str]]] = {}
        for listing in walk_directory(path):
            if listing.error:
                raise FusekitError(f"{listing.path}: {listing.error} Correct data.source.texts.")
            if listing.texts:
                directory = "/".join(listing.parts)
                self.unused_texts[normalize_name(directory)] = directory, listing.texts
        self.match_count = 0
        self.unmatched_documents: list[str] = []

    def pair_documents(
        self, directory: str, documents: Sequence[str]
    ) -> list[tuple[File | None, str | None]]:
        """Apply `pair_texts` to all `documents` in the relative path `directory`."""
        key = normalize_name(directory)
        subpath, texts = self.unused_texts.get(key, (directory, []))
        pairs = list(pair_texts(documents, texts))
        paired_texts = {text for text, _ in pairs}
        self.unused_texts[key] = subpath, [text for text in texts if text not in paired_texts]
        for name, (text, _) in zip(documents, pairs, strict=True):
            if text:
                self.match_count += 1
            else:
                self.unmatched_documents.append(f"{directory}/{name}".lstrip("/"))
        return [(TextFile(self.path / subpath / text) if text else None, error) for text, error in pairs]

    def build_notes(self) -> list[str]:
        """Return notes on the unmatched documents and texts. Raise `FusekitError` if nothing matched."""
        unused_texts = [
            f"{subpath}/{name}".lstrip("/") for subpath, names in self.unused_texts.values() for name in names
        ]
        if self.unmatched_documents and not self.match_count:
            raise FusekitError(
                f"{self.path} holds no text for any document: {self.unmatched_documents[0]} would need "
                f"{get_stem(self.unmatched_documents[0])}.txt there. Correct data.source.texts."
            )
        return [
            *format_note(f"Documents with no text in {self.path.name}", self.unmatched_documents),
            *format_note(f"Texts in {self.path.name} that match no document", unused_texts),
        ]


def format_note(heading: str, names: Sequence[str]) -> list[str]:
    """Return one note with the count and a few of `names`, or an empty list if `names` is empty."""
    return [f"{heading} ({len(names):,}): {first_few(names)}"] if names else []


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)
