"""Detects print below `MIN_INK_CONTRAST`, and distinguishes it from show-through of the reverse side."""

import numpy as np
from PIL import Image

from fusekit.data.documents.ink import MIN_SCAN_SIDE, TILE_SIZE, InkMap
from fusekit.data.documents.orientation import UNDETECTED, Orientation, select_rotation, sum_unbiased_votes

MIN_FAINT_CONTRAST = 10
"""The minimum difference between faint print and paper, in grey levels."""
MAX_INKED_FRACTION = 0.08
"""A page with more inked cells is a picture, or has print of normal contrast."""
MAX_PATCHES = 96
MIN_PRINT_VOTES = 2.0
SHOW_THROUGH_VOTE_RATIO = 1.25
"""Above 1, because a false blank loses text, whereas a missed blank only costs OCR time."""


def detect_faint_text(page: Image.Image) -> Orientation:
    """Detect the orientation of `page` from the low-contrast marks that `detect_orientation` ignores."""
    if max(page.size) < MIN_SCAN_SIDE or (ink := InkMap(page)).strokes.mean() > MAX_INKED_FRACTION:
        return UNDETECTED
    # A single line may straddle a tile boundary, so a second grid is offset by half a tile.
    offset = TILE_SIZE // 2 if min(page.size) > TILE_SIZE else 0
    ink_maps = ink, InkMap(ink.grey.crop((offset, offset, *page.size)))
    patches = np.concatenate(
        [grid.extract_patches(find_faint_tiles(grid, grid.strokes)) for grid in ink_maps]
    )
    totals = compute_print_votes(select_strongest_patches(patches)) if len(patches) else None
    return UNDETECTED if totals is None else Orientation(select_rotation(totals, page), True)


def find_faint_tiles(ink: InkMap, excluded_cells: np.ndarray) -> np.ndarray:
    """Return the [tiles, 2] indices of tiles with faint marks that are not adjacent to `excluded_cells`."""
    padded = np.pad(excluded_cells, 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    dilated = rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]
    return ink.find_inked_tiles((ink.contrast >= MIN_FAINT_CONTRAST) & ~dilated)


def select_strongest_patches(patches: np.ndarray) -> np.ndarray:
    """Return the `MAX_PATCHES` patches with the strongest edges. Paper grain can mark every tile."""
    levels = patches.astype(np.float32)
    vertical, horizontal = levels[:, 2:] - levels[:, :-2], levels[:, :, 2:] - levels[:, :, :-2]
    # Print has edges along both axes, unlike a ruled line or the border of a shadow.
    strength = np.minimum(np.square(vertical).sum(axis=(1, 2)), np.square(horizontal).sum(axis=(1, 2)))
    return patches[np.argsort(-strength)[:MAX_PATCHES]]


def compute_print_votes(patches: np.ndarray) -> np.ndarray | None:
    """Return 4 vote totals for the contrast-stretched `patches`, or `None` for no print or show-through."""
    levels = patches.astype(np.float32)
    levels -= levels.min(axis=(1, 2), keepdims=True)
    stretched = (levels * 255 / np.maximum(levels.max(axis=(1, 2), keepdims=True), 1)).astype(np.uint8)
    direct_votes = sum_unbiased_votes(stretched.copy())
    if direct_votes.max() < MIN_PRINT_VOTES:
        return None
    # The network was trained on unmirrored text, so show-through scores higher when mirrored.
    mirrored_votes = sum_unbiased_votes(stretched[:, :, ::-1].copy())
    return direct_votes if mirrored_votes.max() < SHOW_THROUGH_VOTE_RATIO * direct_votes.max() else None
