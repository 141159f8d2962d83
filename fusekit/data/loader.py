"""Opens a record and selects the pages that the model reads."""

from itertools import pairwise

import numpy as np

from fusekit.data.pages import Page
from fusekit.data.record_content import RecordContent


class RecordLoader(RecordContent):
    """A context manager that loads the pages of one record."""

    def sample_pages(self) -> list[Page]:
        """Return evenly spaced non-blank pages up to the page limit, or the first page if all are blank."""
        first_page = Page(self, 0)
        page_limit = self.reader.settings.get_page_limit(first_page.page_count)
        starts = np.linspace(0, first_page.page_count - 1, page_limit).round().astype(int).tolist()
        selected = []
        for start, stop in pairwise([*starts, first_page.page_count]):
            pages = (Page(self, index) if index else first_page for index in range(start, stop))
            if page := next((page for page in pages if not page.is_blank), None):
                selected.append(page)
        return selected or [first_page]
