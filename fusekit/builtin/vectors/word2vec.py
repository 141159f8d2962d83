"""word2vec vectors."""

from pathlib import Path

from fusekit.builtin.vectors.files import FileVectors


class Word2Vec(FileVectors):
    """Vectors from a word2vec file.

    An out-of-vocabulary word is retried in lowercase, then without surrounding punctuation, and
    otherwise maps to zeros.

    Args:
        path: A word2vec text or binary file, optionally gzipped, such as `vectors.bin.gz`.
    """

    cache_version = 1

    def __init__(self, *, path: Path) -> None:
        super().__init__(path=path)
