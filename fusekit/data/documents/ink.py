"""A coarse map of a page's ink, cheap enough to compute for every page."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image

from fusekit.data.documents.pixels import RelativeBox

MIN_SCAN_SIDE = 400
CELL_SIZE = 8
TILE_SIZE = 4 * CELL_SIZE
MIN_INK_CONTRAST = 48
"""The minimum difference between ink and paper, in grey levels. Show-through is below it."""


def _to_array(grey: Image.Image) -> np.ndarray:
    # `np.asarray` uses an encoder and two copies, which would dominate the run time.
    pixels = np.zeros((grey.height, grey.width), np.uint8)
    buffer_view = Image.frombuffer("L", grey.size, pixels, "raw", "L", 0, 1)
    buffer_view.readonly = False
    buffer_view.paste(grey)
    return pixels


def _reduce_blocks(values: np.ndarray, side: int, reduce: np.ufunc) -> np.ndarray:
    # NumPy reduces long contiguous rows much faster than short runs, hence the transposition.
    rows, columns = values.shape[0] // side, values.shape[1] // side
    bands = reduce.reduce(values[: rows * side].reshape(rows, side, values.shape[1]), axis=1)
    transposed = np.ascontiguousarray(bands.T[: columns * side])
    return reduce.reduce(transposed.reshape(columns, side, rows), axis=1).T


def compute_cell_extremes(grey: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum and the minimum grey level per cell, both of shape [rows, columns]."""
    pixels = _to_array(grey)
    return _reduce_blocks(pixels, CELL_SIZE, np.maximum), _reduce_blocks(pixels, CELL_SIZE, np.minimum)


def _extract_tiles(values: np.ndarray, side: int, tile_indices: np.ndarray) -> np.ndarray:
    rows, columns = values.shape[0] // side, values.shape[1] // side
    grid = values[: rows * side, : columns * side].reshape(rows, side, columns, side)
    return grid[tile_indices[:, 0], :, tile_indices[:, 1]]


@cache
def _get_tie_breakers() -> np.ndarray:
    """Return a low-discrepancy sequence in [0, 1), which breaks ties without spatial bias."""
    return np.arange(4096) * (5**0.5 - 1) / 2 % 1


class InkMap:
    """A page divided into cells of 8 x 8 pixels and tiles of 4 x 4 cells.

    Attributes:
        grey: The page in mode "L".
        pixels: Its grey levels, of shape [height, width].
        contrast: The range of grey levels per cell.
        strokes: A mask of the cells that contain both ink and paper.
    """

    def __init__(self, page: Image.Image) -> None:
        self.grey = page if page.mode == "L" else page.convert("L")
        self.pixels = _to_array(self.grey)
        lightest, darkest = (
            _reduce_blocks(self.pixels, CELL_SIZE, ufunc) for ufunc in (np.maximum, np.minimum)
        )
        self.contrast = lightest - darkest
        self.strokes = self.contrast > MIN_INK_CONTRAST

    def build_cell_mask(self, boxes: Sequence[RelativeBox]) -> np.ndarray:
        """Return a mask of the cells that intersect any of `boxes`."""
        mask = np.zeros_like(self.strokes)
        cell_boxes = np.reshape(boxes, (-1, 4)) * (self.grey.size * 2) / CELL_SIZE
        for left, top, right, bottom in cell_boxes.astype(int).tolist():
            mask[top : bottom + 1, left : right + 1] = True
        return mask

    def find_inked_tiles(self, strokes: np.ndarray) -> np.ndarray:
        """Return the [tiles, 2] indices of tiles with at least 4 cells in `strokes`, densest first."""
        counts = _reduce_blocks(strokes.view(np.uint8), TILE_SIZE // CELL_SIZE, np.add)
        tile_indices = np.argwhere(counts >= 4)
        density = np.minimum(counts[counts >= 4], 10)
        return tile_indices[np.argsort(4 * _get_tie_breakers()[: len(tile_indices)] - density)]

    def extract_patches(self, tile_indices: np.ndarray, cell_mask: np.ndarray | None = None) -> np.ndarray:
        """Return [tiles, 32, 32] grey levels, set to the paper level outside `cell_mask` if it is given."""
        patches = _extract_tiles(self.pixels, TILE_SIZE, tile_indices)
        if cell_mask is None:
            return patches
        tile_masks = _extract_tiles(cell_mask, TILE_SIZE // CELL_SIZE, tile_indices)
        pixel_mask = tile_masks.repeat(CELL_SIZE, axis=1).repeat(CELL_SIZE, axis=2)
        return np.where(pixel_mask, patches, patches.max(axis=(1, 2), keepdims=True))
