"""Batched encoding of records, shared by training and prediction."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from fusekit.core.errors import InputError
from fusekit.core.parallel import cores, map_parallel
from fusekit.core.records import File, Record, TextFile
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import InputReader
from fusekit.inference.backends.interface import BaseBranch, EncodingItem


@dataclass
class EncodedDocument:
    """The pages of `record` that receive one prediction.

    Attributes:
        items: For each preprocessed branch, one item per page, or `None` where the input is absent.
        error: The message of the `InputError` that aborted processing, if any.
    """

    record: Record
    pages: list[Page] = field(default_factory=list)
    items: dict[str, list[EncodingItem | None]] = field(default_factory=dict)
    error: str | None = None

    @property
    def has_file(self) -> bool:
        """Whether `record` has an input that needs decoding, unlike text and table cells."""
        return any(
            isinstance(value, File) and not isinstance(value, TextFile)
            for value in self.record.inputs.values()
        )

    @contextmanager
    def capture_input_error(self) -> Iterator[None]:
        """Store an `InputError` from the block in `error`, and discard `pages` and `items`."""
        try:
            yield
        except InputError as error:
            self.error = str(error)
            self.pages, self.items = [], {}

    def preprocess_pages(self, branches: Iterable[BaseBranch]) -> None:
        """Add items for those `branches` that have none yet."""
        pending = [branch for branch in branches if branch.name not in self.items]
        # Only OCR is slow enough to justify threads within one document.
        needs_ocr = any(page.needs_ocr(branch.input_spec) for page in self.pages for branch in pending)
        map_pages = map_parallel if needs_ocr else map
        with self.capture_input_error():
            rows = list(
                map_pages(lambda page: [branch.preprocess_page(page) for branch in pending], self.pages)
            )
            self.items |= {branch.name: [row[index] for row in rows] for index, branch in enumerate(pending)}

    def get_items(self, branch: BaseBranch) -> list[EncodingItem | None]:
        """Return one item per page, with `None` throughout if `branch` has not been preprocessed."""
        return self.items.get(branch.name) or [None] * len(self.pages)

    def stack_encodings(self, branch: BaseBranch) -> tuple[np.ndarray, np.ndarray]:
        """Return the [pages, width] encodings of `branch`, with zeros where absent, and the [pages] mask."""
        items = self.get_items(branch)
        return branch.stack_encodings(items), np.array([item is not None for item in items], bool)


@contextmanager
def open_documents(
    reader: InputReader, records: Sequence[Record], page_indices: range | None = None
) -> Iterator[list[EncodedDocument]]:
    """Yield one document of sampled pages per record or, with `page_indices`, one document per page."""
    documents, loaders = [], []
    try:
        for record in records:
            record_documents = [EncodedDocument(record)]
            with record_documents[0].capture_input_error():
                loaders.append(loader := RecordLoader(reader, record))
                if page_indices is None:
                    record_documents[0].pages = loader.sample_pages()
                else:
                    record_documents = [
                        EncodedDocument(record, [Page(loader, index)]) for index in page_indices
                    ]
            documents += record_documents
        yield documents
    finally:
        for loader in loaders:
            loader.close()


def encode_documents(
    reader: InputReader, documents: Sequence[EncodedDocument], branches: Iterable[BaseBranch]
) -> None:
    """Run each of `branches` once over the preprocessed pages of all `documents`."""
    for branch in branches:
        items = [item for document in documents for item in document.items.get(branch.name, [])]
        branch.encode_batch(items, reader.cache)


def batch_records(records: Sequence[Record], batch_size: int) -> Iterator[list[Record]]:
    """Split `records` into batches of at most `batch_size`, and smaller ones if cores would be idle."""
    # `cores()` reads the cgroup limits, which takes longer than predicting one table row.
    balanced_size = len(records) // (2 * cores()) if len(records) > 1 else 1
    return map(list, batched(records, max(1, min(batch_size, balanced_size))))
