"""Find the four corners of a sheet that was photographed on a darker surface."""

import numpy as np
from PIL import Image, ImageDraw

from fusekit.data.documents.background import compute_otsu_threshold
from fusekit.data.documents.ink import InkMap
from fusekit.data.documents.orientation import count_print_tiles
from fusekit.data.documents.skew import MAX_UNCORRECTED_SKEW
from fusekit.data.documents.warp import Warp

REDUCTION = 4
MIN_SURFACE_CONTRAST = 24
MIN_AREA_FRACTION = 0.08
MIN_FILL_FRACTION = 0.94
MAX_PRINT_TILES_OUTSIDE = 2
INSET_FRACTION = 0.012
"""Removes the blurred edge of the surface, which OCR would read as characters."""


def has_slanted_border(sample: np.ndarray) -> bool:
    """Return whether most of the perimeter of `sample` is a dark border, of uneven width on some side."""
    paper_level = int(np.sort(sample[::8, ::8], axis=None)[-1 - sample.size // 1280])
    is_paper = sample >= paper_level - MIN_SURFACE_CONTRAST
    sides = is_paper, is_paper[:, ::-1], is_paper.T, is_paper[::-1].T
    if np.concatenate([side[:, 0] for side in sides]).mean() >= 0.5:
        return False
    is_paper |= sample > (paper_level + np.median(sample[[0, -1]])) / 2  # In place, so that `sides` follow.
    for side in sides:
        widths = side[side.any(axis=1)].argmax(axis=1)
        if len(widths) >= 6:
            # The medians of the second and fifth sixths are half the side apart.
            first, last = (np.median(part) for part in np.array_split(widths, 6)[1::3])
            if abs(first - last) > 0.75 * MAX_UNCORRECTED_SKEW * len(widths) / 2:
                return True
    return False


def estimate_sheet_warp(ink: InkMap) -> Warp | None:
    """Return the warp that crops to the sheet, or `None` if it is absent, aligned, or has print outside."""
    corners = _find_corners(ink.grey.reduce(REDUCTION))
    if corners is None:
        return None
    corners = corners * REDUCTION
    sides = np.abs(np.roll(corners, -1, axis=0) - corners)
    if np.arctan2(sides.min(axis=1), sides.max(axis=1)).max() <= MAX_UNCORRECTED_SKEW:
        return None
    center = corners.mean(axis=0)
    inside = Image.new("1", ink.strokes.shape[::-1])
    outline = (center + 1.04 * (corners - center)) / ink.grey.size * inside.size
    ImageDraw.Draw(inside).polygon(outline.ravel().tolist(), fill=1)
    if count_print_tiles(ink, ink.strokes & ~np.asarray(inside)) > MAX_PRINT_TILES_OUTSIDE:
        return None
    return Warp((center + (1 - INSET_FRACTION) * (corners - center)) / ink.grey.size)


def _find_corners(grey: Image.Image) -> np.ndarray | None:
    """Return the largest light region's corners [4, 2], clockwise from the top left, if it has four."""
    from scipy import ndimage, spatial  # Slow to import, and an ordinary scan does not get this far.

    threshold, _ = compute_otsu_threshold(grey)
    labels, region_count = ndimage.label(ndimage.grey_opening(np.asarray(grey), 3) > threshold)
    if not region_count:
        return None
    region = ndimage.binary_fill_holes(labels == 1 + np.bincount(labels.ravel())[1:].argmax())
    if region.mean() < MIN_AREA_FRACTION:
        return None
    outline = np.argwhere(region & ~ndimage.binary_erosion(region))[:, ::-1] + 0.5
    corners = _enclose_in_quadrilateral(outline[spatial.ConvexHull(outline).vertices])
    if corners is None or region.sum() < MIN_FILL_FRACTION * spatial.ConvexHull(corners).volume:
        return None
    sides = np.roll(corners, -1, axis=0) - corners
    midpoints = corners + sides / 2
    if (np.minimum(midpoints, grey.size - midpoints) < 1).any():
        return None  # That side is the image's border, so the sheet's own edge is unknown.
    return np.roll(corners, -int((sides[:, 0] / np.linalg.norm(sides, axis=1)).argmax()), axis=0)


def _enclose_in_quadrilateral(polygon: np.ndarray) -> np.ndarray | None:
    """Repeatedly replace the side whose neighbours, when extended to meet, add the least area."""

    def compute_cross_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]

    while len(polygon) > 4:
        sides = np.roll(polygon, -1, axis=0) - polygon
        before, after = np.roll(sides, 1, axis=0), np.roll(sides, -1, axis=0)
        turns = compute_cross_product(before, after)
        extensions = before * (compute_cross_product(sides, after) / np.maximum(turns, 1e-9))[:, None]
        index = int(np.where(turns > 1e-9, compute_cross_product(extensions, sides), np.inf).argmin())
        polygon[index] += extensions[index]
        polygon = np.delete(polygon, (index + 1) % len(polygon), axis=0)
    return polygon if len(polygon) == 4 else None
