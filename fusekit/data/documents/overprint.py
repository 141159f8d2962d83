"""Finds the copies of text that a PDF draws several times at one position, for bold type or a shadow."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from fusekit.data.documents.pixels import RelativeBox

MAX_OFFSET_FRACTION = 0.4
"""A fraction of a box's shorter side. Legitimate repeated text is offset by at least a whole side."""
GRID_SIZE = 24
"""The side in pixels of the spatial index's cells. Offsets of up to half of it are always found."""
WORD_PREFIX = re.compile(r"(?<!\S)\S{1,3}")


def find_overprinted_items(
    keys: Sequence[Hashable], boxes: Sequence[RelativeBox], page_size: tuple[int, int]
) -> set[int]:
    """Return the indices of items with the same key as an earlier item and nearly the same box origin."""
    width, height = page_size
    key_counts = Counter(keys)
    positions: dict[tuple[Hashable, int, int], list[tuple[float, float]]] = defaultdict(list)
    copies = set()
    for index, (key, (left, top, right, bottom)) in enumerate(zip(keys, boxes, strict=True)):
        if key_counts[key] == 1:
            continue
        x, y = left * width, top * height
        max_offset = MAX_OFFSET_FRACTION * min((right - left) * width, (bottom - top) * height)
        column, row = int(x / GRID_SIZE + 0.5), int(y / GRID_SIZE + 0.5)
        if any(
            abs(x - other_x) <= max_offset and abs(y - other_y) <= max_offset
            for cell in product((key,), (column - 1, column), (row - 1, row))
            for other_x, other_y in positions.get(cell, ())
        ):
            copies.add(index)
        else:
            positions[key, int(x / GRID_SIZE), int(y / GRID_SIZE)].append((x, y))
    return copies


def find_suspect_characters(characters: str) -> Iterator[int]:
    """Yield the indices of word initials that recur in their line, and of the recurrences.

    Copies that PDFium merges into one word are among these, and testing them is cheaper than testing all.
    """
    for match in WORD_PREFIX.finditer(characters):
        start, prefix = match.start(), match[0]
        line_end = characters.find("\n", start) % (len(characters) + 1)
        recurrence = start + 1 if prefix[0] == prefix[1:2] else characters.find(prefix, start + 1, line_end)
        if recurrence > 0:
            yield from (start, recurrence)
