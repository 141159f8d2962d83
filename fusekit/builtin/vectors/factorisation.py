"""Subword vectors from a truncated SVD of word co-occurrence statistics.

Skip-gram implicitly factorizes the pointwise mutual information (PMI) matrix (Levy and Goldberg, 2014). This
module factorizes it explicitly, and so needs no compiled trainer.
"""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from fusekit.builtin.vectors.corpus import Corpus, Embeddings
from fusekit.builtin.vectors.table import Subwords

WINDOW_SIZE = 5
CONTEXT_SMOOTHING = 0.75  # Unsmoothed PMI is biased towards rare contexts.
SUBWORD_PASSES = 4


def factorise_pmi(corpus: Corpus, dim: int) -> Embeddings:
    """Factorise the PMI matrix of `corpus` into `dim`-dimensional vectors."""
    words, counts = list(corpus.vocabulary), np.array(list(corpus.vocabulary.values()), np.float32)
    pmi = _compute_positive_pmi(_count_cooccurrences(corpus.sentences, words))
    left_vectors, singular_values, _ = randomized_svd(pmi, min(dim, len(words)), n_iter=2, random_state=0)
    targets = normalize(left_vectors * np.sqrt(singular_values))
    # A random rotation spreads the variance over all dimensions, which are later standardized separately.
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, len(singular_values))))
    targets = (targets - np.average(targets, axis=0, weights=counts)) @ rotation.T.astype(np.float32)

    # Each pass adds to a row the mean residual of its words, so similar spellings get similar vectors.
    averaging = _build_averaging_matrix(words, corpus.subwords)
    back_projection = normalize(averaging.T * np.sqrt(counts), norm="l1")
    matrix = np.zeros((averaging.shape[1], dim), np.float32)
    for _ in range(SUBWORD_PASSES):
        matrix += back_projection @ (targets - averaging @ matrix)
    return Embeddings(words, averaging @ matrix, matrix)


def _count_cooccurrences(sentences: list[list[str]], words: list[str]) -> sparse.coo_array:
    """Return the [words, words] co-occurrence counts within `WINDOW_SIZE`, weighted linearly by proximity."""
    word_ids = {word: row for row, word in enumerate(words)}
    token_ids = []
    for sentence in sentences:
        token_ids += [word_ids[word] for word in sentence if word in word_ids]
        token_ids += [-1] * WINDOW_SIZE  # Padding keeps windows from crossing text boundaries.
    tokens = np.array(token_ids)
    counts = sparse.csr_array((len(words), len(words)), dtype=np.float32)
    for distance in range(1, WINDOW_SIZE + 1):
        pairs = np.stack([tokens[:-distance], tokens[distance:]])
        pairs = pairs[:, (pairs >= 0).all(axis=0)]
        weights = np.full(pairs.shape[1], 1 - (distance - 1) / WINDOW_SIZE, np.float32)
        counts += sparse.coo_array((weights, tuple(pairs)), counts.shape)
    return (counts + counts.T).tocoo()


def _compute_positive_pmi(counts: sparse.coo_array) -> sparse.csr_array:
    totals = counts.sum(axis=1)
    contexts = totals**CONTEXT_SMOOTHING
    pmi = np.log(counts.data * contexts.sum() / totals[counts.row] / contexts[counts.col])
    return sparse.csr_array((pmi.clip(min=0), counts.coords), counts.shape)


def _build_averaging_matrix(words: list[str], subwords: Subwords) -> sparse.csr_array:
    """Return the [words, words + buckets] matrix that averages each word's row and its subwords' rows."""
    rows_by_word = [
        [row, *(len(words) + bucket for bucket in subwords.hash_ngrams(word))]
        for row, word in enumerate(words)
    ]
    sizes = np.array([len(rows) for rows in rows_by_word])
    weights = np.repeat(1 / sizes, sizes).astype(np.float32)
    coordinates = np.repeat(np.arange(len(words)), sizes), np.concatenate(rows_by_word)
    return sparse.csr_array((weights, coordinates), (len(words), len(words) + subwords.bucket_count))
