"""Measures page similarity, invariant to scale, compression and quarter turns."""

import hashlib
from functools import cache

import numpy as np
from PIL import Image
from scipy import ndimage

SKETCH_SIDE = 96
PROJECTION_COUNT = 32
SKETCH_NORM = 30
"""The standard deviation of a sketch's values, chosen to fit int8."""
MIN_CONTRAST = 1.0
"""In grey levels. Pages below it have too little content to be distinguished."""

MAX_COMPARISON_SIDE = 640
WINDOW_SIZE = 9
MAX_DUPLICATE_DIFFERENCE = 0.45
"""Duplicates stay below this in every window. A different word gives at least 0.55."""
NOISE_LEVEL = 6.0
"""The amplitude of compression artefacts on blank paper, in grey levels."""


def compute_sketch(page: Image.Image) -> np.ndarray | None:
    """Return [4, PROJECTION_COUNT] random projections of the band-passed `page`, or `None` if it is blank.

    The projections preserve distances but are too few to reconstruct the image. There is one row per
    quarter turn, so rotating the page only rolls the rows.
    """
    filtered = filter_band_pass(resize_to_grey(page, (SKETCH_SIDE, SKETCH_SIDE)), 0.7, 3)
    return None if filtered.std() < MIN_CONTRAST else project_to_sketch(filtered)


def project_to_sketch(filtered: np.ndarray) -> np.ndarray:
    """Project a [SKETCH_SIDE, SKETCH_SIDE] array to a normalised [4, PROJECTION_COUNT] sketch."""
    rotations = np.stack([np.rot90(filtered, quarter_turns).ravel() for quarter_turns in range(4)])
    return rotations @ _get_projection_matrix() * (SKETCH_NORM / (np.linalg.norm(filtered) or 1))


def compute_distances(reference: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return [..., 4] sketch distances, one per quarter turn: 0 if equal, and about 1.4 if unrelated."""
    rotated = np.stack([np.roll(candidates, -shift, axis=-2) for shift in range(4)], -3, dtype=np.float32)
    return np.sqrt(np.square(rotated - reference[..., None, :, :]).mean((-2, -1))) / SKETCH_NORM


def is_duplicate(reference: Image.Image, candidate: Image.Image) -> bool:
    """Return whether `reference` and `candidate` match in every word-sized window.

    Forms on one template are globally similar, so only local windows reveal their different entries.
    """
    size = get_comparison_size(reference, candidate)
    resized = (resize_to_grey(page, size, Image.Resampling.BICUBIC) for page in (reference, candidate))
    first, second = (filter_band_pass(pixels, 1, 3) for pixels in resized)
    return bool(compute_local_differences(first, second).max() < MAX_DUPLICATE_DIFFERENCE)


def get_comparison_size(reference: Image.Image, candidate: Image.Image) -> tuple[int, int]:
    smaller = min(reference, candidate, key=lambda page: page.width * page.height)
    scale = min(1, MAX_COMPARISON_SIDE / max(smaller.size))
    return max(1, round(smaller.width * scale)), max(1, round(smaller.height * scale))


def compute_local_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the windowed RMS difference of `first` and `second` per pixel, relative to their energy."""
    difference = ndimage.uniform_filter(np.square(first - second), WINDOW_SIZE)
    energy = ndimage.uniform_filter(np.square(first) + np.square(second), WINDOW_SIZE)
    return np.sqrt(difference.clip(0) / (energy + NOISE_LEVEL**2))


def resize_to_grey(
    page: Image.Image, size: tuple[int, int], method: int = Image.Resampling.BILINEAR
) -> np.ndarray:
    return np.asarray(page.convert("L").resize(size, method), np.float32)


def filter_band_pass(pixels: np.ndarray, low_sigma: float, high_sigma: float) -> np.ndarray:
    """Apply a difference of Gaussians to `pixels`, removing resampling noise and the paper level."""
    background = ndimage.gaussian_filter(pixels, high_sigma, truncate=2.5)
    return ndimage.gaussian_filter(pixels, low_sigma) - background


@cache
def _get_projection_matrix() -> np.ndarray:
    """Return [SKETCH_SIDE ** 2, PROJECTION_COUNT] signs from a hash, stable across NumPy versions."""
    random_bytes = hashlib.shake_128(b"fusekit sketch").digest(SKETCH_SIDE**2 * PROJECTION_COUNT // 8)
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(-1, PROJECTION_COUNT)
    return bits.astype(np.float32) * 2 - 1
