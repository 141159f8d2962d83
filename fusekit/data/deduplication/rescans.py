"""Detects rescanned, cropped or padded copies of a page by affine image registration."""

import numpy as np
from PIL.Image import Image
from scipy import ndimage

from fusekit.data.deduplication.image_similarity import (
    SKETCH_SIDE,
    compute_local_differences,
    filter_band_pass,
    get_comparison_size,
    project_to_sketch,
    resize_to_grey,
)

LAYOUT_SIZE = (192, 192)
LAYOUT_RADIUS = 2
"""The sketched region around the print's centroid, in standard deviations."""
MARGIN_FRACTION = 0.03
"""The fraction of a side that can contain scanner shadows."""

PYRAMID_SIDES = (32, 64, 128, 256)
ALIGNMENT_STEPS = 6
MAX_ALIGNMENT_PIXELS = 4000
MIN_CORRELATION = 0.85
MIN_DISPLACEMENT = 0.0005
"""Pages aligned more closely than this fraction of a side are digital, so their differences are content."""
MIN_OVERLAP_FRACTION = 0.5
MIN_LOCAL_DIFFERENCE = 0.5
MAX_SPECK_FRACTION = 0.0006
"""The maximum area of a speck or one character, as a fraction of the page. A word is three times larger."""


def compute_layout_sketch(page: Image) -> np.ndarray:
    """Return a sketch of the coarse layout of `page`, invariant to the print's offset and scale."""
    levels = resize_to_grey(page, LAYOUT_SIZE)
    centre, deviation = _compute_moments(levels)
    offsets = np.linspace(-LAYOUT_RADIUS, LAYOUT_RADIUS, SKETCH_SIDE)[:, None]
    rows, columns = (centre + deviation * offsets).T * len(levels) - 0.5
    ink = ndimage.gaussian_filter(np.abs(levels - np.median(levels)), 1)
    layout = ndimage.map_coordinates(ink, np.meshgrid(rows, columns, indexing="ij"), order=1)
    return project_to_sketch(filter_band_pass(layout, 4, 10))


def is_rescan(reference: Image, candidate: Image) -> bool:
    """Return whether `candidate` is an affine transform of `reference` that differs only by specks."""
    affine = _estimate_affine(reference, candidate)
    if affine is None or np.abs(affine - np.eye(2, 3)).max() < MIN_DISPLACEMENT:
        return False
    size = get_comparison_size(reference, candidate)
    first, second = (filter_band_pass(resize_to_grey(page, size), 1, 3) for page in (reference, candidate))
    coordinates = _get_pixel_coordinates(first.shape)
    transformed = affine @ coordinates
    overlap = _is_inside(coordinates) & _is_inside(transformed)
    registered = first.flatten()
    registered[overlap] = _sample_normalized(second, transformed[:, overlap], registered[overlap])
    differences = compute_local_differences(first, registered.reshape(first.shape))
    regions, _ = ndimage.label(differences > MIN_LOCAL_DIFFERENCE)
    max_region_area = np.bincount(regions.ravel())[1:].max(initial=0)
    return bool(overlap.mean() > MIN_OVERLAP_FRACTION and max_region_area < MAX_SPECK_FRACTION * regions.size)


def _estimate_affine(reference: Image, candidate: Image) -> np.ndarray | None:
    """Return the [2, 3] map from `reference` to `candidate` in relative coordinates, or `None`."""
    centre, deviation = _compute_moments(resize_to_grey(reference, LAYOUT_SIZE))
    candidate_centre, candidate_deviation = _compute_moments(resize_to_grey(candidate, LAYOUT_SIZE))
    scale = candidate_deviation / deviation
    # A shadow biases the moments, so the identity transform is a second starting point.
    affines = [np.column_stack([np.diag(scale), candidate_centre - scale * centre]), np.eye(2, 3)]
    for side in PYRAMID_SIDES:
        target = filter_band_pass(resize_to_grey(reference, (side, side)), 1, 4)
        moving = filter_band_pass(resize_to_grey(candidate, (side, side)), 1, 4)
        best, correlation = max(_refine_affines(affines, target, moving), key=lambda fit: fit[1])
        if correlation < MIN_CORRELATION:
            return None
        affines = [best]
    return best


def _refine_affines(
    affines: list[np.ndarray], target: np.ndarray, moving: np.ndarray
) -> list[tuple[np.ndarray, float]]:
    """Refine `affines` by Lucas-Kanade steps at the strongest gradients, and return their correlations."""
    gradients = len(target) * np.reshape(np.gradient(target), (2, -1))
    coordinates = _get_pixel_coordinates(target.shape)
    pixel_count = min(MAX_ALIGNMENT_PIXELS, target.size // 2)
    steepest = np.argsort(-np.hypot(*gradients) * _is_inside(coordinates))[:pixel_count]
    coordinates, gradients = coordinates[:, steepest], gradients[:, steepest]
    expected = target.ravel()[steepest]
    solver = np.linalg.pinv((gradients[:, None] * coordinates).reshape(6, -1).T)
    fits = []
    for affine in affines:
        for _ in range(ALIGNMENT_STEPS):
            actual = _sample_normalized(moving, affine @ coordinates, expected)
            affine = affine + (solver @ (expected - actual)).reshape(2, 3)
        fits.append((affine, float(expected @ actual / (expected @ expected or 1))))
    return fits


def _sample_normalized(page: np.ndarray, coordinates: np.ndarray, reference_values: np.ndarray) -> np.ndarray:
    """Interpolate `page` at `coordinates`, and scale the result to the norm of `reference_values`."""
    values = ndimage.map_coordinates(page, coordinates * np.array(page.shape)[:, None] - 0.5, order=1)
    return values * np.linalg.norm(reference_values) / (np.linalg.norm(values) or 1)


def _get_pixel_coordinates(shape: tuple[int, ...]) -> np.ndarray:
    """Return the [3, pixels] homogeneous relative coordinates of the pixel centres of `shape`."""
    centres = (np.indices(shape).reshape(2, -1) + 0.5) / np.array(shape)[:, None]
    return np.vstack([centres, np.ones(centres.shape[1])])


def _is_inside(coordinates: np.ndarray) -> np.ndarray:
    return (np.abs(coordinates[:2] - 0.5) < 0.5 - MARGIN_FRACTION).all(0)


def _compute_moments(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid and standard deviation of the print, as (y, x) in relative coordinates."""
    coordinates = (np.arange(len(levels)) + 0.5) / len(levels)
    inside = np.abs(coordinates - 0.5) < 0.5 - MARGIN_FRACTION
    # Clipping removes paper noise, and limits a black border to the weight of a text line.
    ink = (np.abs(filter_band_pass(levels, 0.7, 3)) - 2).clip(0, 10)
    profiles = np.stack([ink @ inside, inside @ ink]) * inside + 1e-6
    profiles /= profiles.sum(1, keepdims=True)
    centre = profiles @ coordinates
    return centre, np.sqrt(profiles @ coordinates**2 - centre**2)
