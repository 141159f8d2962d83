"""Detects a page's rotation by accumulating the votes of its text patches."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from fusekit.data.documents.ink import MIN_SCAN_SIDE, InkMap
from fusekit.data.documents.patch_network import compute_votes

BATCH_SIZE = 24

# In votes, at most 1 per patch. Upright pages are the most frequent, so they need a smaller margin.
MIN_UPRIGHT_MARGIN = 1.0
MIN_ROTATED_MARGIN = 8.0
MIN_ROTATED_VOTES = 3.0
# Per rotation, relative to the votes for 0 degrees. Some scripts resemble others when inverted.
MIN_VOTE_RATIOS = (0, 1.5, 2, 1.5)
MIN_LEFT_ALIGNED_VOTE_RATIO = 4
MIN_LINE_CELLS = 10
MIN_PRINT_VOTE = 0.5


class Orientation(NamedTuple):
    """The anticlockwise `rotation` in degrees that makes a page upright, and whether print was detected."""

    rotation: int
    has_print: bool


UNDETECTED = Orientation(0, False)


def detect_orientation(page: Image.Image) -> Orientation:
    """Detect the orientation of `page`. A result of 180 degrees is verified against the text alignment."""
    detected = _accumulate_votes(page)
    return UNDETECTED if detected.rotation == 180 and _may_be_upright(InkMap(page)) else detected


def _may_be_upright(ink: InkMap) -> bool:
    """Return whether the lines are left-aligned and a larger sample does not confirm 180 degrees."""
    rows = ink.strokes[ink.strokes.sum(axis=1) >= MIN_LINE_CELLS]
    if not len(rows) or _compute_raggedness(rows) > _compute_raggedness(rows[:, ::-1]):
        return False
    patches = ink.extract_patches(ink.find_inked_tiles(ink.strokes)[: 4 * BATCH_SIZE])
    upright_votes, _, inverted_votes, _ = sum_unbiased_votes(patches)
    return bool(inverted_votes < MIN_LEFT_ALIGNED_VOTE_RATIO * upright_votes)


def _compute_raggedness(rows: np.ndarray) -> int:
    """Sum the shifts of the first inked cell between `rows`, allowing one cell per row for skew."""
    return int((np.abs(np.diff(rows.argmax(axis=1))) - 1).clip(0).sum())


def _accumulate_votes(page: Image.Image) -> Orientation:
    """Add batches of patches until one rotation has a sufficient margin."""
    totals = np.zeros(4)
    for patches, is_final_batch in _iter_patch_batches(page):
        if is_final_batch and totals.max() < MIN_PRINT_VOTE:
            break
        totals += sum_unbiased_votes(patches)
        second_best, best = np.argsort(totals)[-2:]
        margin = totals[best] - totals[second_best]
        if margin >= (MIN_ROTATED_MARGIN if best else MIN_UPRIGHT_MARGIN) and _exceeds_vote_ratio(totals):
            return Orientation(90 * int(best), True)
    return Orientation(select_rotation(totals, page), False)


def select_rotation(totals: np.ndarray, page: Image.Image) -> int:
    """Return the rotation with the highest of the 4 vote `totals`, or 0 if they are inconclusive."""
    # A thumbnail is usually a photo, so it is rotated only with `MIN_ROTATED_MARGIN`.
    has_enough_votes = totals.max() >= MIN_ROTATED_VOTES and max(page.size) >= MIN_SCAN_SIDE
    return 90 * int(totals.argmax()) if has_enough_votes and _exceeds_vote_ratio(totals) else 0


def _exceeds_vote_ratio(totals: np.ndarray) -> bool:
    return bool(totals.max() >= MIN_VOTE_RATIOS[totals.argmax()] * totals[0])


def _iter_patch_batches(page: Image.Image) -> Iterator[tuple[np.ndarray, bool]]:
    ink = InkMap(page)
    tiles = ink.find_inked_tiles(ink.strokes)
    for start, stop in pairwise((0, 4, 10, BATCH_SIZE)):
        yield ink.extract_patches(tiles[start:stop]), False
    for factor in (2, 4):  # for headlines
        reduced = InkMap(ink.grey.reduce(factor))
        yield reduced.extract_patches(reduced.find_inked_tiles(reduced.strokes)[:BATCH_SIZE]), False
    yield ink.extract_patches(tiles[BATCH_SIZE : 4 * BATCH_SIZE]), True


def count_print_tiles(ink: InkMap, cell_mask: np.ndarray) -> float:
    """Estimate, from a sample, how many tiles contain print within `cell_mask`."""
    tiles = ink.find_inked_tiles(cell_mask)
    if not len(tiles):
        return 0.0
    sample = tiles[:: math.ceil(len(tiles) / (2 * BATCH_SIZE))]
    has_print = compute_votes(ink.extract_patches(sample, cell_mask)).max(axis=1) > MIN_PRINT_VOTE
    return float(has_print.mean() * len(tiles))


def sum_unbiased_votes(patches: np.ndarray) -> np.ndarray:
    """Return 4 vote totals. `patches` are rotated in place, so that errors on a repeating texture cancel."""
    for quarter in (1, 2, 3):
        patches[quarter::4] = np.rot90(patches[quarter::4], quarter, axes=(1, 2))
    quarters = np.arange(len(patches))[:, None]
    return compute_votes(patches)[quarters, (np.arange(4) - quarters) % 4].sum(axis=0)
