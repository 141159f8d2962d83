"""Lists the uncertain document boundaries that the user has not resolved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusekit.apps.review.documents import ReviewDocument
from fusekit.apps.sort.stacks import list_part_pages


class UncertainCut(NamedTuple):
    """An uncertain boundary between two pages.

    Attributes:
        documents: Both parts if the stack was cut at the boundary, and otherwise the part that contains it.
        pages: The two adjacent pages, as (index in `documents`, 1-based page number in that document).
    """

    documents: list[ReviewDocument]
    pages: list[tuple[int, int]]


def iter_uncertain_cuts(documents: Iterable[ReviewDocument]) -> Iterator[UncertainCut]:
    """Yield the uncertain boundaries of `documents`, ordered by stack and page."""
    parts_by_original = defaultdict(list)
    for part in documents:
        if (entry := part.entry) and entry.original and entry.first_page and entry.last_page:
            parts_by_original[entry.original].append((list_part_pages(entry), entry.doubtful_pages, part))
    for original in sorted(parts_by_original):
        previous = None
        for pages, uncertain_pages, part in sorted(parts_by_original[original], key=lambda item: item[0]):
            for page in uncertain_pages:
                if page in pages[1:]:
                    index = pages.index(page)
                    yield UncertainCut([part], [(0, index), (0, index + 1)])
                elif page == pages[0] and previous:
                    previous_part, page_count = previous
                    yield UncertainCut([previous_part, part], [(0, page_count), (1, 1)])
            previous = part, len(pages)
