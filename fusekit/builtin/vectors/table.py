"""Word vector lookup: the mean of the word's own row, if any, and of its subwords' rows."""

import string
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

VECTOR_CACHE_SIZE = 2**15
FNV_OFFSET, FNV_PRIME = 2166136261, 16777619
END_OF_LINE = "</s>"
PUNCTUATION = string.punctuation + "“”„‘’«»¿¡…–—"


class Subwords(NamedTuple):
    """fastText's character n-grams, hashed into `bucket_count` rows. A count of 0 disables them."""

    bucket_count: int = 0
    min_length: int = 0
    max_length: int = 0

    def hash_ngrams(self, word: str) -> Iterator[int]:
        """Yield the bucket of each n-gram of `word`. gensim's equivalent is too slow to import."""
        if not self.bucket_count or word == END_OF_LINE:
            return
        characters = [character.encode(errors="replace") for character in f"<{word}>"]
        for start in range(len(characters)):
            hash_value = FNV_OFFSET
            for size, character in enumerate(characters[start : start + self.max_length], 1):
                for byte in character:
                    # fastText sign-extends each byte.
                    hash_value = (hash_value ^ (byte if byte < 128 else byte - 256)) * FNV_PRIME & 0xFFFFFFFF
                if size >= self.min_length and (size > 1 or 0 < start < len(characters) - 1):
                    yield hash_value % self.bucket_count


NO_SUBWORDS = Subwords()
"""Marks a plain word list, as opposed to a fastText model."""


def build_word_index(words: Iterable[bytes]) -> np.ndarray:
    """Return an array [2, words] of the sorted 64-bit hashes of `words`, and the row of each hash.

    This takes 16 bytes per word, and does not disclose the words of a private corpus.
    """
    keys = np.fromiter(map(_hash_word, words), np.int64)
    rows = keys.argsort(kind="stable")
    return np.stack([keys[rows], rows])


def _hash_word(word: bytes) -> int:
    return int.from_bytes(blake2b(word, digest_size=8).digest(), signed=True)


class VectorTable:
    """A word index, and a matrix of the word rows followed by the subword buckets."""

    def __init__(self, index: np.ndarray, matrix: np.ndarray, subwords: Subwords) -> None:
        self.keys, self.rows = index
        self.matrix = matrix
        self.subwords = subwords
        self.dim: int = matrix.shape[1]
        self._get_cached_vector = lru_cache(VECTOR_CACHE_SIZE)(self._compute_vector)

    def lookup(self, words: Sequence[str]) -> np.ndarray:
        """Return the float32 vectors of `words`, of shape [words, dim]."""
        return np.array([self._get_cached_vector(word) for word in words], np.float32).reshape(-1, self.dim)

    def read_rows(self, rows: list[int]) -> np.ndarray:
        return self.matrix[rows]

    def _compute_vector(self, word: str) -> np.ndarray:
        rows = self._find_rows(word)
        rows += [len(self.keys) + bucket for bucket in self.subwords.hash_ngrams(word)]
        if not rows and self.subwords == NO_SUBWORDS:
            # Word lists are often lowercase, and were built with punctuation removed.
            stripped = word.strip(PUNCTUATION) or word
            rows = (
                self._find_rows(word.lower())
                or self._find_rows(stripped)
                or self._find_rows(stripped.lower())
            )
        return self.read_rows(rows).sum(axis=0) / max(len(rows), 1)

    def _find_rows(self, word: str) -> list[int]:
        key = _hash_word(word.encode(errors="replace"))
        index = self.keys.searchsorted(key)
        return [self.rows[index]] if index < len(self.keys) and self.keys[index] == key else []
