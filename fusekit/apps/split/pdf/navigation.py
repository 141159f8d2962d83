"""Reduces a PDF's bookmarks and page labels to those of the selected pages."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pikepdf
from pikepdf import Dictionary, Name, Object, OutlineItem, Pdf

from fusekit.apps.split.pdf.selection import ObjectCopier, SourceIndex
from fusekit.data.documents.pdf_objects import ObjectId, get_dictionary, get_list, iter_tree

MAX_OUTLINE_DEPTH = 32
OutlinePath = tuple[int, ...]
"""The index of a bookmark among its siblings, at each level."""


class Bookmarks:
    """A PDF's bookmarks, indexed by the page that each opens."""

    def __init__(self, source: Pdf, source_index: SourceIndex) -> None:
        self._source_index = source_index
        self._by_page: dict[ObjectId, list[tuple[OutlinePath, OutlineItem, list[Any]]]] = defaultdict(list)
        with suppress(pikepdf.OutlineStructureError, AttributeError, TypeError, ValueError):
            self._index_items(source.open_outline(max_depth=MAX_OUTLINE_DEPTH).root, ())

    def copy_items(self, pages: Sequence[Object], copier: ObjectCopier) -> list[OutlineItem]:
        """Copy the bookmarks of `pages`. The children of any other bookmark move up a level."""
        entries = [entry for page in pages for entry in self._by_page.get(page.objgen, ())]
        roots: list[OutlineItem] = []
        children: dict[OutlinePath, list[OutlineItem]] = {(): roots}
        for path, item, destination in sorted(entries, key=lambda entry: entry[0]):
            copy = OutlineItem(item.title, copier.copy_graph(destination), color=item.color, flags=item.flags)
            copy.is_closed = item.is_closed
            parent_path = path[:-1]
            while parent_path not in children:
                parent_path = parent_path[:-1]
            children[parent_path].append(copy)
            children[path] = copy.children
        return roots

    def _index_items(self, items: list[OutlineItem], parent_path: OutlinePath) -> None:
        for index, item in enumerate(items):
            destination: Any = item.destination
            if isinstance(item.action, Object) and item.action.get("/S") == Name.GoTo:
                destination = item.action.get("/D")
            if destination := self._source_index.resolve_destination(destination):
                self._by_page[destination[0].objgen].append(((*parent_path, index), item, destination))
            self._index_items(item.children, (*parent_path, index))


class PageLabels:
    """The page numbers that a viewer displays, such as "iv" or "A-2", as ranges of pages."""

    def __init__(self, source: Pdf) -> None:
        self._ranges: dict[int, Dictionary] = {}
        for node in iter_tree([get_dictionary(source.Root, "/PageLabels")], "/Kids"):
            items = get_list(node, "/Nums")
            for start, label in zip(items[::2], items[1::2], strict=False):
                if isinstance(start, int) and isinstance(label, Dictionary):
                    self._ranges[start] = label
        self._starts = sorted(self._ranges)

    def select_labels(self, indices: Sequence[int]) -> dict[str, Any] | None:
        """Return /PageLabels for a part with the pages at the 0-based `indices`, if the source has labels."""
        items: list[Any] = []
        for part_index, index in enumerate(indices):
            range_count = bisect_right(self._starts, index)
            start = self._starts[range_count - 1] if range_count else 0
            label = self._ranges.get(start, Dictionary(S=Name.D))
            number = index - start + (first if isinstance(first := label.get("/St"), int) else 1)
            items += [part_index, {"/S": label.get("/S"), "/P": label.get("/P"), "/St": number}]
        return {"/Nums": items} if self._ranges else None
