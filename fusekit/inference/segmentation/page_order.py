"""Detects, from printed page numbers, a stack whose pages were not scanned in reading order.

A gap in the numbers alone proves nothing: OCR misses some, and users leave out pages. The evidence is a page
whose predecessor is missing where it belongs, and is present elsewhere in the stack.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from fusekit.inference.segmentation.text_features import PageTextFeatures, find_number_with_total

NUMBER_ONLY_PATTERN = re.compile(r"\n[ \t]*([1-9]\d?)\s*\Z|\A\s*([1-9]\d?)[ \t\r]*\n")
"""A first or last line that is only a number, as word processors and LaTeX print it by default."""


class PageNumber(NamedTuple):
    """The "2 of 3" on a page. Either value is 0 if it is unknown.

    Attributes:
        is_printed: False for the unnumbered first page of a letter that continues.
        is_number_only: The number has no "page", total or dashes beside it.
    """

    number: int = 0
    total: int = 0
    is_printed: bool = False
    is_number_only: bool = False

    @classmethod
    def from_text(cls, text: str) -> Self:
        features = PageTextFeatures.from_text(text)
        number, total = (
            (features.page_number, features.page_total)
            if features.page_number
            else find_number_with_total(text)
        )
        if number:
            return cls(number, total, True)
        if match := NUMBER_ONLY_PATTERN.search(text):
            return cls(int(match[1] or match[2]), is_printed=True, is_number_only=True)
        return cls(int(features.has_salutation and not features.has_closing))

    def is_predecessor_of(self, page: Self) -> bool:
        is_same_total = self.total == page.total or not self.is_printed
        return self.number > 0 and self.number + 1 == page.number and is_same_total


def find_misordered_pages(pages: Sequence[PageNumber], starts: Collection[int]) -> set[int]:
    """Return the indices of the `pages` that the scan order makes impossible to assign to a document.

    Args:
        pages: The stack's pages, without blank pages and separator sheets.
        starts: The indices at which the model starts a document.
    """
    if 2 * sum(page.is_number_only for page in pages) < len(pages):  # A few bare numbers may be OCR noise.
        pages = [PageNumber() if page.is_number_only else page for page in pages]
    numbers = [page.number for page in pages if page.number]
    if len(starts) == 1 and len(set(numbers)) == len(numbers):
        return set()  # One document that stays whole is complete in any order.
    if _has_separated_sides(pages) or _count_gaps(pages[::-1]) == 0 < _count_gaps(pages):
        return set(range(len(pages)))
    spans = _find_displaced_pairs(pages, starts)
    indices = {index for span in spans for index in span}
    numbered = {index for index, page in enumerate(pages) if page.is_printed and page.total != 1}
    # A fault of the whole scan also affects the documents that have no page numbers.
    is_systematic = len(spans) > 1 and 2 * len(numbered & indices) > len(numbered)
    return set(range(len(pages))) if is_systematic or 2 * len(indices) > len(pages) else indices


def _count_gaps(pages: Sequence[PageNumber]) -> int:
    """Count the later pages that start the stack, or follow a printed number other than their predecessor."""
    return sum(
        page.number > 1 and previous.is_printed and not previous.is_predecessor_of(page)
        for previous, page in pairwise([PageNumber(is_printed=True), *pages])
    )


def _has_separated_sides(pages: Sequence[PageNumber]) -> bool:
    """Detect all fronts before all backs, or the reverse: the numbers change parity only once."""
    numbered = [page for page in pages if page.is_printed and (page.number > 1 or page.total > 1)]
    fronts, backs = ([page for page in numbered if page.number % 2 == parity] for parity in (1, 0))
    paired_fronts = sum(any(front.is_predecessor_of(back) for back in set(backs)) for front in fronts)
    paired_backs = sum(any(front.is_predecessor_of(back) for front in set(fronts)) for back in backs)
    return min(paired_fronts, paired_backs) > 1 and numbered in (fronts + backs, backs + fronts)


def _find_displaced_pairs(pages: Sequence[PageNumber], starts: Collection[int]) -> list[range]:
    """Return the span from each page that lacks its predecessor to the nearest page that could be it."""
    padded, ends = [PageNumber(), *pages, PageNumber()], {*starts, len(pages)}
    triples = list(zip(padded, pages, padded[2:], strict=False))
    # An unnumbered neighbour may be the missing page, unless the model cuts there or the numbers descend.
    without_successor = [
        index
        for index, (previous, page, following) in enumerate(triples)
        if page.number not in (0, page.total)
        and not page.is_predecessor_of(following)
        and (
            index + 1 in ends
            or following.is_printed
            or (page.is_printed and page.is_predecessor_of(previous))
        )
    ]
    spans = []
    for index, (previous, page, following) in enumerate(triples):
        is_descending = following.is_printed and following.is_predecessor_of(page)
        is_displaced = index == 0 or previous.is_printed or is_descending
        if page.number < 2 or previous.is_predecessor_of(page) or not (is_displaced or index in starts):
            continue
        # A cut and a greeting are both weak evidence, and are not enough together.
        candidates = [
            candidate
            for candidate in without_successor
            if pages[candidate].is_predecessor_of(page) and (is_displaced or pages[candidate].is_printed)
        ]
        if candidates:
            nearest = min(
                candidates, key=lambda candidate: (not pages[candidate].is_printed, abs(candidate - index))
            )
            without_successor.remove(nearest)
            spans.append(range(min(index, nearest), max(index, nearest) + 1))
    return spans
