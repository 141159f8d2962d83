"""The page pipeline that training, prediction and serving share: decode, rectify and rotate."""

from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from typing import NamedTuple, Self

from PIL import Image

from fusekit.core.errors import InputError
from fusekit.core.interfaces.decoders import HEADER_BYTES, SizeLimit
from fusekit.core.records import File, Word
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.fingerprint import compute_code_version
from fusekit.data.documents import limits
from fusekit.data.documents.background import normalize_background
from fusekit.data.documents.blank import is_blank
from fusekit.data.documents.decoders import InstalledDecoder, load_decoders, select_decoder
from fusekit.data.documents.faint_text import detect_faint_text
from fusekit.data.documents.orientation import UNDETECTED, detect_orientation
from fusekit.data.documents.pixels import (
    LONG_PAGE_LIMIT,
    OCR_LIMIT,
    VIEW_LIMIT,
    RelativeBox,
    fit_to_limit,
    rotate_image,
    set_dpi,
)
from fusekit.data.documents.readers import PluginReader, TextLayerReader
from fusekit.data.documents.rectification import estimate_warp
from fusekit.data.documents.warp import Warp

PIPELINE_VERSION = 1
"""Part of every page's cache key. Increment it when a change to this package alters pixels or words."""
LONG_PAGE_ASPECT_RATIO = 5


class PageView(NamedTuple):
    """A page as image encoders receive it.

    Attributes:
        image: Upright and deskewed, in mode "L" or "RGB", with square pixels and within `VIEW_LIMIT`.
        rotation: The anticlockwise rotation that was applied: 0, 90, 180 or 270 degrees.
        is_blank: Whether the page contains only scanning artefacts.
    """

    image: Image.Image
    rotation: int
    is_blank: bool


def get_decoding_version(file: File | None = None) -> str:
    """Return the cache version of the pages of `file`, or by default of all built-in formats.

    Installing a plugin changes it only for the files that the plugin decodes.
    """
    decoders = load_decoders()
    builtin_decoders = [installed for installed in decoders if installed.is_builtin]
    if file is not None and len(builtin_decoders) < len(decoders):
        # An unreadable file is reported when it is decoded.
        with suppress(InputError), limits.as_input_error(), limits.open_stream(file) as stream:
            if not (selected := select_decoder(stream.read(HEADER_BYTES), file.suffix)).is_builtin:
                return _compute_version(*builtin_decoders, selected)
    return _compute_version(*builtin_decoders)


@cache
def _compute_version(*decoders: InstalledDecoder) -> str:
    parts = []
    for installed in decoders:
        registration, decoder = installed.registration, installed.decoder
        parts += [registration.entry.name, decoder.version()]
        if not installed.is_builtin:  # A release of fusekit must not discard the OCR cache.
            parts += [registration.version, compute_code_version(type(decoder))]
    return compute_digest(PIPELINE_VERSION, parts)[:16]


class Document:
    """The pages of a file, decoded on demand. It is not thread-safe, and failures raise `InputError`.

    Attributes:
        decoder_name: The registry name of the decoder that accepted the file.
        page_count: The number of pages. Methods index them from 0.
    """

    def __init__(self, file: File) -> None:
        with limits.as_input_error(), ExitStack() as resources:
            stream = resources.enter_context(limits.open_stream(file))
            if not (header := stream.read(HEADER_BYTES)):
                raise InputError("the file is empty")
            installed = select_decoder(header, file.suffix)
            stream.seek(0)
            reader = installed.decoder.open(stream)
            resources.callback(reader.close)
            self._reader = reader if installed.is_builtin else PluginReader(reader)
            self._resources = resources.pop_all()
        self.decoder_name = installed.registration.entry.name
        self.page_count: int = reader.page_count
        self._last_render: tuple[int, Image.Image, Image.Image] | None = None
        self._warps: dict[int, Warp | None] = {}

    def render_view(self, index: int) -> PageView:
        """Render page `index` upright, with its skew or perspective corrected."""
        if warp := self._get_warp(index):
            image, legible = self._render_pair(index, warp)
            detected = detect_orientation(legible)
            return PageView(rotate_image(image, detected.rotation), detected.rotation, False)
        image, legible = self._get_uncorrected_pair(index)
        detected = detect_orientation(legible)
        if detected == UNDETECTED:
            detected = detect_faint_text(legible)
        is_empty = not detected.has_print and is_blank(legible)
        rotation = None
        if isinstance(self._reader, TextLayerReader):
            with self._guard_page(index):
                rotation = self._reader.get_text_rotation(index, legible, None if is_empty else detected)
        if rotation is None and is_empty:
            return PageView(image, 0, True)
        rotation = detected.rotation if rotation is None else rotation
        return PageView(rotate_image(image, rotation), rotation, False)

    def render_uncorrected(self, index: int) -> Image.Image:
        """Render page `index` within `VIEW_LIMIT`, without orientation or skew correction."""
        return self._get_uncorrected_pair(index)[0]

    def render_for_ocr(self, index: int, rotation: int) -> Image.Image:
        """Render page `index` within `OCR_LIMIT`, in its view's geometry, with a normalised background."""
        warp = self._get_warp(index)
        with self._guard_page(index):
            return normalize_background(rotate_image(self._render_page(index, OCR_LIMIT, warp), rotation))

    def read_text_layer(self, index: int, rotation: int) -> list[Word] | None:
        """Return the embedded words of page `index` after `rotation`, or `None` if the page needs OCR."""
        if not isinstance(self._reader, TextLayerReader) or self._get_warp(index):
            return None
        with self._guard_page(index):
            words = self._reader.read_valid_words(index, self._get_uncorrected_pair(index)[1], rotation)
            return words and [word._replace(box=_rotate_box(word.box, rotation)) for word in words]

    def find_text_images(self, index: int, rotation: int) -> list[RelativeBox]:
        """Return the boxes, after `rotation`, of embedded images whose text the text layer lacks."""
        if not isinstance(self._reader, TextLayerReader):
            return []
        with self._guard_page(index):
            boxes = self._reader.find_text_images(index, self._get_uncorrected_pair(index)[1])
        return [_rotate_box(box, rotation) for box in boxes]

    def _get_uncorrected_pair(self, index: int) -> tuple[Image.Image, Image.Image]:
        if self._last_render is None or self._last_render[0] != index:
            self._last_render = index, *self._render_pair(index, None)
        return self._last_render[1:]

    def _render_pair(self, index: int, warp: Warp | None) -> tuple[Image.Image, Image.Image]:
        """Render page `index` at view size and at a legible size. They differ only for a long page."""
        with self._guard_page(index):
            image = self._render_page(index, VIEW_LIMIT, warp)
            is_long = max(image.size) > LONG_PAGE_ASPECT_RATIO * min(image.size)
            return image, self._render_page(index, LONG_PAGE_LIMIT, warp) if is_long else image

    def _render_page(self, index: int, limit: SizeLimit, warp: Warp | None) -> Image.Image:
        if warp is None:
            return self._reader.render_page(index, limit)
        # The sheet may fill only a part of the photo, so the source needs a higher resolution.
        source_limit = SizeLimit(2 * limit.side, min(4 * limit.area, OCR_LIMIT.area))
        source = self._reader.render_page(index, source_limit)
        corrected = warp.apply(source)
        page = fit_to_limit(corrected, limit)
        set_dpi(page, source.info.get("dpi", (0, 0))[0] * page.width / corrected.width)
        return page

    def _get_warp(self, index: int) -> Warp | None:
        """Return the page's correction. It is `None` with a valid text layer, whose boxes are not warped."""
        if index not in self._warps:
            legible = self._get_uncorrected_pair(index)[1]
            with self._guard_page(index):
                warp = estimate_warp(legible)
                if warp and isinstance(self._reader, TextLayerReader):
                    rotation = detect_orientation(legible).rotation
                    warp = None if self._reader.read_valid_words(index, legible, rotation) else warp
            self._warps[index] = warp
        return self._warps[index]

    def _guard_page(self, index: int) -> AbstractContextManager[None]:
        """Validate `index`, and return a context that converts exceptions to an `InputError` for it."""
        if not 0 <= index < self.page_count:
            raise IndexError(f"page index {index} is out of range for page_count={self.page_count}")
        return limits.as_input_error(f"page {index + 1}" if self.page_count > 1 else "the file")

    def close(self) -> None:
        """Release the file. Images that were already returned remain valid."""
        self._last_render = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _rotate_box(box: RelativeBox, rotation: int) -> RelativeBox:
    for _ in range(rotation // 90):
        left, top, right, bottom = box
        box = top, 1 - right, bottom, 1 - left
    return box
