"""Detects target leakage in the columns of a table."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fusekit.core.records import Dataset
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.tables.numerals import Notation

MIN_ROWS = 10
"""With fewer rows, a column may match the label by chance."""
MIN_MATCH_RATE = 0.9
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
WORD_PATTERN = re.compile(r"[\u3040-\u9fff]|[^\W\d_]+|\d+(?:[.,]\d+)*")

Words = tuple[str, ...]


def find_leaking_columns(samples: Sequence[Sample], dataset: Dataset) -> list[str]:
    """Return the columns that reveal the label on their own: as a code, in words, or as a scaled copy."""
    if not dataset.is_table or not samples:
        return []
    labels = [sample.label for sample in samples]
    columns = []
    for column, kind in dataset.inputs.items():
        values = [sample.record.inputs.get(column) for sample in samples]
        cells = [value if isinstance(value, str) else "" for value in values]
        if kind in ("value", "text") and (
            _determines_label(values, labels)
            or _mentions_label(cells, labels)
            or _is_scaled_label(cells, labels)
        ):
            columns.append(column)
    return columns


def _determines_label(values: Sequence[object], labels: Sequence[str]) -> bool:
    """Return whether a row's label is predictable from the other rows that have the same value."""
    label_counts: dict[object, Counter[str]] = defaultdict(Counter)
    for value, label in zip(values, labels, strict=True):
        label_counts[value][label] += 1
    majorities = [max(counts.values()) for counts in label_counts.values()]
    error_count = len(labels) - sum(count for count in majorities if count > 1)
    baseline_error_count = len(labels) - max(Counter(labels).values())
    return error_count <= 0.02 * baseline_error_count


def _mentions_label(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether non-empty `cells` mention their own row's label, and rarely another label.

    Rates are macro-averaged, so that one large class whose texts mention it does not flag the column.
    """
    rows = [
        (_tokenize_text(cell), {_tokenize_text(name) for name in label.split(";")} - {()})
        for cell, label in zip(cells, labels, strict=True)
        if cell.strip()
    ]
    sizes = Counter(name for _, row_labels in rows for name in row_labels)
    if len(rows) < MIN_ROWS or len(sizes) < 2:
        return False
    lengths = sorted({len(name) for name in sizes}, reverse=True)
    first_words = {name[0] for name in sizes}
    true_mentions, false_mentions = Counter[Words](), Counter[Words]()
    for words, row_labels in rows:
        mentioned, end = set(), 0
        for start, word in enumerate(words):
            if start < end or word not in first_words:
                continue
            # The longest label first, so that "not spam" does not name "spam".
            phrases = (words[start : start + length] for length in lengths)
            if name := next((phrase for phrase in phrases if phrase in sizes), None):
                mentioned.add(name)
                end = start + len(name)
        true_mentions.update(mentioned & row_labels)
        false_mentions.update(mentioned - row_labels)
    recall = np.mean([true_mentions[name] / size for name, size in sizes.items()])
    false_positive_rate = np.mean(
        [false_mentions[name] / max(len(rows) - size, 1) for name, size in sizes.items()]
    )
    return bool(recall >= MIN_MATCH_RATE and false_positive_rate < 0.3)


def _tokenize_text(text: str) -> Words:
    """Split `text` into words without case, plural `s` or trailing `.0`, so `Tax_Forms/7` has `tax form`."""
    words = WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())
    return tuple(re.sub(r"(?<=\w{3})s$|\.0+$", "", word) for word in words)


def _is_scaled_label(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether `cells` equal the numeric `labels`, up to rounding and a constant factor.

    A column that is only correlated with the label, however strongly, is a legitimate feature.
    """
    pairs = np.column_stack([_parse_numbers(cells), _parse_numbers(labels)])
    # Zeros give no ratio, and two unrelated columns may both be mostly zero.
    values, targets = pairs[np.isfinite(pairs).all(axis=1) & pairs.all(axis=1)].T
    distinct, first_indices = np.unique(targets, return_index=True)
    if len(distinct) < MIN_ROWS:
        return False
    errors = values[first_indices] * np.median(distinct / values[first_indices]) - distinct
    median_deviation = np.median(np.abs(distinct - np.median(distinct)))
    return bool(np.mean(np.abs(errors) <= 0.002 * median_deviation) >= MIN_MATCH_RATE)


def _parse_numbers(cells: Sequence[str]) -> np.ndarray:
    """Parse `cells` as floats, with NaN where a cell is not a number."""
    notation, numbers = Notation.learn(cells), []
    for cell in cells:
        try:
            numbers.append(notation.read(cell))
        except ValueError:
            numbers.append(None)
    return np.array(numbers, float)
