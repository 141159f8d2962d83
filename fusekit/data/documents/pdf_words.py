"""Extracts the visible words of a PDF page's text layer."""

import ctypes
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from fusekit.core.records import Word
from fusekit.data.documents.ink import CELL_SIZE, InkMap
from fusekit.data.documents.overprint import find_overprinted_items, find_suspect_characters
from fusekit.data.documents.pixels import RelativeBox

DEVICE_GRID_SIZE = 100_000
LINE_END_HYPHEN = "\x02"
WORD_PATTERN = re.compile(rf"[^ \t\r\n\xa0\u2000-\u200a\u202f\u3000{LINE_END_HYPHEN}]+{LINE_END_HYPHEN}?|\n")
SAMPLED_CHARACTERS = 40
MIN_DIRECTION_AGREEMENT = 0.8
MIN_WORD_CONTRAST = 8
MIN_WHITE_LEVEL = 245
MAX_CONTENT_GROUPS = 16


class ExtractedWords(NamedTuple):
    """The words of a page's text layer.

    Attributes:
        words: Visible words, OCR words over a scan, and words that are invisible only for lack of a font.
        unrendered: The subset of `words` whose font is unavailable.
        has_unicode_map: Whether the fonts map at least three quarters of the words to Unicode.
        is_from_ocr: Whether most words are unpainted, as in an OCR layer.
    """

    words: list[Word]
    unrendered: list[Word]
    has_unicode_map: bool
    is_from_ocr: bool


class TextStyle(NamedTuple):
    """The rendering properties of a text object that determine its visibility."""

    is_painted: bool
    is_white: bool
    is_in_hidden_group: bool


def detect_text_rotation(page: pdfium.PdfPage, text: pdfium.PdfTextPage) -> int | None:
    """Return the anticlockwise degrees that make `text` upright, or `None` if no direction dominates."""
    count, matrix = text.count_chars(), raw.FS_MATRIX()
    quarters: Counter[int] = Counter()
    for index in range(0, count, max(1, count // SAMPLED_CHARACTERS)):
        if not raw.FPDFText_IsGenerated(text.raw, index) and raw.FPDFText_GetMatrix(text.raw, index, matrix):
            is_reversed = raw.FPDFText_GetFontSize(text.raw, index) < 0
            quarters[(round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) + 2 * is_reversed) % 4] += 1
    for quarter, quarter_count in quarters.items():
        if quarter_count >= MIN_DIRECTION_AGREEMENT * quarters.total():
            return int(page.get_rotation() - 90 * quarter) % 360
    return None


def extract_words(page: pdfium.PdfPage, text: pdfium.PdfTextPage, ink: InkMap) -> ExtractedWords:
    """Extract the words of `text`, omitting those that are invisible in `ink`, the rendered page."""
    handle = text.raw
    codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(text.count_chars()))
    characters = "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)
    styles = _StyleCache(page)
    indices: Sequence[int] = range(len(characters))
    suspects = sorted(set(find_suspect_characters(characters)))
    if suspects and _find_overprinted_characters(page, text, characters, suspects, styles, ink):
        visible = [index for index in indices if not characters[index].isspace()]
        copies = _find_overprinted_characters(page, text, characters, visible, styles, ink)
        indices = [index for index in indices if index not in copies]
        characters = "".join(characters[index] for index in indices)
    matches = list(WORD_PATTERN.finditer(characters))
    spans = [(indices[match.start()], indices[match.end() - 1] + 1) for match in matches if match[0] != "\n"]
    boxes = iter(_get_span_boxes(page, text, spans))
    words: list[Word] = []
    unrendered, unpainted, line, unmapped_count = [], set(), 0, 0
    for match in matches:
        if match[0] != "\n":
            word = Word(_normalize_word(match[0]), next(boxes), 1.0, line)
            text_object = raw.FPDFText_GetTextObject(handle, indices[match.start()])
            style = styles.get_style(text_object)
            left, top, right, bottom = word.box
            # Text outside the crop box remains in the content stream, and has an empty box.
            if word.text and left < right and top < bottom and not _is_hidden(word, style, ink):
                is_visible = _has_ink(word, ink)
                if is_visible or (style.is_painted and _lacks_glyphs(text_object, word.text)):
                    words.append(word)
                    unmapped_count += raw.FPDFText_HasUnicodeMapError(handle, indices[match.start()]) == 1
                    if not is_visible:
                        unrendered.append(word)
                    if not style.is_painted:
                        unpainted.add(word)
        if match[0][-1] in ("\n", LINE_END_HYPHEN) and words:
            line = words[-1].line + 1
    has_unicode_map = unmapped_count <= len(words) / 4
    words = _drop_shadowed_words(words, unpainted)
    texts, word_boxes = [word.text for word in words], [word.box for word in words]
    copies = find_overprinted_items(texts, word_boxes, ink.grey.size)
    words = [word for index, word in enumerate(words) if index not in copies]
    is_from_ocr = len(unpainted.intersection(words)) > len(words) / 2
    return ExtractedWords(words, unrendered, has_unicode_map, is_from_ocr)


def _find_overprinted_characters(
    page: pdfium.PdfPage,
    text: pdfium.PdfTextPage,
    characters: str,
    indices: list[int],
    styles: "_StyleCache",
    ink: InkMap,
) -> set[int]:
    """Return the `indices` whose character overprints an earlier one of the same style."""
    boxes = _get_span_boxes(page, text, [(index, index + 1) for index in indices])
    # The letters of a ligature such as "ff" have one box, so the key includes the position in it.
    positions = [position for _, group in groupby(boxes) for position, _ in enumerate(group)]
    keys = [
        (characters[index], position, styles.get_style(raw.FPDFText_GetTextObject(text.raw, index)))
        for index, position in zip(indices, positions, strict=True)
    ]
    copies = find_overprinted_items(keys, boxes, ink.grey.size)
    # OCR positions the unpainted characters of a word only approximately.
    return {indices[copy] for copy in copies if keys[copy][2].is_painted}


def _normalize_word(word: str) -> str:
    word = word.replace(LINE_END_HYPHEN, "-").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return "".join(word.split())


def _get_span_boxes(
    page: pdfium.PdfPage, text: pdfium.PdfTextPage, spans: list[tuple[int, int]]
) -> list[RelativeBox]:
    """Return the relative box, on the cropped and rotated page, of every character range in `spans`."""
    handle, box, corners = text.raw, raw.FS_RECTF(), []
    for start, stop in spans:
        for index in (start, stop - 1):
            raw.FPDFText_GetLooseCharBox(handle, index, box)
            corners.append((box.left, box.bottom, box.right, box.top))
    return to_relative_boxes(page, corners, rectangles_per_box=2)


def to_relative_boxes(
    page: pdfium.PdfPage, rectangles: Sequence[tuple[float, ...]], rectangles_per_box: int = 1
) -> list[RelativeBox]:
    """Convert groups of `rectangles_per_box` `rectangles` from page coordinates to relative boxes."""
    x, y, page_points = ctypes.c_double(), ctypes.c_double(), []
    for point in ((0, 0), (DEVICE_GRID_SIZE, 0), (0, DEVICE_GRID_SIZE)):
        raw.FPDF_DeviceToPage(page, 0, 0, DEVICE_GRID_SIZE, DEVICE_GRID_SIZE, 0, *point, x, y)
        page_points.append((x.value, y.value))
    origin, *ends = np.array(page_points)
    corners = np.reshape(rectangles, (-1, 2 * rectangles_per_box, 2))
    points = ((corners - origin) @ np.linalg.inv(ends - origin)).clip(0, 1).round(5)
    return list(map(tuple, np.hstack([points.min(axis=1), points.max(axis=1)]).tolist()))


def _crop_word_pixels(word: Word, ink: InkMap) -> np.ndarray:
    left, top, right, bottom = word.box
    height, width = ink.pixels.shape
    rows = slice(int(top * height), math.ceil(bottom * height))
    return ink.pixels[rows, int(left * width) : math.ceil(right * width)]


def _has_ink(word: Word, ink: InkMap) -> bool:
    left, top, right, bottom = word.box
    rows, columns = ink.strokes.shape
    row = int((top + bottom) / 2 * ink.grey.height / CELL_SIZE)
    column = int((left + right) / 2 * ink.grey.width / CELL_SIZE)
    # The centre cell is conclusive for nearly every word.
    if row < rows and column < columns and ink.strokes[row, column]:
        return True
    return bool(np.ptp(_crop_word_pixels(word, ink)) >= MIN_WORD_CONTRAST)


def _is_hidden(word: Word, style: TextStyle, ink: InkMap) -> bool:
    """Return whether `word` is in a hidden content group or white on white, even if other ink crosses it."""
    is_white_on_white = style.is_white and np.median(_crop_word_pixels(word, ink)) >= MIN_WHITE_LEVEL
    return style.is_in_hidden_group or bool(is_white_on_white)


def _lacks_glyphs(text_object: Any, text: str) -> bool:
    """Return whether the font of `text_object` is not embedded and its substitute cannot render `text`."""
    font = raw.FPDFTextObj_GetFont(text_object)
    if not font or raw.FPDFFont_GetIsEmbedded(font):
        return False
    return not all(raw.FPDFFont_GetGlyphPath(font, ord(character), 1) for character in text)


def _drop_shadowed_words(words: list[Word], unpainted: set[Word]) -> list[Word]:
    """Remove `unpainted` words that overlap painted ones: they are duplicates or hidden text."""
    if len(unpainted) in (0, len(words)):
        return words
    painted_boxes = [word.box for word in words if word not in unpainted]
    lefts, tops, rights, bottoms = np.reshape(painted_boxes, (-1, 4)).T

    def overlaps_painted_word(word: Word) -> bool:
        left, top, right, bottom = word.box
        return bool(((lefts < right) & (rights > left) & (tops < bottom) & (bottoms > top)).any())

    return [word for word in words if not (word in unpainted and overlaps_painted_word(word))]


class _StyleCache:
    """Caches the `TextStyle` of the text objects on a page."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        self._page = page
        self._styles: dict[bytes, TextStyle] = {}
        self._hidden_groups: set[bytes] | None = None

    def get_style(self, text_object: Any) -> TextStyle:
        address = bytes(text_object)
        if address not in self._styles:
            self._styles[address] = self._read_style(text_object)
        return self._styles[address]

    def _read_style(self, text_object: Any) -> TextStyle:
        mode = raw.FPDFTextObj_GetTextRenderMode(text_object)
        red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
        is_filled = mode == raw.FPDF_TEXTRENDERMODE_FILL and raw.FPDFPageObj_GetFillColor(
            text_object, red, green, blue, alpha
        )
        is_painted = mode != raw.FPDF_TEXTRENDERMODE_INVISIBLE and not (is_filled and alpha.value == 0)
        is_white = is_painted and is_filled and min(red.value, green.value, blue.value) >= MIN_WHITE_LEVEL
        is_hidden = False
        if is_painted and (group_name := _get_content_group_name(text_object)) is not None:
            if self._hidden_groups is None:
                self._hidden_groups = _find_hidden_groups(self._page)
            is_hidden = group_name in self._hidden_groups
        return TextStyle(is_painted, bool(is_white), is_hidden)


def _get_content_group_name(text_object: Any) -> bytes | None:
    """Return the name of the optional content group of `text_object`, or `None`."""
    for index in range(raw.FPDFPageObj_CountMarks(text_object)):
        mark = raw.FPDFPageObj_GetMark(text_object, index)
        name, length = (ctypes.c_ushort * 256)(), ctypes.c_ulong()
        raw.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), length)
        if bytes(name)[: length.value] == "OC\0".encode("utf-16-le"):
            raw.FPDFPageObjMark_GetParamStringValue(mark, b"Name", name, ctypes.sizeof(name), length)
            return bytes(name)
    return None


def _find_hidden_groups(page: pdfium.PdfPage) -> set[bytes]:
    """Return the content groups whose text does not affect the rendering. PDFium does not expose this."""
    groups = defaultdict(list)
    for text_object in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        if (name := _get_content_group_name(text_object.raw)) is not None:
            groups[name].append(text_object.raw)

    def render_bitmap() -> bytes:
        with closing(page.render(scale=600 / max(page.get_size()), grayscale=True)) as bitmap:
            return bytes(bitmap.buffer)

    baseline, hidden_groups = render_bitmap(), set()
    for name, text_objects in list(groups.items())[:MAX_CONTENT_GROUPS]:
        for text_object in text_objects:
            raw.FPDFPageObj_SetIsActive(text_object, False)
        if render_bitmap() == baseline:
            hidden_groups.add(name)
        for text_object in text_objects:
            raw.FPDFPageObj_SetIsActive(text_object, True)
    return hidden_groups
