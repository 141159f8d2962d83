"""Estimate the angle and the convergence of text lines from projection profiles of their strokes."""

import math

import numpy as np
from PIL import Image

from fusekit.data.documents.ink import CELL_SIZE, InkMap
from fusekit.data.documents.warp import UNIT_SQUARE, Warp

MAX_UNCORRECTED_SKEW = math.radians(3)
"""Tesseract follows lines up to this angle, and sheet feeders stay below it."""
STROKE_CONTRAST = 24
BIN_SIZE = 4
MIN_POINTS, MAX_POINTS = 25, 2000
MIN_PEAK_RATIO = 1.5
"""Minimum ratio of a profile's sharpness to that at other angles for the lines to count as aligned."""
MIN_CONVERGENCE_GAIN = 1.2
MAX_CONVERGENCE = 0.6
"""The change in a line's angle, in radians, over the page's longer side."""
MARGIN = 3 * CELL_SIZE


def subsample_pixels(page: Image.Image, step: int = BIN_SIZE) -> np.ndarray:
    """Return the grey level of every `step`th pixel. Averaging would blur the strokes and cost more."""
    return np.asarray(
        page.resize((page.width // step, page.height // step), Image.Resampling.NEAREST).convert("L")
    )


def is_axis_aligned(sample: np.ndarray) -> bool:
    """Return whether the lines are horizontal or vertical in `sample`, a result of `subsample_pixels`."""
    angles = np.radians([-4.5, 4.5, -1.5, 0, 1.5])
    for oriented in (sample, sample.T):
        points = _get_coordinates(find_strokes(oriented, 1))
        if points.shape[1] >= MIN_POINTS:
            scores = _score_profiles(BIN_SIZE * points, angles)
            if scores[2:].max() > MIN_PEAK_RATIO * scores[:2].max():
                return True
    return False


def estimate_line_warp(page: Image.Image) -> Warp | None:
    """Return the warp that aligns the lines with an axis, or `None` if they are aligned or absent."""
    sample = subsample_pixels(page, 2)
    points = _get_coordinates(find_strokes(sample, 2)[2:-2] | find_strokes(sample.T, 2).T[:, 2:-2])
    if points.shape[1] < MIN_POINTS:
        return None
    rng = np.random.default_rng(0)
    points = rng.choice(points, min(points.shape[1], MAX_POINTS), replace=False, axis=1)
    # Without jitter the pixel grid itself gives sharp profiles at multiples of 45 degrees.
    points = 2 * (points + 2 + rng.random(points.shape))
    center = points.mean(axis=1)
    points -= center[:, None]
    angles = np.radians(np.arange(-45, 135))
    # In chunks, so that the intermediate arrays fit in the CPU's cache.
    scores = np.concatenate([_score_profiles(points, chunk) for chunk in np.split(angles, 12)])
    skews = np.abs((angles + math.pi / 4) % (math.pi / 2) - math.pi / 4)
    if scores[skews > MAX_UNCORRECTED_SKEW].max() < max(
        MIN_PEAK_RATIO * np.median(scores), 0.8 * scores.max()
    ):
        return None
    angle, convergence, score = _refine_lines(points, angles[scores.argmax()], max(page.size))
    quarter_turns = round(angle / (math.pi / 2))
    offsets = np.quantile(_project_points(points, np.array([angle]), None), (0.05, 0.95))
    max_skew = np.abs(angle - quarter_turns * math.pi / 2 + convergence * offsets).max()
    if max_skew <= MAX_UNCORRECTED_SKEW or score < MIN_PEAK_RATIO * scores[skews.argsort()[:2]].max():
        return None
    return _build_warp(InkMap(page), center, angle, convergence, quarter_turns)


def find_strokes(pixels: np.ndarray, radius: int) -> np.ndarray:
    """Return a mask of pixels darker than both neighbours at `radius`, which excludes step edges."""
    background = np.minimum(pixels[:, : -2 * radius], pixels[:, 2 * radius :])
    return background - np.minimum(pixels[:, radius:-radius], background) > STROKE_CONTRAST


def _get_coordinates(mask: np.ndarray) -> np.ndarray:
    """Return the x and y of the true pixels in `mask`, with shape [2, points]."""
    return np.array(np.divmod(np.flatnonzero(mask), mask.shape[1])[::-1])


def _project_points(points: np.ndarray, angles: np.ndarray, convergences: np.ndarray | None) -> np.ndarray:
    """Map `points` [2, points] to offsets perpendicular to the lines, with shape [angles, points]."""
    x, y = points.astype(np.float32)
    cos, sin = (function(angles).astype(np.float32)[:, None] for function in (np.cos, np.sin))
    offsets = y * cos - x * sin
    if convergences is not None:
        offsets /= 1 + convergences.astype(np.float32)[:, None] * (x * cos + y * sin)
    return offsets


def _score_profiles(
    points: np.ndarray, angles: np.ndarray, convergences: np.ndarray | None = None
) -> np.ndarray:
    """Return the sharpness of the projection profile for each of `angles`."""
    offsets = _project_points(points, angles, convergences)
    bins = ((offsets - offsets.min()) / BIN_SIZE).astype(np.intp)
    bin_count = int(bins.max()) + 3
    bins += 1 + bin_count * np.arange(len(angles))[:, None]
    profiles = np.bincount(bins.ravel(), minlength=bin_count * len(angles)).reshape(len(angles), -1)
    # The square root keeps one long streak from outweighing the text. The 1 damps sampling noise.
    return np.square(np.diff(np.sqrt(profiles + 1.0))).sum(axis=1)


def _refine_lines(points: np.ndarray, angle: float, page_side: int) -> tuple[float, float, float]:
    """Grid-search around `angle`. Return the angle, the convergence per pixel and their score."""
    angles = angle + np.radians(np.linspace(-1, 1, 21))
    scores = _score_profiles(points, angles)
    parallel = float(angles[scores.argmax()]), 0.0, float(scores.max())
    convergence, steps = 0.0, np.mgrid[-1:1:11j, -1:1:11j].reshape(2, -1)
    for span in (1, 0.2):
        angles = angle + span * math.radians(6) * steps[0]
        convergences = convergence + span * MAX_CONVERGENCE / page_side * steps[1]
        scores = _score_profiles(points, angles, convergences)
        angle, convergence = angles[scores.argmax()], convergences[scores.argmax()]
    if scores.max() < MIN_CONVERGENCE_GAIN * parallel[2]:
        return parallel
    return float(angle), float(convergence), float(scores.max())


def _build_warp(
    ink: InkMap, center: np.ndarray, angle: float, convergence: float, quarter_turns: int
) -> Warp:
    """Build a warp of the page's size, extended to contain all ink, that leaves `quarter_turns` unapplied."""

    def build_rotation(radians: float) -> np.ndarray:
        cos, sin = math.cos(radians), math.sin(radians)
        return np.array([(cos, sin, 0), (-sin, cos, 0), (0, 0, 1)])

    def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
        mapped = np.column_stack([points, np.ones(len(points))]) @ matrix.T
        return mapped[:, :2] / np.maximum(mapped[:, 2:], 0.4)  # The bound keeps the output finite.

    perspective = np.array([(1, 0, 0), (0, 1, 0), (convergence, 0, 1)])
    matrix = build_rotation(-quarter_turns * math.pi / 2) @ perspective @ build_rotation(angle)
    size = np.array(ink.grey.size)
    content = transform_points(matrix, (np.argwhere(ink.strokes)[:, ::-1] + 0.5) * CELL_SIZE - center)
    middle = transform_points(matrix, size[None] / 2 - center)
    extent = np.concatenate([content - MARGIN, content + MARGIN, middle - size / 2, middle + size / 2])
    corners = extent.min(axis=0) + UNIT_SQUARE * np.ptp(extent, axis=0)
    return Warp((transform_points(np.linalg.inv(matrix), corners) + center) / size)
