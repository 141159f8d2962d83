"""Reads the pages of image files with Pillow."""

import ctypes
import warnings
from contextlib import suppress
from functools import cache
from typing import BinaryIO, cast

from PIL import ExifTags, Image, ImageChops, PngImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from fusekit.core.errors import InputError
from fusekit.core.interfaces.decoders import PageReader, SizeLimit
from fusekit.data.documents import limits, pixels, tiff

Tag = ExifTags.Base
TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PILLOW_DEFAULT_MAX_PIXELS = 2**30 // 12
UNKNOWN_FORMAT_MESSAGE = (
    "the file is damaged, or is not a PDF, PNG, JPEG, TIFF, WebP, BMP, GIF, JPEG 2000 or HEIC. "
    "Save it as one of these, or install a plugin for its format."
)

# Pillow warns about unusual metadata in readable files, and `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
if Image.MAX_IMAGE_PIXELS == PILLOW_DEFAULT_MAX_PIXELS:  # A limit that the host program chose is kept.
    # Pillow's default limit is below the size of a large phone photo.
    Image.MAX_IMAGE_PIXELS = limits.MAX_PIXELS
    warnings.filterwarnings("ignore", rf"Image size .* exceeds limit of {limits.MAX_PIXELS} pixels")
# Editors store megabytes of history in a PNG, and Pillow's default limit is 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, limits.MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, limits.MAX_METADATA_BYTES)
with suppress(OSError, AttributeError):
    # libtiff prints its errors as well as returning them.
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class RasterReader(PageReader):
    """Reads an image file. Only TIFF has pages: frames in other formats are animation, depth or gain maps."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._formats = ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000"]
        if stream.read(8)[4:] == b"ftyp":
            _register_heif()
            self._formats = ["HEIF"]
        first_page = self._open_image()
        self._format, self._size = first_page.format, first_page.size
        if self._format == "PNG":
            # Decoding skips the checksums, and would render the rows after a corrupt chunk black.
            first_page.verify()
        self._headers = tiff.read_page_headers(stream) if self._format == "TIFF" else []
        self.page_count = len(self._headers) or 1
        self._last_decoded: tuple[int, int, Image.Image] | None = None  # index, reduction, pixels

    def _open_image(self) -> Image.Image:
        try:
            return Image.open(self._stream, formats=self._formats)
        except UnidentifiedImageError:
            raise InputError(UNKNOWN_FORMAT_MESSAGE) from None
        except Image.DecompressionBombError:
            raise InputError(limits.PIXEL_LIMIT_MESSAGE) from None

    def render_page(self, index: int, limit: SizeLimit) -> Image.Image:
        """Render page `index` within `limit`, with its EXIF orientation applied and square pixels."""
        reduction = pixels.compute_jpeg_reduction(self._size, limit) if self._format in ("JPEG", "MPO") else 1
        if self._last_decoded is None or self._last_decoded[:2] != (index, reduction):
            self._last_decoded = None
            self._last_decoded = index, reduction, self._decode_page(index, reduction)
        image = self._last_decoded[2]
        x_dpi, y_dpi = image.info.get("dpi", (1, 1))
        page = pixels.drop_unused_color(pixels.fit_to_limit(image, limit, x_dpi / y_dpi))
        page = page.copy() if page is image else page
        pixels.set_dpi(page, max(x_dpi * page.width / image.width, y_dpi * page.height / image.height))
        return page

    def _decode_page(self, index: int, reduction: int) -> Image.Image:
        image = self._open_page(index)
        limits.check_pixel_count(image.size)
        if reduction > 1:
            pixels.set_jpeg_reduction(image, reduction)
        x_dpi, y_dpi = _read_dpi(image)
        orientation = image.tag_v2.get(Tag.Orientation) if isinstance(image, TiffImageFile) else None
        image.load()  # This applies a TIFF's orientation.
        page = pixels.normalize_image(image)
        total_reduction = reduction * image.width / page.width
        if isinstance(image, TiffImageFile):
            if image.mode.startswith(("I", "F")) and image.tag_v2.get(Tag.PhotometricInterpretation) == 0:
                page = ImageChops.invert(page)  # Pillow does this only up to 8 bits.
        else:
            with suppress(Exception):  # Corrupt EXIF data is common and does not affect the pixels.
                orientation = image.getexif().get(Tag.Orientation)
            if orientation in TRANSPOSE_BY_EXIF_ORIENTATION:
                page = page.transpose(TRANSPOSE_BY_EXIF_ORIENTATION[orientation])
        if orientation in (5, 6, 7, 8):
            x_dpi, y_dpi = y_dpi, x_dpi
        page.info["dpi"] = x_dpi / total_reduction, y_dpi / total_reduction
        return page

    def _open_page(self, index: int) -> Image.Image:
        if not self._headers:
            return self._open_image()
        self._stream.seek(0)
        return TiffImageFile(cast(BinaryIO, tiff.PatchedHeaderStream(self._stream, self._headers[index])))

    def close(self) -> None:
        self._last_decoded = None


def _read_dpi(image: Image.Image) -> tuple[float, float]:
    """Return the horizontal and vertical resolution in dpi, or (1, 1) if the metadata is implausible."""
    x_dpi, y_dpi = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
    if not (50 <= x_dpi <= 4800 and 50 <= y_dpi <= 4800 and 0.24 < x_dpi / y_dpi < 4.2):
        return 1, 1
    # A fine-mode fax's 204 x 196 dpi is treated as square, to avoid resampling.
    return (x_dpi, x_dpi) if abs(x_dpi / y_dpi - 1) < 0.05 else (x_dpi, y_dpi)
