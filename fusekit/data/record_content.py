"""The open document and supplied text of one record, shared by its pages."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

from PIL.Image import Image

from fusekit.core.errors import InputError
from fusekit.core.records import Record
from fusekit.data import documents
from fusekit.data.inputs import get_file_key, get_input_file, get_input_text, split_page_texts
from fusekit.data.reader import IMAGE, OPENING, PAGE_IMAGE, TEXT, WORDS, InputReader

MAX_CACHED_VIEWS = 16


class RecordContent:
    """Thread-safe, lazy access to a record's document. `close` releases the file and the cached images.

    Attributes:
        supplied_texts: The text that the record supplies, per page.
        requires_words: Whether words must be extracted from the document.
        file: The document, or `None` if no input is derived from it.
        has_columns: Whether the model also reads inputs that are not derived from the document.
    """

    def __init__(self, reader: InputReader, record: Record) -> None:
        if record.error:
            raise InputError(record.error)
        self.reader, self.record = reader, record
        specs = reader.input_specs
        requires_text = any(spec.takes == TEXT and reader.may_ocr(spec) for spec in specs)
        text = get_input_text(record, TEXT) if requires_text else None
        self.supplied_texts = [] if text is None else split_page_texts(text)
        self.requires_words = reader.will_ocr([record]) or None in self.supplied_texts
        self.file = get_input_file(record, IMAGE) if self.requires_words or PAGE_IMAGE in specs else None
        document_inputs = {IMAGE, WORDS, TEXT, OPENING} if reader.reads_text else {IMAGE, WORDS}
        column_inputs = {name for spec in specs for name in spec.inputs} - document_inputs
        self.has_columns = any(record.inputs.get(name) for name in column_inputs)
        self._lock = threading.RLock()
        self._document: documents.Document | None = None
        self._views: dict[int, documents.PageView] = {}
        self._ocr_images: dict[int, Image] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._document is not None:
            self._document.close()
        self._document, self._views, self._ocr_images = None, {}, {}

    @cached_property
    def file_key(self) -> str:
        assert self.file is not None
        return get_file_key(self.file)

    @contextmanager
    def open_document(self) -> Iterator[documents.Document]:
        """Yield the open document while holding its lock."""
        assert self.file is not None
        with self._lock:
            self._document = self._document or documents.Document(self.file)
            yield self._document

    def get_view(self, index: int) -> documents.PageView:
        """Return the view of page `index`. The last `MAX_CACHED_VIEWS` are kept for later cascade stages."""
        with self.open_document() as document:
            if index not in self._views:
                if len(self._views) == MAX_CACHED_VIEWS:
                    del self._views[next(iter(self._views))]
                self._views[index] = document.render_view(index)
            return self._views[index]

    def get_ocr_image(self, index: int, rotation: int) -> Image:
        """Return page `index` at OCR resolution. The last image is kept, since OCR may read it in regions."""
        with self.open_document() as document:
            if index not in self._ocr_images:
                self._ocr_images = {index: document.render_for_ocr(index, rotation)}
            return self._ocr_images[index]

    def count_pages(self) -> int:
        """Return the page count without decoding any page."""
        if self.file is None:
            return len(self.supplied_texts) or 1
        with self.open_document() as document:
            return document.page_count
