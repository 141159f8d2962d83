import gzip
import os
import subprocess
import sys

import fasttext
import numpy as np
import pytest
from huggingface_hub import constants

import fusekit
from fusekit.builtin.vectors import corpus
from fusekit.core.storage.serialization import deserialize_value, serialize_value
from tests.hub_server import serve_hub

TOPICS = [
    ["invoice", "total", "amount", "payment", "größe"],
    ["tobacco", "nicotine", "filter", "smoking", "東京"],
]
WORDS = ["invoice", "größe", "東京", "invoce", "Straßenbahn", "naïve", "京都府", "🙂", "a", "</s>", "TOTAL,"]


def generate_sentences(count=60):
    rng = np.random.default_rng(0)
    return [rng.choice(TOPICS[line % 2], 12).tolist() for line in range(count)]


def load_vectors(text=(), kind="fasttext", **options):
    vectors = fusekit.create("vectors", kind, **options)
    vectors.setup(deserialize_value(serialize_value(vectors.fit(text))))
    return vectors


def write_model(directory, supervised=False, **settings):
    """Save a fasttext model with random weights, so that any incorrect row index changes the result."""
    lines = (f"{'__label__x ' * supervised}{' '.join(words)}\n" for words in generate_sentences())
    (directory / "text.txt").write_text("".join(lines), encoding="utf-8")
    train = fasttext.train_supervised if supervised else fasttext.train_unsupervised
    model = train(
        str(directory / "text.txt"), dim=8, bucket=300, epoch=1, lr=0, thread=12, verbose=0, **settings
    )
    weights = np.random.default_rng(0).normal(size=model.get_input_matrix().shape)
    model.set_matrices(weights, np.zeros_like(model.get_output_matrix()))
    model.save_model(str(directory / "model.bin"))
    return model, directory / "model.bin"


@pytest.mark.parametrize(
    "settings", [{}, {"minn": 1, "maxn": 2}, {"minn": 5, "maxn": 5}, {"supervised": True}]
)
def test_known_and_unknown_word_vectors_match_fasttext(tmp_path, settings):
    model, path = write_model(tmp_path, **settings)
    expected = [model.get_word_vector(word) for word in WORDS]
    np.testing.assert_allclose(load_vectors(path=path).lookup(WORDS), expected, atol=1e-6)


def test_reads_gzipped_gensim_model(tmp_path):
    gensim = pytest.importorskip("gensim.models.fasttext")
    model = gensim.FastText(generate_sentences(), vector_size=8, bucket=100, epochs=1)
    gensim.save_facebook_model(model, str(tmp_path / "model.bin"))
    (tmp_path / "model.bin.gz").write_bytes(gzip.compress((tmp_path / "model.bin").read_bytes()))
    actual = load_vectors(path=tmp_path / "model.bin.gz").lookup(WORDS[:8])
    np.testing.assert_allclose(actual, model.wv[WORDS[:8]], atol=1e-6)


def test_reads_vec_file_with_trailing_spaces(tmp_path):
    (tmp_path / "wiki.vec").write_text("2 2\nthe 0.5 -1 \nof 2 3 \n")
    assert load_vectors(path=tmp_path / "wiki.vec").lookup(["of", "ofx"]).tolist() == [[2, 3], [0, 0]]


def test_rejects_truncated_or_quantized_model(tmp_path):
    model, path = write_model(tmp_path, supervised=True, wordNgrams=2, minn=2, maxn=3)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(fusekit.FusekitError, match=r"model\.bin .* truncated"):
        load_vectors(path=path)
    model.quantize()
    model.save_model(str(path))
    with pytest.raises(fusekit.FusekitError, match="quantised"):
        load_vectors(path=path)


@pytest.fixture(params=["gensim", "fasttext", "svd"])
def trained_kind(request, monkeypatch):
    """Select one trainer, and return the vectors kind that uses it."""
    if request.param == "gensim":
        pytest.importorskip("gensim")
    else:
        monkeypatch.setitem(sys.modules, "gensim", None)
    return "svd" if request.param == "svd" else "fasttext"


def test_trained_vectors_are_standardized_and_typo_robust(trained_kind):
    text = generate_sentences(600)
    vectors = load_vectors(text, trained_kind, dim=16)
    corpus_vectors = vectors.lookup([word for words in text for word in words])
    np.testing.assert_allclose(corpus_vectors.mean(axis=0), 0, atol=0.02)
    np.testing.assert_allclose(corpus_vectors.std(axis=0), 3.5 / 16**0.5, atol=0.02)
    typo, same_topic, other_topic = vectors.lookup(["nicotime", "smoking", "payment"])
    assert typo @ same_topic > typo @ other_topic


def test_training_is_deterministic_across_processes():
    sentences = generate_sentences()
    script = (
        "import fusekit, sys; from fusekit.core.storage.serialization import serialize_value; "
        f"state = fusekit.create('vectors', 'fasttext', dim=8).fit({sentences!a}); "
        "sys.stdout.buffer.write(serialize_value(state))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        check=True,
    )
    assert process.stdout == serialize_value(
        fusekit.create("vectors", "fasttext", dim=8).fit(generate_sentences())
    )
    assert b"nicotine" not in process.stdout
    assert process.stderr.decode().startswith("Training fastText vectors on 720 words")
    assert len(process.stderr.splitlines()) == 1


def test_training_truncates_infinite_corpus(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_CORPUS_WORDS", 500)
    monkeypatch.setattr(corpus, "MAX_VOCABULARY", 20)
    infinite_corpus = ([f"w{(line + n) % 99}" for n in range(9)] for line in range(10**12))
    assert fusekit.create("vectors", "svd", dim=4).fit(infinite_corpus)["index"].shape == (2, 20)


@pytest.mark.parametrize(
    "text", [[], [[]], [["alone"]], [["alone"], ["two", "words"]], [["__label__x", "</s>", "a\0b", "\ud800"]]]
)
def test_training_handles_degenerate_corpora(text, trained_kind):
    actual = load_vectors(text, trained_kind, dim=4).lookup(["alone", "other"])
    assert actual.shape == (2, 4)
    assert np.isfinite(actual).all()


def test_fasttext_never_falls_back_to_another_method(monkeypatch):
    state = fusekit.create("vectors", "fasttext", dim=4).fit(generate_sentences())
    for library in ("gensim", "fasttext"):
        monkeypatch.setitem(sys.modules, library, None)
    vectors = fusekit.create("vectors", "fasttext", dim=4)
    with pytest.raises(fusekit.FusekitError, match="pip install fasttext"):
        vectors.check()
    with pytest.raises(fusekit.FusekitError, match="pip install fasttext"):
        vectors.fit(generate_sentences())
    vectors.setup(state)
    assert vectors.lookup(["invoice"]).any()
    assert vectors.origin.startswith("skip-gram, trained with")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve one model as someone/vectors from the mock Hub."""
    model, path = write_model(tmp_path)
    with serve_hub(monkeypatch, tmp_path / "hub") as server:
        server.add_commit("someone/vectors", "c" * 40, {"model.bin": path.read_bytes()})
        yield model, server.downloads


def test_hub_file_is_downloaded_only_for_training_and_can_be_bundled(hub, tmp_path, monkeypatch):
    model, downloads = hub
    vectors = fusekit.create("vectors", "fasttext", repo="someone/vectors")
    vectors.check()
    vectors.setup(vectors.fit([]))
    assert not [path for path in downloads if path.endswith("model.bin")]

    state = vectors.fit(generate_sentences())
    vectors.setup(state)
    overrides = vectors.bundle(tmp_path / "bundle")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(fusekit.FusekitError, match=r"hf download someone/vectors model\.bin --revision ccc"):
        fusekit.create("vectors", "fasttext", repo="someone/vectors").setup(state)
    bundled = fusekit.create("vectors", "fasttext", **{"repo": "someone/vectors", **overrides})
    bundled.setup(state)
    np.testing.assert_allclose(bundled.lookup(["invoce"])[0], model.get_word_vector("invoce"), atol=1e-6)


def test_only_first_download_is_logged_with_size(hub, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("fusekit.builtin.hub.MIN_ANNOUNCED_BYTES", 0)
    size = (tmp_path / "model.bin").stat().st_size
    load_vectors(generate_sentences(), repo="someone/vectors")
    assert f"Downloading someone/vectors ({size / 1000:.1f} kB)" in capfd.readouterr().err
    load_vectors(generate_sentences(), repo="someone/vectors")
    assert not capfd.readouterr().err


def test_check_reports_missing_repository(hub):
    with pytest.raises(fusekit.FusekitError, match="someone/typo"):
        fusekit.create("vectors", "fasttext", repo="someone/typo").check()
