"""Matches pages against example scans of separator sheets."""

import os
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import File
from fusekit.data.documents import Document

SeparatorPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

IMAGE_SIZE = 192
MARGIN_FRACTION = 0.03
"""The fraction of each side that is masked, because a sheet feeder leaves shadows at the edges."""
SKEW_DEGREES = (-2.4, -1.2, 0.0, 1.2, 2.4)
SCALES = (0.95, 1.0, 1.05)
MAX_SHIFT = IMAGE_SIZE // 16
MAX_INK_RATIO = 2.5
MIN_SIMILARITY = 0.7


class SeparatorMatcher:
    """Template matcher for the non-blank pages of `paths`, tolerant of rotation, skew, scale and shift."""

    def __init__(self, paths: SeparatorPaths) -> None:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        pages = [page for path in paths for page in _load_nonblank_pages(Path(path))]
        self._templates = [
            (_compute_ink_density(page).sum(), _compute_variant_spectra(page)) for page in pages
        ]

    def __bool__(self) -> bool:
        return bool(self._templates)

    def compute_similarity(self, page: Image.Image) -> float:
        """Return the maximum normalised cross-correlation of `page` with any template, within `MAX_SHIFT`."""
        from scipy.fft import irfft2

        ink = _compute_ink_density(page)
        total_ink, spectrum, similarity = ink.sum(), _compute_spectrum(ink).conj(), 0.0
        shifts = np.arange(-MAX_SHIFT, MAX_SHIFT + 1)
        for template_ink, spectra in self._templates:
            if template_ink / MAX_INK_RATIO <= total_ink <= template_ink * MAX_INK_RATIO:
                similarity = max(similarity, float(irfft2(spectra * spectrum)[:, shifts][:, :, shifts].max()))
        return similarity

    def is_separator(self, page: Image.Image) -> bool:
        return self.compute_similarity(page) >= MIN_SIMILARITY


def _load_nonblank_pages(path: Path) -> list[Image.Image]:
    try:
        with Document(File(path)) as document:
            views = [document.render_view(index) for index in range(document.page_count)]
    except InputError as error:
        raise FusekitError(f"the separator sheet {path}: {error}") from None
    if all(view.is_blank for view in views):
        raise FusekitError(
            f"the separator sheet {path} is blank, so it would match every blank page. "
            "Pass a printed sheet as --separator."
        )
    return [view.image for view in views if not view.is_blank]


def _compute_ink_density(page: Image.Image) -> np.ndarray:
    """Return the darkness of `page` relative to its background, with shape [IMAGE_SIZE, IMAGE_SIZE]."""
    grey_levels = np.asarray(
        page.convert("L").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BOX), np.float32
    )
    background = np.quantile(grey_levels, 0.75) + 1
    margin = round(MARGIN_FRACTION * IMAGE_SIZE)
    return np.pad(np.maximum(1 - grey_levels / background - 0.05, 0)[margin:-margin, margin:-margin], margin)


def _compute_spectrum(ink: np.ndarray) -> np.ndarray:
    """Return the FFT of `ink` at unit norm, after a band-pass filter removes noise and coarse layout."""
    from scipy import fft, ndimage

    filtered = ndimage.gaussian_filter(ink, 0.8) - ndimage.gaussian_filter(ink, 2.5)
    return fft.rfft2(filtered / (np.sqrt(np.square(filtered).sum()) + np.float32(1e-9)))


def _compute_variant_spectra(page: Image.Image) -> np.ndarray:
    page, spectra = page.convert("L"), []
    background = int(np.quantile(np.asarray(page), 0.75))
    for skew, scale in product(SKEW_DEGREES, SCALES):
        width, height = page.size
        left, top = (side * (1 - 1 / scale) / 2 for side in page.size)
        transformed = page.rotate(skew, Image.Resampling.BILINEAR, fillcolor=background).transform(
            page.size, Image.Transform.EXTENT, (left, top, width - left, height - top), fillcolor=background
        )
        ink = _compute_ink_density(transformed)
        spectra += [_compute_spectrum(np.rot90(ink, quarter_turns)) for quarter_turns in range(4)]
    return np.array(spectra)
