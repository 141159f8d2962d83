"""Infers the input kind of a table column."""

# Unlike Path's methods, the os.path predicates do not raise on an overlong name.
# ruff: noqa: PTH122

import re
from collections.abc import Callable, Sequence
from os.path import isfile, splitext
from pathlib import Path

from fusekit.core.errors import InputError
from fusekit.core.records import File, InputKind, TextFile
from fusekit.data import documents
from fusekit.data.tables.cells import Cell, to_path
from fusekit.data.tables.dates import is_date
from fusekit.data.tables.numerals import is_missing, is_number

MAX_SAMPLED_CELLS = 1000
MAX_PATH_LENGTH = 400

URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+|www\.\S+", re.IGNORECASE)
FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{0,4}")
PATH = re.compile(
    r"(?:[A-Za-z]:[\\/]|[~.]{0,2}/|\\\\)\S.*|\S*[\\/]\S*\.[A-Za-z]\w{0,4}|\S*\d\S*\.[A-Za-z]\w{1,4}"
)
ID_NAME = re.compile(
    r"(?:.*[\W_])?(?:id|uuid|guid|sku)|id[\W_].*|index|idx|row|#|unnamed: \d+|__index_level_\d+__"
)
SERIAL_NAME = re.compile(r".*id|(?:.*[\W_])?(?:no|nr|number|ref|key)\.?")
WORD_ENDING_IN_ID = re.compile(r"(?:acid|aid|bid|fluid|grid|humid|lipid|liquid|roid|solid)$")
FRACTION = re.compile(r"[.,]\d*[1-9]")
CODE = re.compile(r"(?=.*\d)[!-~]+")
TIME_NAME = re.compile(r"date$|^date|time|(?:^|[\W_])(?:at|on|ts|epoch|created|updated)$")
IMAGE_NAME = re.compile(r"image|img|photo|picture|scan")


class ColumnProfile:
    """Statistics of a sample of a column's `cells`. Relative paths are resolved against `base`."""

    def __init__(self, name: str, cells: Sequence[Cell], base: Path) -> None:
        self.name, self.base = name, base
        self.non_empty_cells = [cell for cell in cells if isinstance(cell, File) or (cell and cell.strip())]
        sample = self.non_empty_cells[:: len(self.non_empty_cells) // MAX_SAMPLED_CELLS + 1]
        self.files = [cell for cell in sample if isinstance(cell, File)]
        self.texts = [cell.strip() for cell in sample if isinstance(cell, str)]
        present_texts = [text for text in self.texts if not is_missing(text)]
        self.is_numeric = 2 * sum(map(is_number, present_texts)) > len(present_texts)
        self.has_dates = 2 * sum(map(is_date, present_texts)) > len(present_texts)

    def _majority_matches(self, predicate: Callable[[str], object]) -> bool:
        match_count = sum(bool(predicate(text)) for text in self.texts if len(text) <= MAX_PATH_LENGTH)
        return 2 * match_count > len(self.texts)

    def _has_suffixes(self, suffixes: frozenset[str] | set[str]) -> bool:
        return self._majority_matches(lambda text: splitext(text)[1].lower() in suffixes)

    def has_document_paths(self) -> bool:
        """Return whether most cells are paths with a document suffix, whether or not the files exist."""
        suffixes = documents.get_document_suffixes()
        return self._has_suffixes(suffixes) and not self._majority_matches(URL.fullmatch)

    def is_empty_image_column(self) -> bool:
        """Return whether the column is empty and has a name such as `photo`, as in rows to predict."""
        return not self.non_empty_cells and bool(IMAGE_NAME.search(self.name))

    def infer_file_kind(self) -> InputKind | None:
        """Return the kind of the files that the column contains or references, or `None` if it has none."""
        if self.name == "image":
            return "image"
        if self.files:
            if isinstance(self.files[0], TextFile) or self.name == "text":
                return "text"
            return "image" if any(map(_is_document, self.files[:10])) else "file"
        paths = (to_path(text, self.base) for text in self.texts)
        has_existing_files = self._majority_matches(FILE_NAME.fullmatch) and any(map(isfile, paths))
        if self._has_suffixes({".txt"}) and (
            has_existing_files
            or (self.name == "text" and self._majority_matches(lambda text: " " not in text))
        ):
            return "text"
        if self.name == "text":
            return None
        if self.has_document_paths() and (has_existing_files or IMAGE_NAME.search(self.name)):
            return "image"
        return "file" if has_existing_files else None

    def infer_scalar_kind(self) -> InputKind:
        """Return `"text"` for free text, or `"value"` for numbers, dates and categories."""
        if self.name == "text":
            return "text"
        if not self.texts or self.is_numeric or self.has_dates:
            return "value"
        # The byte length approximates the word count for scripts without spaces.
        word_counts = (max(len(text.split()), len(text.encode()) / 15) for text in self.texts)
        mean_word_count = sum(word_counts) / len(self.texts)
        is_mostly_unique = 2 * len(set(self.texts)) > len(self.texts)
        return "text" if mean_word_count > 8 or (mean_word_count >= 2 and is_mostly_unique) else "value"

    def get_exclusion_reason(self) -> str | None:
        """Describe the content if it is unsuitable for training, such as `"ids"`, or return `None`."""
        if self.name == "text":
            return None
        if not self.non_empty_cells:
            return "nothing"
        if self._majority_matches(URL.fullmatch):
            return "URLs"
        if self.has_document_paths() or self._majority_matches(PATH.fullmatch):
            return "paths of files that are not there"
        if ID_NAME.fullmatch(self.name):
            return "ids"
        if self.has_dates or len(self.texts) < 5 or len(set(self.texts)) < 0.95 * len(self.texts):
            return None
        has_fractions = self.is_numeric and any(map(FRACTION.search, self.texts))
        if SERIAL_NAME.fullmatch(self.name) and not WORD_ENDING_IN_ID.search(self.name) and not has_fractions:
            return "ids"
        if all(re.fullmatch(r"\d{1,18}", text) for text in self.texts):
            low, high, count = min(map(int, self.texts)), max(map(int, self.texts)), len(self.non_empty_cells)
            # A few ages or prices can be consecutive by chance, but then they seldom start at 1.
            if 0.9 * (high - low) < count == len(set(self.non_empty_cells)) and (low <= 2 or count >= 100):
                return "row numbers"
            is_timestamp = TIME_NAME.search(self.name)  # Such as Unix time, which pandas writes to JSON.
            return "ids" if len(str(low)) == len(str(high)) >= 8 and not is_timestamp else None
        is_code = (
            len(self.non_empty_cells) >= 10 and not self.is_numeric and self._majority_matches(CODE.fullmatch)
        )
        return "ids or other codes that never repeat" if is_code else None


def _is_document(file: File) -> bool:
    try:
        documents.Document(file).close()
    except InputError:
        return False
    return True
