"""Text preprocessing for `tfidf`. An n-gram is a 64-bit hash whose top two bits identify its analyzer."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from fusekit import Preparation, State

WORD_PATTERN = re.compile(r"\w+")
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
ANALYZER_SHIFT = np.uint64(62)
OPENING_NGRAM_LENGTHS = (3, 4, 5)


class TfidfPreparation(Preparation):
    """Converts a text to the `ids` and TF-IDF `weights` of its in-vocabulary n-grams."""

    cache_version = 1

    def __init__(
        self,
        *,
        words: tuple[int, ...],
        characters: tuple[int, ...],
        shapes: tuple[int, ...],
        opening: int,
        max_characters: int,
    ) -> None:
        self.words, self.characters, self.shapes = words, characters, shapes
        self.opening, self.max_characters = opening, max_characters

    def setup(self, state: State) -> None:
        self.vocabulary, self.idf = state["vocabulary"], state["idf"]

    def prepare(self, value: str) -> dict[str, np.ndarray]:
        ids, weights = compute_tfidf(*self.count_ngrams(value), self.vocabulary, self.idf)
        # A zero-weight entry keeps an empty text from producing an empty tensor.
        return {"ids": np.append(ids, 0), "weights": np.append(weights, np.float32(0))}

    def count_ngrams(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted, unique n-gram hashes of `text`, and their counts."""
        text = text[: self.max_characters]
        lines = "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))
        lines = f"\n{lines}\n" if lines else ""
        code_points = _encode_code_points(lines)
        tokens = np.array(
            [zlib.crc32(word.encode()) for word in WORD_PATTERN.findall(text.lower())], np.uint64
        )
        analyzers = (
            _hash_ngrams(code_points, self.characters),
            _hash_ngrams(tokens, self.words),
            _hash_ngrams(_compute_word_shapes(code_points), self.shapes),
            _hash_ngrams(_encode_code_points(lines[: self.opening].lower()), OPENING_NGRAM_LENGTHS),
        )
        tagged = [
            hashes >> np.uint64(2) | np.uint64(index) << ANALYZER_SHIFT
            for index, hashes in enumerate(analyzers)
        ]
        return np.unique(np.concatenate(tagged), return_counts=True)


def compute_tfidf(
    ngrams: np.ndarray, counts: np.ndarray, vocabulary: np.ndarray, idf: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the vocabulary indices and weights of the known `ngrams`, L2-normalized per analyzer."""
    ids = np.searchsorted(vocabulary, ngrams)
    is_known = ids < len(vocabulary)
    is_known[is_known] = vocabulary[ids[is_known]] == ngrams[is_known]
    ids, analyzer_ids = ids[is_known], (ngrams[is_known] >> ANALYZER_SHIFT).astype(np.intp)
    weights = (1 + np.log(counts[is_known], dtype=np.float32)) * idf[ids]
    weights /= np.sqrt(np.bincount(analyzer_ids, np.square(weights)))[analyzer_ids]
    return ids, weights


def _encode_code_points(text: str) -> np.ndarray:
    """Return the code points of `text`, with every digit mapped to 0 so that dates and amounts generalize."""
    code_points = np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")
    return np.where(np.strings.isdigit(code_points.view("<U1")), np.uint32(ord("0")), code_points)


def _compute_word_shapes(code_points: np.ndarray) -> np.ndarray:
    """Reduce `code_points` to word shapes: `REF: Meeting, 00 May` becomes `AA: Aa, 00 Aa`."""
    glyphs = code_points.view("U1")
    shapes = np.where(np.strings.isalpha(glyphs), np.uint32(ord("a")), code_points)
    shapes[np.strings.isupper(glyphs)] = ord("A")
    is_repeat = np.diff(shapes, prepend=np.uint32(0)) == 0
    return shapes[~(is_repeat & ((shapes == ord("a")) | ((shapes == ord("A")) & np.roll(is_repeat, 1))))]


def _hash_ngrams(symbols: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Return the polynomial hash of every n-gram of `symbols`, for each n in `lengths`."""
    hashes, ngram_hashes = np.ones(len(symbols) + 1, np.uint64), [np.empty(0, np.uint64)]
    for length in range(1, max(lengths, default=0) + 1):
        hashes = (hashes[:-1] + symbols[length - 1 :]) * HASH_MULTIPLIER
        if length in lengths:
            ngram_hashes.append(hashes)
    return np.concatenate(ngram_hashes)
