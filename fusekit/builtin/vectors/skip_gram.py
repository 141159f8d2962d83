"""Trains fastText's skip-gram model with subwords, through gensim or the `fasttext` package."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fusekit import FusekitError, progress
from fusekit.builtin.vectors.corpus import Corpus, Embeddings

logger = logging.getLogger(__name__)

MAX_TRAINING_WORDS = 6_000_000  # over all epochs
INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE = 0.05, 0.0001
SUBSAMPLING_THRESHOLD = 1e-3
TRAIN_SCRIPT = """
import fasttext, json, sys
fasttext.train_unsupervised(**json.loads(sys.argv[1])).save_model(sys.argv[2])
"""


def find_library() -> str | None:
    """Return the name and version of the library that `train_skip_gram` uses, if one is installed."""
    return next((f"{name} {version(name)}" for name in ("gensim", "fasttext") if find_spec(name)), None)


def require_library() -> str:
    """Return the result of `find_library`, or raise `FusekitError` if there is none."""
    if library := find_library():
        return library
    raise FusekitError(
        'vectors.kind = "fasttext" needs the fasttext package to train vectors. Run `pip install fasttext`, '
        'or set vectors.kind = "svd".'
    )


def train_skip_gram(corpus: Corpus, dim: int, epochs: int) -> Embeddings:
    """Train `dim`-dimensional vectors on `corpus`. It uses one thread, so the result is deterministic."""
    library = require_library()
    epochs = min(epochs, MAX_TRAINING_WORDS // corpus.word_count) or 1
    logger.info("Training fastText vectors on %s words, with %s.", f"{corpus.word_count:,}", library)
    return (_train_with_gensim if library.startswith("gensim") else _train_with_fasttext)(corpus, dim, epochs)


def _train_with_gensim(corpus: Corpus, dim: int, epochs: int) -> Embeddings:
    from gensim.models import FastText

    model = FastText(
        vector_size=dim,
        sg=1,
        min_count=1,
        sample=SUBSAMPLING_THRESHOLD,
        bucket=corpus.subwords.bucket_count,
        min_n=corpus.subwords.min_length,
        max_n=corpus.subwords.max_length,
        workers=1,
        seed=0,
    )
    model.build_vocab_from_freq(corpus.vocabulary)
    learning_rates = np.linspace(INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE, epochs + 1)
    for epoch in progress(range(epochs), "Training word vectors", epochs):
        model.alpha, model.min_alpha = learning_rates[epoch : epoch + 2]
        model.train(corpus.sentences, total_examples=len(corpus.sentences), epochs=1)
    matrix = np.concatenate([model.wv.vectors_vocab, model.wv.vectors_ngrams])
    return Embeddings(model.wv.index_to_key, model.wv.vectors, matrix)


def _train_with_fasttext(corpus: Corpus, dim: int, epochs: int) -> Embeddings:
    import fasttext

    with tempfile.TemporaryDirectory(prefix="fusekit-") as directory:
        text_path, model_path = Path(directory, "corpus.txt"), Path(directory, "model.bin")
        lines = (" ".join(filter(corpus.vocabulary.__contains__, words)) for words in corpus.sentences)
        text_path.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))
        options = {
            "input": str(text_path),
            "model": "skipgram",
            "dim": dim,
            "epoch": epochs,
            "lr": INITIAL_LEARNING_RATE,
            "t": SUBSAMPLING_THRESHOLD,
            "minCount": 1,
            "bucket": corpus.subwords.bucket_count,
            "minn": corpus.subwords.min_length,
            "maxn": corpus.subwords.max_length,
            "label": " ",  # No word starts with a space, so none is parsed as a label.
            "thread": 1,
            "verbose": 0,
        }
        # On one thread, fasttext 0.9.3 initialises a tenth of its input matrix, and assumes that the rest
        # is zero. That holds for a large allocation in a new process, and for any under this glibc setting.
        process = subprocess.run(
            [sys.executable, "-P", "-c", TRAIN_SCRIPT, json.dumps(options), model_path],
            env=os.environ | {"MALLOC_PERTURB_": "255"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
            raise FusekitError(f"fasttext failed to train word vectors: {cause}")
        model = fasttext.load_model(str(model_path))
    words = model.get_words()
    return Embeddings(
        words, np.array([model.get_word_vector(word) for word in words]), model.get_input_matrix()
    )
