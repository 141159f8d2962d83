"""Decide whether a page is warped to correct its skew or perspective."""

import numpy as np
from PIL import Image

from fusekit.data.documents import sheet, skew
from fusekit.data.documents.ink import MIN_SCAN_SIDE, InkMap
from fusekit.data.documents.orientation import count_print_tiles
from fusekit.data.documents.warp import Warp

MIN_PRINT_TILES = 4
MIN_PRINT_FRACTION = 0.1
"""Minimum fraction of inked tiles that contain print. Photos and posters have mostly texture."""
MIN_PAPER_LEVEL = 90
MIN_RELATIVE_PAPER_LEVEL = 0.7
MAX_PAPER_CHROMA = 110


def estimate_warp(page: Image.Image) -> Warp | None:
    """Return the warp that straightens `page`, or `None` if it is aligned or is not printed text."""
    if max(page.size) < MIN_SCAN_SIDE or min(page.size) < MIN_SCAN_SIDE / 8:
        return None
    sample = skew.subsample_pixels(page)
    has_slanted_border, is_aligned = sheet.has_slanted_border(sample), skew.is_axis_aligned(sample)
    if (is_aligned and not has_slanted_border) or not _has_paper_background(page, sample):
        return None
    if has_slanted_border and (warp := sheet.estimate_sheet_warp(InkMap(page))):
        corrected = warp.apply(page)
        if _has_print(corrected) and skew.estimate_line_warp(corrected) is None:
            return warp
    warp = None if is_aligned else skew.estimate_line_warp(page)
    return warp if warp and _has_print(warp.apply(page)) else None


def _has_paper_background(page: Image.Image, sample: np.ndarray) -> bool:
    """Return whether the pixels near the strokes in `sample` are mostly light and not saturated."""
    strokes = skew.find_strokes(sample, 1)
    if not strokes.any():
        return False
    colors = np.atleast_3d(np.asarray(page.resize(sample.shape[::-1], Image.Resampling.NEAREST)))
    paper = np.median(colors[:, 2:][np.roll(strokes, 3, axis=0)], axis=0)
    min_level = max(MIN_PAPER_LEVEL, MIN_RELATIVE_PAPER_LEVEL * np.quantile(sample[::4, ::4], 0.9))
    return bool(paper.mean() >= min_level and np.ptp(paper) <= MAX_PAPER_CHROMA)


def _has_print(page: Image.Image) -> bool:
    ink = InkMap(page)
    # The network recognises letters of up to about 25 pixels, which a close-up exceeds.
    return any(
        count_print_tiles(scaled, scaled.strokes)
        >= max(MIN_PRINT_TILES, MIN_PRINT_FRACTION * len(scaled.find_inked_tiles(scaled.strokes)))
        for scaled in (ink, InkMap(ink.grey.reduce(2)))
    )
