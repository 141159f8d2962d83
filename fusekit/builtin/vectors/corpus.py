"""Corpus reading and standardization for trained word vectors, in bounded time and memory."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from fusekit import State
from fusekit.builtin.vectors.table import Subwords, VectorTable, build_word_index

MAX_CORPUS_WORDS = 2_000_000
MAX_VOCABULARY = 20_000
MIN_BUCKETS, MAX_BUCKETS = 512, 40_000
BUCKETS_PER_WORD = 8
# At unit variance, 300 dimensions outweigh a page's image encoding, and SGD at the paper's rate diverges.
TARGET_NORM = 3.5


class Corpus(NamedTuple):
    """Tokenized texts, with the count of each word in the vocabulary."""

    sentences: list[list[str]]
    word_count: int
    vocabulary: dict[str, int]
    subwords: Subwords


class Embeddings(NamedTuple):
    """Word `vectors` [words, dim], and the `VectorTable` `matrix` [words + buckets, dim] that yields them."""

    words: list[str]
    vectors: np.ndarray
    matrix: np.ndarray


def fit_table(sentences: Iterable[list[str]], dim: int, train: Callable[[Corpus], Embeddings]) -> State:
    """Return the state for `load_table`: the result of `train`, standardised over the corpus."""
    corpus = _read_corpus(sentences)
    if not corpus.vocabulary:
        return {
            "index": build_word_index([]),
            "matrix": np.zeros((0, dim), np.float16),
            "subwords": [0, 0, 0],
        }
    words, vectors, matrix = train(corpus)
    # fastText adds an end-of-line token, which is not in the vocabulary.
    weights = [corpus.vocabulary.get(word, 1e-9) for word in words]
    mean = np.average(vectors, axis=0, weights=weights)
    std = np.sqrt(np.average((vectors - mean) ** 2, axis=0, weights=weights))
    # A vector is a mean of rows, so standardising the rows standardises it.
    matrix = (matrix - mean) * (TARGET_NORM / np.sqrt(dim) / np.where(std > 1e-4, std, 1))
    return {
        "index": build_word_index(word.encode(errors="replace") for word in words),
        "matrix": matrix.astype(np.float16),
        "subwords": list(corpus.subwords),
    }


def load_table(state: State) -> VectorTable:
    """Build the lookup table from the result of `fit_table`."""
    return VectorTable(state["index"], state["matrix"].astype(np.float32), Subwords(*state["subwords"]))


def _read_corpus(sentences: Iterable[list[str]]) -> Corpus:
    texts, remaining = [], MAX_CORPUS_WORDS
    for sentence in filter(None, sentences):
        texts.append([sys.intern(word) for word in sentence[:remaining]])
        remaining -= len(texts[-1])
        if not remaining:
            break
    counts = Counter(chain.from_iterable(texts))
    most_common = counts.most_common(MAX_VOCABULARY)
    # A word that occurs once is usually OCR noise, and is better composed from its subwords.
    vocabulary = {word: count for word, count in most_common if count > 1} or dict(most_common)
    bucket_count = min(MAX_BUCKETS, max(MIN_BUCKETS, BUCKETS_PER_WORD * len(vocabulary)))
    return Corpus(texts, counts.total(), vocabulary, Subwords(bucket_count, 3, 6))
