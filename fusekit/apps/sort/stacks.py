"""File the parts of a multi-document scan (a stack). The stack is retained, and parts are written from it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from fusekit.apps.sort.image_matching import compute_fingerprints
from fusekit.apps.sort.inbox import InboxFile
from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, truncate_name
from fusekit.apps.sort.store import DocumentStore
from fusekit.apps.sort.transaction import Transaction
from fusekit.apps.split.page_copier import PageCopier
from fusekit.core.records import File, TextFile
from fusekit.core.storage.permissions import copy_metadata
from fusekit.data.documents import Document
from fusekit.data.inputs import split_page_texts
from fusekit.inference.prediction import Part


def set_page_range(
    entry: SortEntry, first: int, last: int, separators: Sequence[int], doubtful_pages: Sequence[int]
) -> SortEntry:
    """Return `entry` as the part from page `first` to page `last` of its stack, inclusive."""
    page_count = last - first + 1 - sum(first < page < last for page in separators)
    fields: dict[str, Any] = {"separators": tuple(separators), "doubtful_pages": tuple(doubtful_pages)}
    return replace(entry, first_page=first, last_page=last, pages=page_count, **fields)


def copy_page_range(entry: SortEntry, part: Part | SortEntry) -> SortEntry:
    """Return `entry` with the page range of `part`."""
    first, last = part.first_page or 1, part.last_page or 1
    return set_page_range(entry, first, last, part.separators, part.doubtful_pages)


def list_part_pages(part: SortEntry) -> list[int]:
    """Return the stack's page numbers that `part` contains, which exclude its `separators`."""
    pages = range(part.first_page or 1, (part.last_page or 0) + 1)
    return [page for page in pages if page not in part.separators]


def list_parts(store: DocumentStore, stack_path: str) -> list[SortEntry]:
    """Return the entries of the filed parts of the stack at `stack_path`, with their current paths."""
    index, logged_paths = store.index, {part.to for part in store.journal.parts.get(stack_path, [])}
    paths = sorted(path for path in index.paths if path in logged_paths or index.is_displaced(path))
    entries = ((path, index.match_entry(path)[0]) for path in paths)
    return [
        store.relocate_entry(entry, path) for path, entry in entries if entry and entry.original == stack_path
    ]


def has_parts(store: DocumentStore, stack_path: str) -> bool:
    """Return whether any part of the stack at `stack_path` is still filed."""
    logged_parts = store.journal.parts.get(stack_path, [])
    return (
        any((store.root / part.to).is_file() for part in logged_parts)
        or bool(list_parts(store, stack_path))
        or any(map(store.index.find_copy, logged_parts))  # A part that was cut again is now a stack.
    )


def file_stack(
    store: DocumentStore,
    files: Sequence[InboxFile],
    stack: SortEntry,
    parts: Sequence[SortEntry],
    previous: SortEntry | None,
) -> tuple[SortEntry, list[SortEntry]]:
    """Retain a stack and file its parts in one transaction. Return its entry and those of the new parts.

    Args:
        store: The sorted directory, whose lock must be held.
        files: The stack, and its sidecar if it has one.
        stack: The stack's entry, without paths.
        parts: The entries of the parts, without paths and hashes.
        previous: A filed version of the stack with fewer pages. Its parts are replaced, except those with
            unchanged pages and boundaries.
    """
    file, text = files[0], files[1].path if len(files) > 1 else None
    if previous:
        name = PurePath(previous.to).name
        stack = stack.at(ORIGINALS_DIRECTORY, name, f"{name}.txt" if text else None)
    else:
        stack = stack.at(
            ORIGINALS_DIRECTORY, *store.names.allocate(file.path.name, text.name if text else None)
        )
    obsolete = list_parts(store, stack.to) if previous else []
    filed_by_pages = {tuple(list_part_pages(part)): part for part in obsolete}
    writer, new_parts = PartWriter(store, stack, file.path, text), []
    for part in parts:
        filed = filed_by_pages.get(tuple(list_part_pages(part)))
        is_manual = filed and store.index.get_provenance(filed.to).labeller != "model"
        if filed and (is_manual or filed.doubtful_pages == part.doubtful_pages):
            obsolete.remove(filed)
        else:
            new_parts.append(writer.assign_paths(part))
    if not store.dry_run:
        with store.begin_transaction() as transaction:
            transaction.archive_documents([previous, *obsolete] if previous else [])
            staged_path = transaction.copy_file(file, stack.to)
            if stack.text:
                transaction.copy_file(files[1], stack.text)
            transaction.add_entry(stack)
            writer.write_parts(transaction, staged_path, new_parts)
            transaction.commit_action("split")
        store.refresh()
    return stack, new_parts


class PartWriter:
    """Names and writes the parts of one stack, with the corresponding pages of its sidecar text.

    Args:
        store: The sorted directory.
        stack: The stack's entry.
        source: The file that the parts are written from.
        text: The sidecar of `source`.
        stack_pages: The stack's page numbers that `source` contains, if it is itself a part.
    """

    def __init__(
        self,
        store: DocumentStore,
        stack: SortEntry,
        source: Path,
        text: Path | None,
        stack_pages: Sequence[int] = (),
    ) -> None:
        self._store, self._stack, self._text_path = store, stack, text
        self._source_pages = {page: number for number, page in enumerate(stack_pages, 1)}
        self._page_texts: list[str | None] = []
        if text:
            texts = split_page_texts(TextFile(text).text())
            with Document(File(source)) as document:
                # If the counts differ, the texts cannot be aligned with the pages.
                self._page_texts = texts if len(texts) == document.page_count else []

    def _list_source_pages(self, part: SortEntry) -> list[int]:
        return [self._source_pages.get(page, page) for page in list_part_pages(part)]

    def _get_text(self, part: SortEntry) -> str | None:
        """Return the text of `part`, or `None` unless the sidecar has text for all its pages."""
        pages = self._list_source_pages(part)
        texts = [self._page_texts[page - 1] for page in pages] if self._page_texts else [None]
        return None if None in texts else "".join(f"{text}\f" for text in texts)

    def assign_paths(self, part: SortEntry) -> SortEntry:
        """Return `part` with newly allocated `to` and `text` paths, such as `post-p003-005.pdf`."""
        stack_path = PurePath(self._stack.to)
        stem = f"{truncate_name(stack_path.stem)}-p{part.first_page:03}-{part.last_page:03}"
        text_name = None if self._get_text(part) is None else f"{stem}.txt"
        part = part.at(part.folder, *self._store.names.allocate(stem + stack_path.suffix, text_name))
        return replace(part, original=self._stack.to)

    def write_parts(self, transaction: Transaction, source: Path, parts: Sequence[SortEntry]) -> None:
        """Stage the files and entries of `parts` in `transaction`, copying their pages from `source`."""
        with PageCopier(source) as copier:
            for part in parts:
                copier.write_pages(self._list_source_pages(part), path := transaction.create_file(part.to))
                part = replace(part, sha256=File(path).digest, size=path.stat().st_size)
                transaction.add_entry(replace(part, **compute_fingerprints(path)))
                copy_metadata(source, path)
                if part.text and self._text_path:
                    text_path = transaction.create_file(part.text)
                    text_path.write_bytes((self._get_text(part) or "").encode())
                    copy_metadata(self._text_path, text_path)
