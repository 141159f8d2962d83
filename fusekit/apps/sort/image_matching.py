"""Identify an image that was annotated, rotated or recompressed, from its original or its thumbnail."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusekit.apps.sort.fingerprints import (
    MAX_CACHED_HASHES,
    MAX_FINGERPRINT_PAGES,
    get_cached_hash,
    get_digest,
    get_fingerprint,
    is_pdf,
)
from fusekit.apps.sort.naming import is_text
from fusekit.core.errors import InputError
from fusekit.core.records import File
from fusekit.data import documents  # Its contents are imported on first use, with NumPy and Pillow.

if TYPE_CHECKING:
    from PIL.Image import Image

# Grey levels up to which a pixel is foreground: in the original, and after highlighting or recompression.
MAX_FOREGROUND_LEVEL, MAX_RETAINED_LEVEL = 96, 160
MAX_LOST_FRACTION, MAX_ADDED_FRACTION = 0.005, 0.1

THUMBNAIL_SIZE = 12
THUMBNAIL_TOLERANCE = 2  # In grey levels.
MIN_FOREGROUND_CELLS = 4
# Fractions of the original's foreground cells. Annotation darkens cells, but another page also lightens some.
MIN_UNCHANGED_FRACTION, MAX_LIGHTENED_FRACTION = 0.5, 0.05


def compute_fingerprints(path: Path) -> dict[str, Any]:
    """Return the `fingerprint` and `thumbnail` fields of the `SortEntry` for `path`."""
    return {"fingerprint": get_fingerprint(path), "thumbnail": get_cached_hash(_compute_thumbnail, path)}


def _compute_thumbnail(path: Path) -> str | None:
    from PIL.Image import Resampling

    if not (is_text(path.name) or is_pdf(path)):
        with suppress(InputError), documents.Document(File(path)) as document:
            page = document.render_uncorrected(0).convert("L")
            return base64.b64encode(page.resize((THUMBNAIL_SIZE,) * 2, Resampling.BOX).tobytes()).decode()
    return None


def find_similar_thumbnails(path: Path, thumbnails: Sequence[str]) -> list[int]:
    """Return the indices of the `thumbnails` whose image may have been edited into the file at `path`."""
    if not (thumbnails and (thumbnail := get_cached_hash(_compute_thumbnail, path))):
        return []
    import numpy as np

    data = b"".join(map(_decode_thumbnail, [thumbnail, *thumbnails]))
    grids = np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.int16)
    originals, axes = grids[1:], (-2, -1)
    is_foreground = originals < originals.max(axes, keepdims=True) - THUMBNAIL_TOLERANCE
    foreground_counts = is_foreground.sum(axes)
    # Shape: [rotation, original, row, column].
    differences = np.stack([np.rot90(grids[0], turns) for turns in range(4)])[:, None] - originals
    unchanged_counts = (is_foreground & (abs(differences) <= THUMBNAIL_TOLERANCE)).sum(axes)
    is_similar = unchanged_counts >= (MIN_UNCHANGED_FRACTION * foreground_counts).clip(MIN_FOREGROUND_CELLS)
    is_similar &= (differences > THUMBNAIL_TOLERANCE).sum(axes) <= MAX_LIGHTENED_FRACTION * foreground_counts
    return [int(index) for index in np.flatnonzero(is_similar.any(0))]


def _decode_thumbnail(thumbnail: str) -> bytes:
    """Return the pixels of `thumbnail`. A malformed value yields a uniform image, which matches nothing."""
    with suppress(ValueError):
        if len(pixels := base64.b64decode(thumbnail)) == THUMBNAIL_SIZE**2:
            return pixels
    return bytes(THUMBNAIL_SIZE**2)


def is_annotated_copy(path: Path, original: Path) -> bool:
    """Return whether the first pages of `path` have all foreground pixels of `original`, and few more."""
    return _compare_pages(path, original, get_digest(path), get_digest(original))


@lru_cache(MAX_CACHED_HASHES)
def _compare_pages(path: Path, original: Path, *digests: str | None) -> bool:
    """Compare the rendered pages under all four rotations. `digests` only extend the cache key."""
    with (
        suppress(InputError, OSError),
        documents.Document(File(original)) as before,
        documents.Document(File(path)) as after,
    ):
        if before.page_count != after.page_count:
            return False
        has_foreground = False
        for index in range(min(before.page_count, MAX_FINGERPRINT_PAGES)):
            old, new = (document.render_uncorrected(index).convert("L") for document in (before, after))
            if not any(
                _retains_foreground(old, new.rotate(angle, expand=True)) for angle in (0, 90, 180, 270)
            ):
                return False
            has_foreground |= any(old.histogram()[: MAX_FOREGROUND_LEVEL + 1])
        return has_foreground
    return False


def _retains_foreground(old_page: "Image", new_page: "Image") -> bool:
    import numpy as np

    if old_page.size != new_page.size:
        return False
    old, new = np.asarray(old_page), np.asarray(new_page)
    is_foreground = old <= MAX_FOREGROUND_LEVEL
    lost_count = (is_foreground & (new > MAX_RETAINED_LEVEL)).sum()
    added_fraction = ((old > MAX_RETAINED_LEVEL) & (new <= MAX_FOREGROUND_LEVEL)).mean()
    is_retained = lost_count <= MAX_LOST_FRACTION * is_foreground.sum()
    return bool(is_retained and added_fraction <= MAX_ADDED_FRACTION)
