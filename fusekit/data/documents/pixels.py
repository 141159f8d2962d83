"""Converts decoded images to 8-bit greyscale or RGB, within a size limit."""

import math

import numpy as np
from PIL import Image, ImageChops

from fusekit.core.interfaces.decoders import SizeLimit

TRANSPOSE_BY_ROTATION = {
    90: Image.Transpose.ROTATE_90,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_270,
}

RelativeBox = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the page's width and height."""


MIN_LIMIT_FRACTION = 0.77
"""A page may shrink to this fraction of its limit to allow an integer reduction, which is faster."""
VIEW_LIMIT = SizeLimit(side=1100, area=1100 * 1100)
OCR_LIMIT = SizeLimit(side=16_000, area=9_000_000)  # A4 at 300 dpi, or a long till receipt
LONG_PAGE_LIMIT = SizeLimit(side=8000, area=1_600_000)
"""For analysing a long, narrow page, whose glyphs are illegible within `VIEW_LIMIT`."""
MAX_UNREDUCED_PIXELS = 50_000_000
"""Larger images are downscaled immediately after decoding. A4 at 600 dpi is below this."""


def scale_size(width: float, height: float, scale: float) -> tuple[int, int]:
    return max(1, round(width * scale)), max(1, round(height * scale))


def to_pixel_box(box: RelativeBox, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the smallest integer pixel box that contains `box` on a page of `size`."""
    left, top, right, bottom = np.multiply(box, size * 2)
    return int(left), int(top), math.ceil(right), math.ceil(bottom)


def rotate_image(image: Image.Image, rotation: int) -> Image.Image:
    """Rotate `image` anticlockwise by `rotation` degrees, a multiple of 90."""
    return image.transpose(TRANSPOSE_BY_ROTATION[rotation]) if rotation else image


def compute_jpeg_reduction(size: tuple[int, int], limit: SizeLimit) -> int:
    """Return the factor (1, 2, 4 or 8) by which a JPEG of `size` can be downscaled while it is decoded."""
    max_reduction = 1 / (limit.compute_scale(*size) * MIN_LIMIT_FRACTION)
    return 1 << min(3, max(0, math.floor(math.log2(max_reduction))))


def set_jpeg_reduction(jpeg: Image.Image, reduction: int) -> None:
    jpeg.draft(None, (max(1, jpeg.width // reduction), max(1, jpeg.height // reduction)))


def set_dpi(page: Image.Image, dpi: float) -> None:
    """Replace the metadata of `page` with `dpi`, ignoring placeholder values such as 72 and 96."""
    page.info = {"dpi": (dpi, dpi)} if 100 <= dpi <= 1200 else {}


def fit_to_limit(image: Image.Image, limit: SizeLimit, aspect: float = 1.0) -> Image.Image:
    """Downscale `image` to `limit` with square pixels. `aspect` is a stored pixel's height / width."""
    width, height = image.width * max(1, 1 / aspect), image.height * max(1, aspect)
    scale = min(1.0, limit.compute_scale(width, height))
    if aspect == 1:
        if scale == 1:
            return image
        factor = math.ceil(1 / scale - 1e-9)
        if factor * scale <= 1 / MIN_LIMIT_FRACTION:
            return image.reduce(factor)
    return image.resize(scale_size(width, height, scale), Image.Resampling.HAMMING, reducing_gap=1.5)


def drop_unused_color(image: Image.Image) -> Image.Image:
    """Return an RGB `image` in mode "L" if its three channels are equal."""
    if image.mode == "L":
        return image
    # A subsample is conclusive for nearly every colour page.
    for region in (image.resize((16, 16), Image.Resampling.NEAREST), image):
        red, green, blue = region.split()
        if ImageChops.difference(red, green).getbbox() or ImageChops.difference(red, blue).getbbox():
            return image
    return red


def normalize_image(image: Image.Image) -> Image.Image:
    """Convert a decoded `image` to "L" or "RGB", downscaling it first if it is oversized."""
    return _to_8bit(_reduce_oversized(image))


def _reduce_oversized(image: Image.Image) -> Image.Image:
    """Downscale an `image` over `MAX_UNREDUCED_PIXELS` in bands, to avoid full-size copies."""
    if image.width * image.height <= MAX_UNREDUCED_PIXELS:
        return image
    factor = max(2, math.floor(1 / (OCR_LIMIT.compute_scale(*image.size) * MIN_LIMIT_FRACTION)))
    band_height = factor * max(1, 1_000_000 // (factor * image.width))
    size = math.ceil(image.width / factor), math.ceil(image.height / factor)
    reduced = Image.new(_to_reducible_mode(image.crop((0, 0, 1, 1))).mode, size)
    for top in range(0, image.height, band_height):
        band = image.crop((0, top, image.width, min(top + band_height, image.height)))
        reduced.paste(_to_reducible_mode(band).reduce(factor), (0, top // factor))
    return reduced


def _to_reducible_mode(band: Image.Image) -> Image.Image:
    """Convert `band` for `Image.reduce`. Bit depth and alpha are kept: `_to_8bit` needs the whole page."""
    if band.mode.startswith("I"):
        return Image.fromarray(np.asarray(band, np.int32))
    if band.mode == "F":
        return band
    return band.convert("RGBA") if band.has_transparency_data else _to_8bit(band)


def _to_8bit(image: Image.Image) -> Image.Image:
    """Convert `image` from any mode to "L" or "RGB"."""
    if image.mode.startswith(("I", "F")):
        return _rescale_to_8bit(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return _composite_on_white(image.convert(f"{mode}A"), mode)
    return image if image.mode == mode else image.convert(mode)


def _rescale_to_8bit(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    peak = float(np.nanmax(values))
    # Scanners store 10, 12 or 14 bits in a 16-bit file, and float images range to 1 or to 255.
    white_level = 1 if image.mode == "F" and peak < 2 else 2 ** max(8, int(peak).bit_length()) - 1
    levels = np.nan_to_num(values * np.float32(255 / white_level), copy=False, nan=255)
    return Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))


def _composite_on_white(image: Image.Image, mode: str) -> Image.Image:
    page = Image.new(mode, image.size, "white")
    page.paste(image, mask=image)
    if np.min(page.getextrema()) > 230 and np.min(image.getchannel("A").getextrema()) == 0:
        # White content on a transparent background would be invisible on white.
        return ImageChops.invert(image.getchannel("A"))
    return page
