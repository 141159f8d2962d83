"""Join and cut the filed parts of a stack by writing new parts. Entries must have their current paths."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, UNSURE_DIRECTORY
from fusekit.apps.sort.stacks import PartWriter, list_part_pages, set_page_range
from fusekit.apps.sort.store import DocumentStore
from fusekit.apps.sort.transaction import Transaction
from fusekit.core.errors import InputError
from fusekit.core.records import File
from fusekit.data.documents import Document


def stage_join(store: DocumentStore, transaction: Transaction, parts: Sequence[SortEntry]) -> None:
    """Replace two adjacent `parts` with one, which is written from the retained stack."""
    first, second = sorted(parts, key=lambda part: part.first_page or 0)
    left, right = list_part_pages(first), list_part_pages(second)
    separators = sorted({*first.separators, *second.separators})
    is_same_stack = first.original and first.original == second.original and left[-1] < right[0]
    if not (is_same_stack and set(range(left[-1] + 1, right[0])) <= set(separators)):
        raise InputError(f"{first.to} and {second.to} are not neighbouring parts of one stack.")
    doubtful_pages = sorted({*first.doubtful_pages, *second.doubtful_pages} - {right[0]})
    joined = set_page_range(first, left[0], right[-1], separators, doubtful_pages)
    transaction.archive_documents([first, second])
    stack, reason = _get_stack_entry(store, first), "joined in a review"
    if archive_paths := transaction.archived_edits.values():
        reason += f", without the edits, which are kept in {' and '.join(archive_paths)}"
    _write_unlabelled_parts(store, transaction, stack, stack, [joined], reason)


def stage_cut(store: DocumentStore, transaction: Transaction, part: SortEntry, page: int) -> None:
    """Cut `part` before the stack's `page`. Both halves are written from its file, including any edits."""
    with Document(File(store.root / part.to)) as document:
        page_count = document.page_count
    if part.original:
        stack = _get_stack_entry(store, part)
        transaction.archive_documents([part])
    else:
        stack = _convert_to_stack(store, transaction, part)
        part = set_page_range(part, 1, page_count, (), ())
    pages = list_part_pages(part)
    if page_count != len(pages):
        raise InputError(
            f"{part.to} has {page_count} pages, but was filed with {len(pages)}. "
            "Move it to the inbox under a new name, and sort it again."
        )
    if page not in pages[1:]:
        raise InputError(f"{part.to} holds pages {pages[0]} to {pages[-1]}, so page {page} cannot cut it.")
    last, halves = pages[pages.index(page) - 1], []
    for page_range, compare in [((pages[0], last), operator.lt), ((page, pages[-1]), operator.gt)]:
        separators = [number for number in part.separators if compare(number, last)]
        doubtful_pages = [number for number in part.doubtful_pages if compare(number, page)]
        halves.append(set_page_range(part, *page_range, separators, doubtful_pages))
    _write_unlabelled_parts(store, transaction, stack, part, halves, "cut in a review")


def _get_stack_entry(store: DocumentStore, part: SortEntry) -> SortEntry:
    stack = store.journal.latest.get(str(part.original))
    if not stack or store.index.find_copy(stack) != stack.to:
        raise InputError(f"{part.original}, which {part.to} was cut from, is gone or changed. Put it back.")
    return store.relocate_entry(stack, stack.to)


def _convert_to_stack(store: DocumentStore, transaction: Transaction, document: SortEntry) -> SortEntry:
    """Move an uncut `document` to `ORIGINALS_DIRECTORY`, and return its new entry."""
    names = PurePath(document.to).name, document.text and PurePath(document.text).name
    if f"{ORIGINALS_DIRECTORY}/{names[0]}" in store.journal.parts:
        names = store.names.allocate(*names)
    stack = replace(document.at(ORIGINALS_DIRECTORY, *names), label=None, by="model", run=None)
    transaction.move_file(document.to, stack.to)
    if document.text and stack.text:
        transaction.move_file(document.text, stack.text)
    transaction.add_entry(stack)
    path = store.root / document.to
    if (sha256 := File(path).digest) != stack.sha256:  # It was edited after it was filed.
        transaction.add_entry(stack := replace(stack, sha256=sha256, size=path.stat().st_size))
    return stack


def _write_unlabelled_parts(
    store: DocumentStore,
    transaction: Transaction,
    stack: SortEntry,
    source: SortEntry,
    parts: Sequence[SortEntry],
    reason: str,
) -> None:
    """Write `parts` of `stack` to `unsure`, from the file of `source`: the stack or one of its parts."""
    path, text = store.root / source.to, store.root / source.text if source.text else None
    writer = PartWriter(store, stack, path, text, () if source is stack else list_part_pages(source))
    fields: dict[str, Any] = dict.fromkeys(["label", "confidence", "pages_read", "run"])
    fields |= {"folder": UNSURE_DIRECTORY, "reason": reason, "by": "model", "confirmations": 0}
    writer.write_parts(transaction, path, [writer.assign_paths(replace(part, **fields)) for part in parts])
