"""Validates whether a PDF page's text layer can replace OCR and determine the page's rotation."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from functools import cached_property
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from fusekit.core.records import Word
from fusekit.data.documents import pdf_images, pdf_words
from fusekit.data.documents.faint_text import MIN_FAINT_CONTRAST
from fusekit.data.documents.ink import InkMap
from fusekit.data.documents.orientation import Orientation
from fusekit.data.documents.patch_network import compute_votes
from fusekit.data.documents.pixels import RelativeBox

MAX_INVALID_FRACTION = 0.05
MIN_LETTER_FRACTION = 0.5
MIN_VOWEL_FRACTION = 0.27  # Languages in the Latin alphabet have about 0.4, and shuffled letters 0.23.
MIN_COVERED_FRACTION = 0.1
MAX_UNCOVERED_RATIO = 0.2
BATCH_SIZE = 8
MAX_SPACED_FRACTION = 0.25
MAX_JOINED_FRACTION = 0.35
MIN_JOINED_WORD_LENGTH = 18
# Latin to Arabic. Asian scripts have different spacing conventions.
LETTER = "[A-Za-z\u00c0-\u06ff]"
ALPHABETIC = re.compile(f"{LETTER}+")
SPACED_OUT = re.compile(rf"(?<!\S)(?:{LETTER} ){{4,}}")
NON_TEXT_FIELD_TYPES = (
    raw.FPDF_FORMFIELD_SIGNATURE,
    raw.FPDF_FORMFIELD_CHECKBOX,
    raw.FPDF_FORMFIELD_RADIOBUTTON,
    raw.FPDF_FORMFIELD_PUSHBUTTON,
)
TEXT_FIELD_TYPES = raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX


class TextLayer:
    """The text layer of an open `page`, validated against its rendered `image`. Words are extracted lazily.

    Attributes:
        rotation: The anticlockwise degrees that make the text upright, or `None` if no direction dominates.
    """

    def __init__(self, page: pdfium.PdfPage, image: Image.Image) -> None:
        self._page, self._image = page, image
        self._text = page.get_textpage()  # Closing the page closes this too.
        self.rotation = pdf_words.detect_text_rotation(page, self._text)

    @cached_property
    def _ink(self) -> InkMap:
        return InkMap(self._image)

    @cached_property
    def _extracted(self) -> pdf_words.ExtractedWords:
        return pdf_words.extract_words(self._page, self._text, self._ink)

    @property
    def words(self) -> list[Word]:
        return self._extracted.words

    def overrides_orientation(self, detected: Orientation | None) -> bool:
        """Return whether `self.rotation` overrides `detected`, which is `None` for a blank image."""
        if self.rotation is None or (detected is not None and detected.rotation == self.rotation):
            return False
        if detected is None:
            return bool(self._extracted.unrendered)
        if detected.has_print and self._is_inverted_ocr(detected.rotation):
            return False
        return _covers_print(self._extracted, self._ink) and (
            self._is_legible() or not self._extracted.is_from_ocr
        )

    def can_replace_ocr(self, rotation: int) -> bool:
        """Return whether the words are valid text that covers most of the print on the page."""
        if not self._text.count_chars() or _has_filled_fields(self._page) or self._is_inverted_ocr(rotation):
            return False
        return (
            self._is_legible()
            and not _is_badly_spaced(self.words)
            and _covers_print(self._extracted, self._ink)
        )

    def find_text_images(self) -> list[RelativeBox]:
        """Return the boxes of images with print that the layer lacks. An OCR layer already includes them."""
        if self._extracted.is_from_ocr:
            return []
        return pdf_images.find_text_images(self._page, self._ink, self.words)

    def _is_inverted_ocr(self, rotation: int) -> bool:
        """Return whether the layer is OCR of an upside-down scan: Latin noise that still covers the print."""
        if self.rotation != (rotation + 180) % 360 or not self._extracted.is_from_ocr:
            return False
        return sum(word.text.isascii() for word in self.words) > len(self.words) / 2

    def _is_legible(self) -> bool:
        return self._extracted.has_unicode_map and _is_natural_text(self.words)


def _has_filled_fields(page: pdfium.PdfPage) -> bool:
    """Return whether `page` has filled form fields or free-text annotations, which the layer omits."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        is_filled = kind == raw.FPDF_ANNOT_WIDGET and _has_visible_text(page, annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if is_filled or kind == raw.FPDF_ANNOT_FREETEXT:
            return True
    return False


def _has_visible_text(page: pdfium.PdfPage, field: Any) -> bool:
    if raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
        return False
    kind = raw.FPDFAnnot_GetFormFieldType(page.formenv, field) if page.formenv else None
    if kind not in TEXT_FIELD_TYPES:
        return kind not in NON_TEXT_FIELD_TYPES
    size = raw.FPDFAnnot_GetFormFieldValue(page.formenv, field, None, 0)
    value = (ctypes.c_ushort * (size // 2))()
    raw.FPDFAnnot_GetFormFieldValue(page.formenv, field, value, size)
    return bool(bytes(value).decode("utf-16-le", "replace").strip("\0 \r\n"))


def _is_natural_text(words: list[Word]) -> bool:
    # Dot leaders and rules are typed as runs of one character.
    text = " ".join(word.text for word in words)
    text = re.sub(r"([._\-=*·…])\1+|(?<!\S)\.(?!\S)", "", text).replace(" ", "")
    category_counts = Counter(map(unicodedata.category, text))
    invalid_count = sum(category_counts[category] for category in ("Cc", "Co", "Cn")) + text.count("\ufffd")
    letter_count = sum(count for kind, count in category_counts.items() if kind[0] in "LMN")
    is_valid = invalid_count <= MAX_INVALID_FRACTION * len(text)
    return is_valid and letter_count > MIN_LETTER_FRACTION * len(text) and not _is_scrambled(text)


def _is_scrambled(text: str) -> bool:
    """Return whether the vowel or accent frequency of `text` indicates a wrong character map."""
    latin = re.findall("[a-zà-öø-ÿ]", text.lower())
    if len(latin) < max(100, len(text) / 2):
        return False
    decomposed = unicodedata.normalize("NFD", text.lower())
    accented_count = sum(not letter.isascii() for letter in latin)
    vowel_count = sum(map(decomposed.count, "aeiouy"))
    return vowel_count < MIN_VOWEL_FRACTION * len(latin) or accented_count > len(latin) / 2


def _is_badly_spaced(words: list[Word]) -> bool:
    """Return whether `words` have spaces between their letters, or lack spaces between them."""
    text = " ".join(word.text for word in words)
    lengths = list(map(len, ALPHABETIC.findall(text)))
    letter_count = sum(lengths)
    if letter_count < 30 or letter_count < len(text) / 5:
        return False
    spaced_count = sum(len(run) // 2 for run in SPACED_OUT.findall(text))
    joined_count = sum(length for length in lengths if length >= MIN_JOINED_WORD_LENGTH)
    is_spaced_out = spaced_count > MAX_SPACED_FRACTION * letter_count
    return is_spaced_out or joined_count > MAX_JOINED_FRACTION * letter_count


def _covers_print(extracted: pdf_words.ExtractedWords, ink: InkMap) -> bool:
    word_mask = ink.build_cell_mask([word.box for word in extracted.words])
    covered, uncovered = ink.strokes & word_mask, ink.strokes & ~word_mask
    if not extracted.is_from_ocr:  # Painted words count even if they are faint or their font is missing.
        covered |= (ink.contrast >= MIN_FAINT_CONTRAST) & word_mask
        covered |= ink.build_cell_mask([word.box for word in extracted.unrendered])
    if covered.sum() <= MIN_COVERED_FRACTION * (covered.sum() + uncovered.sum()):
        return False
    # Uncovered ink may be ruled lines and graphics, or print that the layer lacks.
    uncovered_tiles = ink.find_inked_tiles(uncovered)
    max_print_tiles = MAX_UNCOVERED_RATIO * len(ink.find_inked_tiles(covered))
    if len(uncovered_tiles) <= max_print_tiles:
        return True
    sample = ink.extract_patches(uncovered_tiles[:: math.ceil(len(uncovered_tiles) / 48)], uncovered)
    max_print_patches, print_count = max_print_tiles * len(sample) / len(uncovered_tiles), 0
    for start in range(0, len(sample), BATCH_SIZE):
        if print_count > max_print_patches or print_count + len(sample) - start <= max_print_patches:
            break  # The remaining patches cannot change the result.
        print_count += int((compute_votes(sample[start : start + BATCH_SIZE]).max(axis=1) > 0.5).sum())
    return print_count <= max_print_patches
