"""Distinguishes blank pages from pages with little content. Sizes are in pixels at `VIEW_LIMIT`."""

import numpy as np
from PIL import Image

from fusekit.data.documents.ink import MIN_INK_CONTRAST, MIN_SCAN_SIDE

MIN_REGION_CONTRAST = 14
"""The minimum difference between a large pale region and paper, in grey levels."""
EDGE_FRACTION = 0.008
MARGIN_FRACTION = 0.11
"""The fraction of a side that can contain shadows, punch holes and staples."""
MIN_GLYPH_SIZE = 5
MIN_ISOLATED_GLYPH_SIZE = 9
MAX_GLYPH_GAP = 9
MAX_STREAK_WIDTH = 4


def is_blank(page: Image.Image) -> bool:
    """Return whether `page` contains only speckle, streaks, punch holes, edge shadows and show-through."""
    if max(page.size) < MIN_SCAN_SIDE or min(page.size) < MIN_SCAN_SIDE / 8:
        # A thumbnail or a small crop has no scanning artefacts, so any contrast is content.
        return int(np.ptp(np.reshape(page.getextrema(), (-1, 2)), axis=1).max()) < MIN_REGION_CONTRAST
    coarse_foreground = _compute_foreground_mask(page.reduce(16), MIN_REGION_CONTRAST)
    if _crop_margins(coarse_foreground).mean() > 0.06:
        return False
    foreground = _crop_margins(_compute_foreground_mask(page, MIN_INK_CONTRAST), EDGE_FRACTION)
    # Dirt on a sheet feeder's glass draws a line from edge to edge.
    foreground &= (foreground.mean(axis=0) < 0.9) & (foreground.mean(axis=1, keepdims=True) < 0.9)
    return not (foreground.any() and _has_writing(foreground))


def _crop_margins(values: np.ndarray, fraction: float = MARGIN_FRACTION) -> np.ndarray:
    rows, columns = (int(side * fraction) for side in values.shape)
    return values[rows : values.shape[0] - rows, columns : values.shape[1] - columns]


def _compute_foreground_mask(page: Image.Image, min_contrast: int) -> np.ndarray:
    foreground = np.zeros((page.height, page.width), bool)
    for channel in map(np.asarray, page.split()):
        paper = int(np.median(channel[::4, ::4]))
        foreground |= (channel < paper - min_contrast) | (channel > paper + min_contrast)
    return foreground


def _has_writing(foreground: np.ndarray) -> bool:
    """Return whether the connected components of the `foreground` mask include a glyph or a word."""
    from scipy import ndimage  # Slow to import, and needed only for nearly empty pages.

    labels, _ = ndimage.label(foreground, np.ones((3, 3)))
    central_labels = set(_crop_margins(labels)[_crop_margins(foreground)].tolist())
    fragments = np.zeros_like(foreground)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        short_side, long_side = sorted(side.stop - side.start for side in box)
        if long_side < MIN_GLYPH_SIZE:
            continue
        component = labels[box] == label
        area = int(component.sum())
        is_solid = area > 0.5 * short_side * long_side
        is_thin = short_side < MAX_STREAK_WIDTH + long_side / 40 and area < MAX_STREAK_WIDTH * long_side
        is_streak = is_thin and long_side > 10 * MAX_STREAK_WIDTH
        is_spot = is_solid and long_side < 2 * short_side
        is_glyph_sized = long_side >= MIN_ISOLATED_GLYPH_SIZE * (3 if is_solid else 1)
        if label in central_labels and is_glyph_sized and not is_streak:
            return True
        if not (is_streak or (is_spot and _count_stroke_crossings(component) == 1)):
            fragments[box] |= component
    # Smaller fragments count if they form a word away from the edge: at least three adjacent strokes.
    groups, _ = ndimage.label(ndimage.maximum_filter(fragments, MAX_GLYPH_GAP))
    edge_labels = {*groups[[0, -1]].ravel().tolist(), *groups[:, [0, -1]].ravel().tolist()}
    return any(
        _count_stroke_crossings(fragments[box]) >= 3
        and min(fragments[box].shape) >= MIN_GLYPH_SIZE + MAX_GLYPH_GAP - 1
        for label, box in enumerate(ndimage.find_objects(groups), 1)
        if label not in edge_labels
    )


def _count_stroke_crossings(mask: np.ndarray) -> int:
    """Return the maximum number of foreground runs in any row or column of `mask`."""
    starts = (np.diff(mask.view(np.int8), axis=axis, prepend=0) == 1 for axis in (0, 1))
    return max(int(axis_starts.sum(axis).max()) for axis, axis_starts in enumerate(starts))
