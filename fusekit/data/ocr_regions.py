"""Splits a page into regions for OCR, and merges the words of regions into one reading order."""

import numpy as np
from PIL.Image import Image

from fusekit.core.records import Word

SPLIT_VERSION = 1
"""Part of the cache key of a region's words. Increment it when the result of `split_page` changes."""
SPLIT_HEIGHT_RANGE = (0.28, 0.36)
OPENING_CHARACTERS = 300
MIN_IMAGE_WORD_CONFIDENCE = 0.3
"""OCR reads the graphics in an embedded image as words of low confidence."""

PixelBox = tuple[int, int, int, int]


def split_page(page: Image) -> tuple[PixelBox, PixelBox]:
    """Return the top third of `page` and the remainder, split at the row with the fewest edges."""
    first_row, last_row = (round(fraction * page.height) for fraction in SPLIT_HEIGHT_RANGE)
    band = np.asarray(page.crop((0, first_row, page.width, last_row + 1)).convert("L"), np.int16)
    edges = np.abs(np.diff(band, axis=1)).sum(1)
    kernel = np.ones(min(len(edges), 1 + page.height // 250))
    # Zero padding would make the ends of the band look empty.
    smoothed = np.convolve(np.pad(edges, len(kernel) // 2, "edge"), kernel, "valid")
    split_row = min(max(first_row + int(smoothed.argmin()), 1), page.height)
    return (0, 0, page.width, split_row), (0, min(split_row, page.height - 1), page.width, page.height)


def to_page_coordinates(words: list[Word], region: PixelBox, page_size: tuple[int, int]) -> list[Word]:
    """Convert the boxes of `words` from fractions of `region` to fractions of the page."""
    offset = np.divide(region[:2] * 2, page_size * 2)
    scale = np.divide((region[2] - region[0], region[3] - region[1]) * 2, page_size * 2)
    return [word._replace(box=tuple((offset + scale * word.box).tolist())) for word in words]


def concatenate_words(top: list[Word], bottom: list[Word]) -> list[Word]:
    line_count = top[-1].line + 1 if top else 0
    return top + [word._replace(line=word.line + line_count) for word in bottom]


def get_opening(text: str) -> str:
    """Return the prefix of `text` that the top region of a page typically contains."""
    return text.lstrip()[:OPENING_CHARACTERS]


def merge_image_words(layer: list[Word], image_words: list[Word]) -> list[Word]:
    """Insert the `image_words` that the text `layer` lacks, after the last of its lines above them."""
    added = [
        word
        for word in image_words
        if word.confidence >= MIN_IMAGE_WORD_CONFIDENCE
        and not any(_contains_center(layer_word, word) for layer_word in layer)
    ]
    if not added:
        return layer
    top = min(word.box[1] for word in added)
    first_line = 1 + max((word.line for word in layer if word.box[1] < top), default=-1)
    line_count = 1 + added[-1].line - added[0].line
    return [
        *(word for word in layer if word.line < first_line),
        *(word._replace(line=first_line + word.line - added[0].line) for word in added),
        *(word._replace(line=word.line + line_count) for word in layer if word.line >= first_line),
    ]


def _contains_center(outer: Word, inner: Word) -> bool:
    left, top, right, bottom = outer.box
    x, y = (inner.box[0] + inner.box[2]) / 2, (inner.box[1] + inner.box[3]) / 2
    return left <= x <= right and top <= y <= bottom
