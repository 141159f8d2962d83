"""Word vectors from a truncated SVD of co-occurrence counts."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from fusekit import State, Vectors
from fusekit.builtin.vectors.corpus import fit_table, load_table


class Svd(Vectors):
    """Subword vectors from a truncated SVD of the training text's pointwise mutual information.

    They train faster than fastText's, and need no compiled package.

    Args:
        dim: The vector dimension.
    """

    cache_version = 1

    def __init__(self, *, dim: Annotated[int, Field(ge=1, le=1024)] = 300) -> None:
        self.dim = dim

    def fit(self, sentences: Iterable[list[str]]) -> State:
        from fusekit.builtin.vectors.factorisation import factorise_pmi  # Prediction needs no scikit-learn.

        return fit_table(sentences, self.dim, partial(factorise_pmi, dim=self.dim))

    def setup(self, state: State) -> None:
        self.table = load_table(state)

    def lookup(self, words: Sequence[str]) -> np.ndarray:
        return self.table.lookup(words)
