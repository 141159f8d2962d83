"""Normalises a page's background for OCR where a global threshold would erase some of its print."""

import math

import numpy as np
from PIL import Image

from fusekit.data.documents import faint_text
from fusekit.data.documents.ink import CELL_SIZE, InkMap, compute_cell_extremes

ANALYSIS_AREA = 1_000_000
MIN_LOST_TILES = 6
"""Fewer tiles contain at most two words."""
MAX_STROKE_WIDTH = 21
NEIGHBORHOOD_SIZE = 5 * CELL_SIZE
MIN_PAPER_LEVEL = 64
MAX_GRAIN_FRACTION = 0.2
MIN_RELATIVE_DARKNESS = 0.2
"""Marks below this fraction of the local ink darkness become white."""


def normalize_background(page: Image.Image) -> Image.Image:
    """Return `page`, or a greyscale copy with white paper and dark ink if thresholding would lose print."""
    factor = max(1, round(math.sqrt(page.width * page.height / ANALYSIS_AREA)))
    size = math.ceil(page.width / factor), math.ceil(page.height / factor)
    if min(size) < NEIGHBORHOOD_SIZE:
        return page
    # Subsampling preserves the darkness of thin strokes, unlike averaging.
    sample = page.resize(size, Image.Resampling.NEAREST)
    ink_map = InkMap(sample)
    retained = _find_retained_cells(sample)
    if (retained & ~ink_map.strokes).mean() > MAX_GRAIN_FRACTION:
        retained[:] = False  # The threshold is within the paper's noise.
    tile_indices = faint_text.find_faint_tiles(ink_map, excluded_cells=retained)
    if len(tile_indices) < MIN_LOST_TILES:
        return page
    grey = page.convert("L")
    reduced = InkMap(grey.reduce(factor))
    lost_patches = faint_text.select_strongest_patches(reduced.extract_patches(tile_indices))
    if faint_text.compute_print_votes(lost_patches) is None:
        return page
    result = _flatten_illumination(grey, reduced.pixels, _estimate_ink_darkness(lost_patches))
    result.info = page.info
    return result


def _find_retained_cells(page: Image.Image) -> np.ndarray:
    """Return a mask of the cells with both ink and paper after Tesseract's per-channel Otsu threshold."""
    has_ink, has_paper = [], []
    for channel in page.split():
        threshold, paper_is_light = compute_otsu_threshold(channel)
        lightest, darkest = compute_cell_extremes(channel)
        has_light, has_dark = lightest > threshold, darkest <= threshold
        has_ink.append(has_dark if paper_is_light else has_light)
        has_paper.append(has_light if paper_is_light else has_dark)
    return np.any(has_ink, axis=0) & np.all(has_paper, axis=0)


def compute_otsu_threshold(channel: Image.Image) -> tuple[int, bool]:
    """Return the Otsu threshold of `channel`, and whether most pixels are above it."""
    frequencies = np.array(channel.histogram()) / (channel.width * channel.height)
    dark, moment = np.cumsum(frequencies), np.cumsum(frequencies * np.arange(256))
    between_class_variance = (moment[-1] * dark - moment) ** 2 / np.maximum(dark * (1 - dark), 1e-9)
    threshold = int(between_class_variance.argmax())
    return threshold, bool(dark[threshold] < 0.5)


def _estimate_ink_darkness(patches: np.ndarray) -> float:
    paper = np.maximum(patches.max(axis=(1, 2)), MIN_PAPER_LEVEL)
    return float(np.quantile(np.ptp(patches, axis=(1, 2)) / paper, 0.75))


def _flatten_illumination(grey: Image.Image, reduced: np.ndarray, min_darkness: float) -> Image.Image:
    """Divide `grey` by the local paper level, and stretch local ink of at least `min_darkness` to black."""
    from scipy import ndimage  # Slow to import, and rarely needed.

    def upsample(values: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(values).resize(grey.size, Image.Resampling.BILINEAR))

    # Smoothing prevents bright noise from being estimated as the paper level.
    paper = ndimage.grey_closing(ndimage.uniform_filter(reduced.astype(np.float32), 3), MAX_STROKE_WIDTH)
    brightness = np.maximum(paper, MIN_PAPER_LEVEL)
    ink = np.maximum(ndimage.maximum_filter((paper - reduced) / brightness, NEIGHBORHOOD_SIZE), min_darkness)
    darkness = (upsample(paper) - np.asarray(grey)) * upsample(1 / (brightness * ink))
    levels = (1 - darkness) * (255 / (1 - MIN_RELATIVE_DARKNESS))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
