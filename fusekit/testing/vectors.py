"""Contract check for word vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusekit.testing import samples
from fusekit.testing.under_test import ComponentUnderTest


def check_vectors(
    component: str | type, sentences: Sequence[list[str]] | None = None, /, **options: Any
) -> None:
    """Check word vectors on known and out-of-vocabulary words, before and after a reload.

    Args:
        component: A registered name, or the class.
        sentences: Lists of words to fit on and look up. At least one word must have a non-zero vector.
        **options: The options of the vectors.
    """
    subject = ComponentUnderTest("vectors", component, options)
    assert_true = subject.assert_true
    sentences = sentences or [text.split() for text in samples.TEXTS] * 5
    words = [*dict.fromkeys(word for sentence in sentences for word in sentence), "zq§unseen", "文"]

    def lookup_words(vectors: Any, query: list[str]) -> np.ndarray:
        with subject.report_errors(f"`lookup` of {len(query)} words"):
            rows = vectors.lookup(query)
            shape, expected = list(rows.shape), [len(query), vectors.dim]
        assert_true(shape == expected, f"`lookup` returned shape {shape}, not {expected}.")
        assert_true(rows.dtype == np.float32, f"`lookup` returned {rows.dtype}, not float32.")
        assert_true(np.isfinite(rows).all(), "`lookup` returned values that are not finite.")
        return rows

    with subject.report_errors("`check`, `fit` and `setup`"):
        vectors = subject.spec.build()
        vectors.check()
        vectors.setup(vectors.fit(iter(sentences)))
    subject.check_version(vectors)
    rows = lookup_words(vectors, words)
    assert_true(rows.any(), "every vector is zero. Pass `sentences` with words from its vocabulary.")
    lookup_words(vectors, [])
    unbatched = np.concatenate([lookup_words(vectors, [word]) for word in words])
    assert_true(np.allclose(unbatched, rows, atol=1e-6), "a word's vector changes between lookups.")
    state = subject.check_fit(sentences)
    with subject.report_errors("restoring it from its options and state"):
        restored = subject.saved.build()
        restored.setup(state)
    message = "its vectors differ once saved and loaded. `setup` must depend only on the result of `fit`."
    assert_true(np.allclose(lookup_words(restored, words), rows, atol=1e-6), message)
