"""Text preprocessing for the `kim_cnn` encoder."""

import unicodedata

import numpy as np

from fusekit import Preparation, State, Vectors

MAX_WORD_LENGTH = 200
# oneDNN builds a convolution primitive per shape, so lengths are rounded up to a multiple of this.
BATCH_LENGTH_MULTIPLE = 32


class KimCnnPreparation(Preparation):
    """Looks up the vectors of a text's first `max_words` words."""

    cache_version = 1

    def __init__(self, *, windows: list[int], max_words: int, vectors: Vectors) -> None:
        self.max_window, self.max_words, self.vectors = max(windows), max_words, vectors

    def setup(self, state: State) -> None:
        self.vectors.setup(state["vectors"])

    def prepare(self, value: str) -> np.ndarray:
        """Return the word vectors of the text `value`, of shape [words, dim]."""
        return self.vectors.lookup(self.tokenize(value)).astype(np.float16)

    def collate(self, prepared: list[np.ndarray]) -> np.ndarray:
        """Zero-pad the `prepared` texts to an array of shape [batch, length, dim]."""
        length = int(self.get_padded_lengths(np.array(max(map(len, prepared))), BATCH_LENGTH_MULTIPLE))
        batch = np.zeros((len(prepared), length, self.vectors.dim), np.float32)
        for row, words in zip(batch, prepared, strict=True):
            row[: len(words)] = words
        return batch

    def tokenize(self, text: str) -> list[str]:
        words = text.split(maxsplit=self.max_words)[: self.max_words]
        return [unicodedata.normalize("NFC", word[:MAX_WORD_LENGTH]) for word in words]

    def get_padded_lengths(self, lengths: np.ndarray, multiple: int = 1) -> np.ndarray:
        # One all-zero window yields the same maximum as any number of them.
        return np.minimum(-(-(lengths + self.max_window) // multiple) * multiple, self.max_words)
