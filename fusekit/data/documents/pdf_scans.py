"""Detects PDF pages that contain only a scanned image, which can be decoded faster."""

import io
import math
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from fusekit.core.interfaces.decoders import SizeLimit
from fusekit.data.documents import limits
from fusekit.data.documents.pixels import (
    compute_jpeg_reduction,
    fit_to_limit,
    rotate_image,
    set_jpeg_reduction,
)

SIMPLE_COLORSPACES = (
    raw.FPDF_COLORSPACE_DEVICEGRAY,
    raw.FPDF_COLORSPACE_DEVICERGB,
    raw.FPDF_COLORSPACE_ICCBASED,
)
MASK_PROBE_SIZE = 64


def list_images(page: pdfium.PdfPage) -> list[pdfium.PdfImage]:
    """Return the image objects of `page`, checking their pixel counts before PDFium decodes them."""
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    for image in images:
        limits.check_pixel_count(image.get_px_size())
    return images


def contains_only_images(page: pdfium.PdfPage) -> bool:
    """Return whether images are the only visible objects on `page`. An invisible OCR layer is ignored."""
    page_objects = (raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page)))
    return raw.FPDFPage_GetAnnotCount(page) == 0 and all(
        raw.FPDFPageObj_GetType(page_object) == raw.FPDF_PAGEOBJ_IMAGE
        or raw.FPDFTextObj_GetTextRenderMode(page_object) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        for page_object in page_objects
    )


def compute_pixels_per_point(image: pdfium.PdfImage) -> float:
    columns, rows = image.get_px_size()
    a, b, c, d, _, _ = image.get_matrix().get()
    return float(max(columns / (math.hypot(a, b) or 1), rows / (math.hypot(c, d) or 1)))


def has_mask(image: pdfium.PdfImage) -> bool:
    """Return whether `image` has a mask, by rendering it. PDFium does not expose masks."""
    original_matrix = image.get_matrix()
    image.set_matrix(pdfium.PdfMatrix(MASK_PROBE_SIZE, 0, 0, MASK_PROBE_SIZE))
    try:
        rendered = raw.FPDFImageObj_GetRenderedBitmap(image.pdf, image.page, image)
    finally:
        image.set_matrix(original_matrix)
    if not rendered:
        return False
    with closing(pdfium.PdfBitmap.from_raw(rendered)) as bitmap:
        has_transparency = bitmap.n_channels == 4 and bitmap.to_numpy()[1:-1, 1:-1, 3].min() < 255
    # A 1-bit stencil is its own mask, so its pixel size already gives the resolution.
    return bool(has_transparency and image.get_metadata().bits_per_pixel > 1)


class EmbeddedJpeg(NamedTuple):
    """A JPEG that fills its page. PDFium would decode it at full size while holding the global lock."""

    content: bytes
    rotation: int

    @classmethod
    def from_page_image(cls, page: pdfium.PdfPage, image: pdfium.PdfImage) -> "EmbeddedJpeg | None":
        """Extract `image` if it is an unclipped, opaque, axis-aligned JPEG that fills `page`."""
        if image.get_filters() != ["DCTDecode"]:
            return None
        a, b, c, d, left, bottom = image.get_matrix().get()
        columns, rows = image.get_px_size()
        is_extractable = (
            b == c == 0
            and np.allclose((left, bottom, left + a, bottom + d), page.get_bbox(), rtol=0, atol=1)
            and math.isclose(columns * d, rows * a, rel_tol=0.01)
            and raw.FPDFClipPath_CountPaths(raw.FPDFPageObj_GetClipPath(image)) <= 0
            and not raw.FPDFPageObj_HasTransparency(image)
            and image.get_metadata().colorspace in SIMPLE_COLORSPACES
        )
        return cls(bytes(image.get_data()), -page.get_rotation() % 360) if is_extractable else None

    def decode(self, limit: SizeLimit) -> Image.Image | None:
        """Decode the JPEG within `limit`, or return `None` if PDFium must render the page."""
        try:
            image = Image.open(io.BytesIO(self.content), formats=["JPEG"])
            set_jpeg_reduction(image, compute_jpeg_reduction(image.size, limit))
            page = fit_to_limit(image, limit)
            page.load()
        except OSError:
            return None
        # PDFium does not report whether an image is inverted or masked. Such an image is stored dark.
        sample = np.asarray(page.resize((32, 32), Image.Resampling.NEAREST))
        is_usable = page.mode in ("L", "RGB") and np.median(sample) > 128
        return rotate_image(page, self.rotation) if is_usable else None
