"""Finds the images on a PDF page that show text which is missing from its text layer."""

import numpy as np
import pypdfium2 as pdfium

from fusekit.core.records import Word
from fusekit.data.documents import pdf_scans, pdf_words
from fusekit.data.documents.ink import CELL_SIZE, InkMap
from fusekit.data.documents.orientation import count_print_tiles
from fusekit.data.documents.pixels import RelativeBox

MIN_PRINT_TILES = 5
"""About 25 letters of body text. A logo has fewer."""
MAX_COVERED_FRACTION = 0.5
"""An image with more of its strokes under the layer's words is a scan or a background."""


def find_text_images(page: pdfium.PdfPage, ink: InkMap, words: list[Word]) -> list[RelativeBox]:
    """Return the boxes of images with print outside the layer's `words`. Adjacent images form one box."""
    images = pdf_scans.list_images(page)
    if not images:
        return []
    in_image = ink.build_cell_mask(pdf_words.to_relative_boxes(page, list(map(_get_page_bounds, images))))
    covered = ink.build_cell_mask([word.box for word in words])
    if len(ink.find_inked_tiles(ink.strokes & in_image & ~covered)) < MIN_PRINT_TILES:
        return []
    from scipy import ndimage  # Slow to import, and needed only for pages with large images.

    labels, _ = ndimage.label(in_image)
    boxes = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        strokes = ink.strokes & (labels == label)
        is_covered = (strokes & covered).sum() > MAX_COVERED_FRACTION * strokes.sum()
        if not is_covered and _has_print(ink, strokes & ~covered):
            cells = np.array([columns.start, rows.start, columns.stop + 1, rows.stop + 1])
            boxes.append(tuple((cells * CELL_SIZE / (ink.grey.size * 2)).clip(0, 1).tolist()))
    return boxes


def _has_print(ink: InkMap, cells: np.ndarray) -> bool:
    has_ink = len(ink.find_inked_tiles(cells)) >= MIN_PRINT_TILES
    return has_ink and count_print_tiles(ink, cells) >= MIN_PRINT_TILES


def _get_page_bounds(image: pdfium.PdfImage) -> tuple[float, ...]:
    """Return the bounds of `image` in page coordinates. PDFium's are relative to its form XObject."""
    bounds, container = image.get_bounds(), image.container
    while container is not None:
        bounds, container = container.get_matrix().on_rect(*bounds), container.container
    return tuple(bounds)
