"""GloVe vectors."""

from pathlib import Path

from fusekit.builtin.vectors.files import FileVectors


class Glove(FileVectors):
    """Vectors from a GloVe file.

    An out-of-vocabulary word is retried in lowercase, then without surrounding punctuation, and
    otherwise maps to zeros.

    Args:
        path: A text file with a word and its vector on each line, such as `glove.6B.300d.txt`. It may be
            gzipped, and may start with word2vec's header line.
    """

    cache_version = 1

    def __init__(self, *, path: Path) -> None:
        super().__init__(path=path)
