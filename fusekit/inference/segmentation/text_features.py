"""Text features for page stream segmentation: page numbers, salutations, closings and term overlap."""

import re
from typing import NamedTuple, Self

import numpy as np

HEADER_LINE_COUNT, FOOTER_LINE_COUNT = 6, 3
MIN_PROSE_WORDS = 6
MAX_SALUTATION_OFFSET = 700

PAGE_WORD = r"(?:page|pg|seite|blatt|p[aá]gina|p[aá]g|blad|side|sida|sivu|strona|strana|стр|страница)"
OF_WORD = r"(?:of|von|de|di|sur|van|av|af|z|из|/)"
NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
PAGE_NUMBER_PATTERNS = (
    re.compile(
        rf"\b{PAGE_WORD}[\s.:#-]*(\d{{1,3}}|{'|'.join(NUMBER_WORDS)})\b(?:\s*{OF_WORD}\s*(\d{{1,3}})\b)?"
    ),
    re.compile(rf"^\W*(\d{{1,2}})\s*{OF_WORD}\s*(\d{{1,2}})\W*$"),
    re.compile(r"(?:^|\s)[-~=\u2013\u2014]\s?(\d{1,2})\s?[-~=\u2013\u2014]()(?:\s|$)"),
)
STANDALONE_NUMBER = re.compile(r"\W{0,2}(\d{1,2})\W{0,2}")
SALUTATIONS = r"dear|gentlemen|sehr geehrte|madame|monsieur|estimad|gentile|geachte|memo|subject"
SALUTATION = re.compile(rf"^\W{{0,9}}({SALUTATIONS}|(to|from|re)\s*:)", re.IGNORECASE | re.MULTILINE)
CLOSINGS = r"sincerely|regards|yours|cordial|respectfully|mit freundlichen|atentamente|met vriendelijke"
CLOSING = re.compile(rf"\W*(\w+ ){{0,2}}({CLOSINGS}|cc\s*:|(enclosure|attachment)s?\W*$)", re.IGNORECASE)
TERM = re.compile(r"\w{3,}")

PRIOR_WEIGHTS = {
    "page_number_is_1": 1.5,
    "page_number_above_1": -3.0,
    "page_numbers_consecutive": -1.5,
    "previous_number_below_total": -2.0,
    "previous_number_equals_total": 2.0,
    "has_standalone_number": -0.5,
    "starts_mid_sentence": -1.0,
    "previous_ends_mid_sentence": -0.5,
    "sentence_continues": -1.0,
    "has_salutation": 1.5,
    "previous_has_closing": 1.0,
    "entity_overlap": -0.3,
    "header_overlap": -0.3,
}
"""The prior weight of every pair feature in the log-odds of a boundary."""


class PageTextFeatures(NamedTuple):
    """The features of one page's text.

    Attributes:
        page_number: The printed page number, or 0.
        page_total: The printed page count, such as the 3 of "page 2 of 3", or 0.
        has_standalone_number: A top or bottom line consists of a number above 1, possibly the page number.
        starts_mid_sentence: The first prose line begins in lower case.
        ends_mid_sentence: The last prose line has no sentence terminator.
        has_salutation: The text opens like a letter or a memo.
        has_closing: The text contains a letter's closing phrase.
        entity_terms: The capitalized words and the numbers.
        header_terms: The `entity_terms` of the first lines, where continuation pages repeat the subject.
    """

    page_number: int
    page_total: int
    has_standalone_number: bool
    starts_mid_sentence: bool
    ends_mid_sentence: bool
    has_salutation: bool
    has_closing: bool
    entity_terms: frozenset[str]
    header_terms: frozenset[str]

    @classmethod
    def from_text(cls, text: str) -> Self:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        header, footer = lines[:HEADER_LINE_COUNT], lines[-FOOTER_LINE_COUNT:]
        number_matches = (STANDALONE_NUMBER.fullmatch(line) for line in lines[:2] + lines[-1:])
        opening, ending = list(filter(_is_prose, header)), list(filter(_is_prose, footer))
        return cls(
            *_parse_page_number(header + footer),
            has_standalone_number=any(match and int(match[1]) > 1 for match in number_matches),
            starts_mid_sentence=bool(opening) and opening[0][0].islower(),
            ends_mid_sentence=bool(ending) and (ending[-1][-1].islower() or ending[-1][-1] in ",-"),
            has_salutation=bool(SALUTATION.search("\n".join(lines)[:MAX_SALUTATION_OFFSET])),
            has_closing=any(map(CLOSING.match, lines)),
            entity_terms=_extract_entity_terms(lines),
            header_terms=_extract_entity_terms(header),
        )


def compute_text_pair_features(
    previous: PageTextFeatures | None, current: PageTextFeatures | None
) -> np.ndarray:
    """Return the features in the order of `PRIOR_WEIGHTS`, or NaNs if either page has no text."""
    if previous is None or current is None:
        return np.full(len(PRIOR_WEIGHTS), np.nan)
    values = [
        current.page_number == 1,
        current.page_number > 1,
        previous.page_number > 0 and current.page_number == previous.page_number + 1,
        previous.page_number < previous.page_total,
        0 < previous.page_number == previous.page_total,
        current.has_standalone_number,
        current.starts_mid_sentence,
        previous.ends_mid_sentence,
        previous.ends_mid_sentence and current.starts_mid_sentence,
        current.has_salutation,
        previous.has_closing,
        _compute_overlap(current.entity_terms, previous.entity_terms),
        _compute_overlap(current.header_terms, previous.entity_terms),
    ]
    return np.array(values, float)


def find_number_with_total(text: str) -> tuple[int, int]:
    """Return the only "page 2 of 3" anywhere in `text`, such as in an invoice's header block, or (0, 0)."""
    matches = {match[0] for match in PAGE_NUMBER_PATTERNS[0].finditer(text.lower()) if match[2]}
    numbers = {_parse_page_number([match]) for match in matches}
    return numbers.pop() if len(numbers) == 1 else (0, 0)


def _parse_page_number(lines: list[str]) -> tuple[int, int]:
    """Return the first (page number, page total) in `lines`, with 0 for a missing value."""
    for pattern in PAGE_NUMBER_PATTERNS:
        for line in lines:
            # In prose, "page 4" without a total is a cross-reference.
            if (match := pattern.search(line.lower())) and (match[2] or not _is_prose(line)):
                number = NUMBER_WORDS.index(match[1]) + 1 if match[1] in NUMBER_WORDS else int(match[1])
                total = int(match[2] or 0)
                if not total or number <= total:
                    return number, total
    return 0, 0


def _is_prose(line: str) -> bool:
    return sum(word.islower() for word in line.split()) >= MIN_PROSE_WORDS


def _extract_entity_terms(lines: list[str]) -> frozenset[str]:
    return frozenset(term.casefold() for line in lines for term in TERM.findall(line) if not term.islower())


def _compute_overlap(terms: frozenset[str], reference_terms: frozenset[str]) -> float:
    """Return a score in [0, 3) that grows with the smoothed fraction of `terms` in `reference_terms`."""
    return 3 * (len(terms & reference_terms) / (len(terms) + 3)) ** 0.5
