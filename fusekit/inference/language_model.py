"""An encoder-independent unigram and bigram model for out-of-distribution detection on text."""

import re
import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

MAX_WORDS = 200
MIN_COUNT, UNKNOWN_COUNT = 2, 0.5
# Chinese and Japanese are written without spaces, so each of their characters is a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


def hash_terms(text: str) -> np.ndarray:
    """Return the distinct hashes of the words and bigrams of `text`, with every digit replaced by 0."""
    words = WORD.findall(re.sub(r"\d", "0", text.casefold()))[:MAX_WORDS]
    terms = [*words, *map(" ".join, pairwise(["", *words]))]
    return np.unique(np.array([zlib.crc32(term.encode()) for term in terms], np.uint32))


@dataclass
class LanguageModel:
    """Document frequencies of the terms of the training texts.

    Attributes:
        hashes: [terms], sorted, of the terms in at least `MIN_COUNT` documents.
        counts: [terms] document frequencies.
        limit: The mean surprisal above which a text is out of distribution.
    """

    hashes: np.ndarray
    counts: np.ndarray
    document_count: int
    limit: float = float("inf")

    def compute_surprisal(self, terms: np.ndarray, *, leave_one_out: bool = False) -> float:
        """Return the mean negative log frequency of `terms`, which is highest if there are none."""
        indices = np.searchsorted(self.hashes, terms).clip(max=len(self.hashes) - 1)
        counts = np.where(self.hashes[indices] == terms, self.counts[indices], 0) - leave_one_out
        counts = np.where(counts >= MIN_COUNT, counts, UNKNOWN_COUNT) if len(terms) else UNKNOWN_COUNT
        return float(np.log(self.document_count / counts).mean())

    def is_out_of_distribution(self, text: str) -> bool:
        return self.compute_surprisal(hash_terms(text)) > self.limit
