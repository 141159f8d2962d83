"""Conversion of EasyOCR's unordered phrases to words in reading order."""

from collections.abc import Iterator
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from fusekit import Word

# The minimum size at which a block is a text column rather than a column of form cells.
MIN_COLUMN_LINES = 3
MIN_COLUMN_ASPECT_RATIO = 8


class Phrase(NamedTuple):
    """A sequence of words on one line, with its bounding box in pixels."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    confidence: float = 1.0

    @property
    def height(self) -> float:
        return self.bottom - self.top


def order_words(phrases: list[Phrase], size: tuple[int, int], right_to_left: bool = False) -> list[Word]:
    """Order words by column, then by line. A phrase's box is divided among its words by character count."""
    width, height = size
    phrases = [
        phrase._replace(text=" ".join(phrase.text.split())) for phrase in phrases if phrase.text.strip()
    ]
    if right_to_left:
        phrases = [
            phrase._replace(left=width - phrase.right, right=width - phrase.left) for phrase in phrases
        ]
    words = []
    for line_index, line in enumerate(
        line for block in _segment_blocks(phrases) for line in _group_lines(block)
    ):
        for phrase in line:
            start, character_width = phrase.left, (phrase.right - phrase.left) / len(phrase.text)
            for text in phrase.text.split():
                end = start + character_width * len(text)
                left, right = (width - end, width - start) if right_to_left else (start, end)
                box = (
                    _normalize_coordinate(left, width),
                    _normalize_coordinate(phrase.top, height),
                    _normalize_coordinate(right, width),
                )
                words.append(
                    Word(
                        text,
                        (*box, _normalize_coordinate(phrase.bottom, height)),
                        phrase.confidence,
                        line_index,
                    )
                )
                start = end + character_width
    return words


def _normalize_coordinate(position: float, length: int) -> float:
    return min(max(position / length, 0.0), 1.0)


def _segment_blocks(phrases: list[Phrase]) -> Iterator[list[Phrase]]:
    """Yield blocks by recursive XY-cut: between columns if possible, otherwise at the widest line gap."""
    stack = [phrases] if phrases else []
    while stack:
        block = stack.pop()
        columns = (cut for cut in _find_cuts(block, "left", "right") if all(map(_is_column, cut)))
        if cut := next(columns, None) or next(_find_cuts(block, "top", "bottom"), None):
            stack += reversed(cut)
        else:
            yield block


def _find_cuts(block: list[Phrase], start: str, end: str) -> Iterator[tuple[list[Phrase], list[Phrase]]]:
    """Yield the partitions of `block` at gaps along the axis from `start` to `end`, widest gap first."""
    ordered = sorted(block, key=lambda phrase: getattr(phrase, start))
    max_ends = accumulate((getattr(phrase, end) for phrase in ordered), max)
    gaps = [
        getattr(phrase, start) - previous_end
        for phrase, previous_end in zip(ordered[1:], max_ends, strict=False)
    ]
    for index in sorted(range(len(gaps)), key=lambda index: -gaps[index]):
        if gaps[index] > 0:
            yield ordered[: index + 1], ordered[index + 1 :]


def _is_column(block: list[Phrase]) -> bool:
    is_wide = (
        median((phrase.right - phrase.left) / max(phrase.height, 1) for phrase in block)
        >= MIN_COLUMN_ASPECT_RATIO
    )
    return is_wide and len(_group_lines(block)) >= MIN_COLUMN_LINES


def _group_lines(block: list[Phrase]) -> list[list[Phrase]]:
    """Group `block` into lines. A phrase joins the line whose last phrase it aligns with, allowing skew."""
    lines: list[list[Phrase]] = []
    for phrase in sorted(block, key=lambda phrase: phrase.left):
        line = min(lines, key=lambda line: _get_vertical_offset(line[-1], phrase), default=None)
        if line and _get_vertical_offset(line[-1], phrase) < min(line[-1].height, phrase.height) / 2:
            line.append(phrase)
        else:
            lines.append([phrase])
    return sorted(lines, key=lambda line: line[0].top + line[0].bottom)


def _get_vertical_offset(first: Phrase, second: Phrase) -> float:
    return abs(first.top + first.bottom - second.top - second.bottom) / 2
