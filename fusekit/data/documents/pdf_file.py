"""Opens and validates PDFs. Callers must hold `PDFIUM_LOCK`."""

import io
import os
import re
from typing import BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from fusekit.core.errors import InputError
from fusekit.data.documents import limits, streams

EOF_MARKER = b"%%EOF"
TRAILER_SEARCH_BYTES = 4096
"""PDFium searches for the trailer only within this distance of the end of the file."""
BLOCK_BYTES = 1 << 20
OBJECT_PATTERN = re.compile(rb"\d+\s+\d+\s+obj\b|\bendstream\b")
COLLECTION_PATTERN = re.compile(rb"/Collection\s*(<<|\d+ \d+ R)")
MAX_PORTFOLIO_COVER_PAGES = 10
MIN_CACHED_PAGE_COUNT = 200
MAX_IDLE_FILES = 4
MAX_LOADED_PAGES = 50


class PdfFile:
    """A PDF that PDFium has parsed."""

    def __init__(self, stream: BinaryIO, has_eof_marker: bool) -> None:
        self.source = streams.StreamProxy(stream)
        self._loaded_page_count = 0
        try:
            self._pdf = pdfium.PdfDocument(self.source)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise InputError("the PDF needs a password. Save a copy without one.") from None
            raise ValueError("not a valid PDF") from error
        try:
            # PDFium would repair a truncated file and render the missing content white.
            if not (has_eof_marker or raw.FPDF_DocumentHasValidCrossReferenceTable(self._pdf)):
                raise ValueError("the PDF has no %%EOF marker")
            if self._pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise InputError("the PDF is an XFA form, which holds no pages. Print it to a new PDF.")
            if _is_portfolio(self._pdf):
                raise InputError(
                    "the PDF is a portfolio of attached documents. Save each as a file of its own."
                )
            if self._pdf.init_forms():
                raw.FPDF_SetFormFieldHighlightAlpha(self._pdf.formenv, 0)
            self.page_count = len(self._pdf)
            limits.check_page_count(self.page_count)
            is_cacheable = self.page_count >= MIN_CACHED_PAGE_COUNT
            self.identity = streams.get_stream_identity(stream) if is_cacheable else None
        except BaseException:
            self._pdf.close()
            raise

    def load_page(self, index: int) -> pdfium.PdfPage:
        self._loaded_page_count += 1
        return self._pdf[index]

    def release(self) -> None:
        """Detach the stream, and close or cache the parsed document. Its pages must already be closed."""
        self.source.stream = None
        # PDFium retains the data of every page that it has loaded.
        if self.identity is None or self._loaded_page_count >= MAX_LOADED_PAGES:
            self._pdf.close()
            return
        _idle_files.append(self)
        if len(_idle_files) > MAX_IDLE_FILES:
            _idle_files.pop(0)._pdf.close()


# Worker threads reopen the file for every page, and PDFium seeks by parsing all preceding pages.
_idle_files: list[PdfFile] = []


def open_pdf(stream: BinaryIO) -> PdfFile:
    """Parse the PDF in `stream`, or reuse a cached parse of the same file."""
    stream, has_eof_marker = _strip_trailing_bytes(stream)
    for file in _idle_files:
        if file.identity == streams.get_stream_identity(stream):
            _idle_files.remove(file)
            file.source.stream = stream
            return file
    return PdfFile(stream, has_eof_marker)


def _strip_trailing_bytes(stream: BinaryIO) -> tuple[BinaryIO, bool]:
    """Return `stream` without non-PDF bytes after `%%EOF`, and whether it ends with that marker."""
    size = stream.seek(0, os.SEEK_END)
    end = _find_last_eof(stream, size)
    if end is None:
        return stream, False
    if size - end < TRAILER_SEARCH_BYTES / 2:
        return stream, True
    stream.seek(end)
    # An incrementally updated or linearised PDF also has intermediate `%%EOF` markers.
    if OBJECT_PATTERN.search(stream.read(TRAILER_SEARCH_BYTES)):
        return stream, False
    stream.seek(0)
    return io.BytesIO(stream.read(end)), True


def _find_last_eof(stream: BinaryIO, size: int) -> int | None:
    """Return the offset just after the last `%%EOF` in `stream`, or `None`."""
    stop, length = size, TRAILER_SEARCH_BYTES
    while stop > 0:
        start = stream.seek(max(0, stop - length))
        offset = stream.read(stop - start + len(EOF_MARKER)).rfind(EOF_MARKER)
        if offset >= 0:
            return start + offset + len(EOF_MARKER)
        stop, length = start, BLOCK_BYTES
    return None


def _is_portfolio(pdf: pdfium.PdfDocument) -> bool:
    """Return whether `pdf` is a collection, whose pages are only a cover for its attachments."""
    if not pdf.count_attachments() or len(pdf) > MAX_PORTFOLIO_COVER_PAGES:
        return False
    # The catalogue may be compressed in the original, but not in a copy that PDFium writes.
    copy = io.BytesIO()
    pdf.save(copy)
    return bool(COLLECTION_PATTERN.search(copy.getbuffer()))
