"""Detects the patch codes of separator sheets: four parallel bars, two wide and two narrow."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from fusekit.core.storage.cache import compute_digest
from fusekit.data.pages import Page

CACHE_VERSION = 1
"""Increment when a change to this module can change the result of `detect_patch_code`."""
STRIP_COUNT = 56
"""The long side of a page is scanned in this many strips, each about 5 mm high on A4."""
MIN_LENGTH = 23
"""The length of a bar, in narrow bar widths. The shortest standard code is 2 inches long, which is 25."""
MIN_STRIPS, SUFFICIENT_STRIPS = 3, 8
"""Bars that cross `SUFFICIENT_STRIPS` strips are long enough at any width."""
MAX_SLOPE = 1 / 6
NARROW_WIDTH_RANGE = (0.003, 0.02)
"""The range of a narrow bar's width, as a fraction of the long side: 2 mm on sheets from A2 to A7."""
WIDE_RATIO_RANGE = (1.8, 3.4)
MIN_QUIET_ZONE = 2.0
"""The blank margin on both sides, in narrow bar widths. It distinguishes a patch code from a barcode."""
MIN_BAR_THICKNESS, MAX_BAR_THICKNESS = 0.0027, 0.055
"""Ink whose thickness is between these fractions of the long side is a bar or a sheet's large title."""
MAX_TEXT_COVERAGE = 0.012
"""The fraction of a separator sheet's area that its title and instructions may cover."""
INK_THRESHOLD = 0.63
"""Pixels darker than this fraction of the background brightness are ink."""


def detect_patch_code(page: Page) -> tuple[bool, bool]:
    """Return whether `page` has a patch code, and whether it has almost no other content. Cached."""
    if page.loader.file is None:
        return False, False

    def detect_code() -> tuple[bool, bool]:
        image = page.loader.get_view(page.index).image
        narrow_width = find_narrow_width(image)
        return (True, _has_only_bars(image, narrow_width)) if narrow_width else (False, False)

    return page.reader.cache.get_or_compute(
        "pages", compute_digest(page.cache_key, "patch code", CACHE_VERSION), detect_code
    )


def find_narrow_width(page: Image.Image) -> float | None:
    """Return the width in pixels of a narrow bar of the page's patch code, or `None` if it has no code."""
    dark = np.asarray(page.convert("L")) < 128
    return _find_vertical_code(dark) or _find_vertical_code(dark.T)


def _find_vertical_code(dark: np.ndarray) -> float | None:
    """Track codes through consecutive strips. A code's own bar width sets the scale, not the paper size."""
    side = max(dark.shape)
    height = max(1, side // STRIP_COUNT)
    strips = dark[: len(dark) // height * height].reshape(-1, height, dark.shape[1])
    strip_counts: dict[int, dict[int, int]] = defaultdict(dict)
    for strip, left, narrow_width in _find_cross_sections(strips.sum(1, dtype=np.uint16) / height, side):
        previous_counts = strip_counts[strip - 1].items()
        count = 1 + max(
            (count for x, count in previous_counts if abs(x - left) <= MAX_SLOPE * height + 1), default=0
        )
        strip_counts[strip][left] = count
        # The strip at each end is only partly crossed, and is not counted.
        if count >= SUFFICIENT_STRIPS or (
            count >= MIN_STRIPS and (count + 2) * height >= MIN_LENGTH * narrow_width
        ):
            return narrow_width
    return None


def _find_cross_sections(ink: np.ndarray, side: int) -> Iterable[tuple[int, int, float]]:
    """Return (strip, left edge, narrow width) of each match, from [strips, columns] of ink fractions."""
    strips, columns = np.nonzero(np.diff(ink > 0.5, prepend=False, append=False))
    if len(columns) < 8:
        return []
    # Concatenate the strips with padding, so that no match spans two and the margins count as background.
    edges = np.r_[-side, columns + strips * 2 * side, len(ink) * 2 * side]
    runs = sliding_window_view(np.diff(edges), 9)[::2]  # Margin, four bars with three gaps, margin.
    candidates = np.flatnonzero(
        np.minimum(runs[:, 0], runs[:, 8]) >= MIN_QUIET_ZONE * NARROW_WIDTH_RANGE[0] * side
    )
    runs, strips, columns = (
        runs[candidates],
        strips[2 * candidates],
        columns[2 * candidates[:, None] + range(8)],
    )
    bars, gaps = np.sort(runs[:, 1::2]), runs[:, 2:7:2]
    # Ink spreads into the gaps, so a narrow bar and a gap are measured together.
    narrow = (bars[:, :2].mean(1) + gaps.mean(1)) / 2
    matches = (NARROW_WIDTH_RANGE[0] * side <= narrow) & (narrow <= NARROW_WIDTH_RANGE[1] * side)
    matches &= (np.abs(np.c_[bars[:, :2], gaps] / narrow[:, None] - 1) < 0.45).all(1)
    matches &= (WIDE_RATIO_RANGE[0] * narrow <= bars[:, 2]) & (bars[:, 3] <= WIDE_RATIO_RANGE[1] * narrow)
    matches &= np.minimum(runs[:, 0], runs[:, 8]) >= MIN_QUIET_ZONE * narrow
    matches &= (ink[strips[:, None], (columns[:, ::2] + columns[:, 1::2]) // 2] > 0.85).all(1)
    return zip(strips[matches].tolist(), columns[matches, 0].tolist(), narrow[matches].tolist(), strict=True)


def _has_only_bars(page: Image.Image, narrow_width: float) -> bool:
    """Return whether `page` has little ink besides thick bars. A content page may have a code too."""
    from scipy import ndimage

    grey_levels = np.asarray(page.convert("L"))
    ink = grey_levels < INK_THRESHOLD * np.quantile(grey_levels, 0.9)

    def mask_thick_strokes(width: float) -> np.ndarray:
        pixels = max(2, round(width) + 1)
        return ndimage.maximum_filter(ndimage.minimum_filter(ink, pixels), pixels + 4)

    side = max(ink.shape)
    bars = mask_thick_strokes(min(0.5 * narrow_width, MIN_BAR_THICKNESS * side)) & ~mask_thick_strokes(
        max(MAX_BAR_THICKNESS * side, WIDE_RATIO_RANGE[1] * narrow_width)
    )
    return bool((ink & ~bars).mean() <= MAX_TEXT_COVERAGE)
