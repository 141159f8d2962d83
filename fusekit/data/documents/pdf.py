"""Reads the pages of PDFs with PDFium."""

import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image, ImageChops

from fusekit.core.interfaces.decoders import SizeLimit
from fusekit.core.records import Word
from fusekit.data.documents import pdf_file, pdf_scans, text_layer
from fusekit.data.documents.orientation import Orientation
from fusekit.data.documents.pixels import VIEW_LIMIT, RelativeBox, drop_unused_color, scale_size, set_dpi
from fusekit.data.documents.readers import TextLayerReader

PDFIUM_LOCK = threading.RLock()
"""PDFium is not thread-safe, even across documents. Handles must also be closed under this lock, or the
garbage collector would close them from an arbitrary thread."""

POINTS_PER_INCH = 72
VECTOR_DPI = 300

logging.getLogger("pypdfium2").addHandler(logging.NullHandler())


class PdfReader(TextLayerReader):
    """Reads a PDF, rendering its form fields and annotations."""

    def __init__(self, stream: BinaryIO) -> None:
        self._open_pages: dict[int, pdfium.PdfPage] = {}
        self._layers: dict[int, text_layer.TextLayer] = {}
        with PDFIUM_LOCK:
            self._file = pdf_file.open_pdf(stream)
        self.page_count = self._file.page_count
        self._finalizer = weakref.finalize(self, _close_handles, self._file, self._open_pages, self._layers)

    @contextmanager
    def _open_page(self, index: int) -> Iterator[pdfium.PdfPage]:
        """Yield page `index` under the lock. The last page stays open, to reuse its parsed content."""
        with PDFIUM_LOCK:
            if index not in self._open_pages:
                if self._open_pages:
                    self._layers.clear()
                    self._open_pages.popitem()[1].close()
                self._open_pages[index] = self._file.load_page(index)
            yield self._open_pages[index]

    def render_page(self, index: int, limit: SizeLimit) -> Image.Image:
        """Render page `index` within `limit`. A scan is not rendered above its native resolution."""
        with self._open_page(index) as page:
            width, height = page.get_size()
            images = pdf_scans.list_images(page)
            is_scan = bool(images) and pdf_scans.contains_only_images(page)
            is_single_scan = is_scan and len(images) == 1
            jpeg = pdf_scans.EmbeddedJpeg.from_page_image(page, images[0]) if is_single_scan else None
        image = jpeg.decode(limit) if jpeg else None
        if image is None:
            with self._open_page(index) as page:
                scale = _compute_scale(width, height, limit, images if is_scan else [])
                image = _rasterize_page(page, scale_size(width, height, scale))
        image = drop_unused_color(image)
        set_dpi(image, image.width / width * POINTS_PER_INCH)
        return image

    @contextmanager
    def _open_text_layer(self, index: int, image: Image.Image) -> Iterator[text_layer.TextLayer]:
        with self._open_page(index) as page:
            if index not in self._layers:
                self._layers[index] = text_layer.TextLayer(page, image)
            yield self._layers[index]

    def get_text_rotation(self, index: int, image: Image.Image, detected: Orientation | None) -> int | None:
        with self._open_text_layer(index, image) as layer:
            return layer.rotation if layer.overrides_orientation(detected) else None

    def read_valid_words(self, index: int, image: Image.Image, rotation: int) -> list[Word] | None:
        with self._open_text_layer(index, image) as layer:
            return layer.words if layer.can_replace_ocr(rotation) else None

    def find_text_images(self, index: int, image: Image.Image) -> list[RelativeBox]:
        with self._open_text_layer(index, image) as layer:
            return layer.find_text_images()

    def close(self) -> None:
        self._finalizer()


def _close_handles(
    file: pdf_file.PdfFile, pages: dict[int, pdfium.PdfPage], layers: dict[int, text_layer.TextLayer]
) -> None:
    with PDFIUM_LOCK:
        layers.clear()
        while pages:
            pages.popitem()[1].close()
        file.release()


def _compute_scale(width: float, height: float, limit: SizeLimit, scans: list[pdfium.PdfImage]) -> float:
    """Return the pixels per point for a page of `width` by `height` points that consists of `scans`."""
    max_scale = limit.compute_scale(width, height)
    vector_scale = max(VECTOR_DPI / POINTS_PER_INCH, VIEW_LIMIT.compute_scale(width, height))
    native_scale = max(map(pdf_scans.compute_pixels_per_point, scans), default=vector_scale)
    # A mixed raster content scan has low-resolution colours and a high-resolution text mask.
    if native_scale < 0.9 * min(max_scale, vector_scale) and any(map(pdf_scans.has_mask, scans)):
        native_scale = vector_scale
    return min(native_scale, max_scale)


def _rasterize_page(page: pdfium.PdfPage, size: tuple[int, int]) -> Image.Image:
    # `page.render` rounds the size up, which would resample a scan that fits exactly.
    with closing(pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        arguments = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*arguments)
        if page.formenv:
            raw.FPDF_FFLDraw(page.formenv, *arguments)
        rendered = Image.frombytes("RGB", size, bitmap.buffer, "raw", "BGRX", bitmap.stride)
    # PDFium omits an image that it cannot decode, so the page would be classified as blank.
    sample = rendered.resize((64, 64), Image.Resampling.NEAREST)  # Conclusive for nearly every page.
    if not any(ImageChops.invert(region).getbbox() for region in (sample, rendered)):
        for image in pdf_scans.list_images(page):
            if not (decoded := raw.FPDFImageObj_GetBitmap(image)):
                raise ValueError("its image does not decode")
            raw.FPDFBitmap_Destroy(decoded)
    return rendered
