import hashlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fusekit
from fusekit.builtin.vectors import store

WORDS = ["the", "größe", "東京", ".\xa0.", "7", *(f"w{n}" for n in range(50))]
MATRIX = np.random.default_rng(0).normal(size=(len(WORDS), 6)).astype(np.float32)


def write_vectors(path, **options):
    vectors = pytest.importorskip("gensim.models").KeyedVectors(6)
    vectors.add_vectors(WORDS, MATRIX)
    vectors.save_word2vec_format(str(path), **options)
    return path


def load_vectors(path, kind="glove", state=None):
    vectors = fusekit.create("vectors", kind, path=path)
    vectors.setup(state or vectors.fit([]))
    return vectors


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("glove", {"write_header": False}), ("word2vec", {}), ("word2vec", {"binary": True})],
)
def test_reads_formats_written_by_gensim(tmp_path, kind, options, suffix):
    vectors = load_vectors(write_vectors(tmp_path / f"vectors{suffix}", **options), kind)
    np.testing.assert_array_equal(vectors.lookup([*WORDS, "unknown"]), [*MATRIX, np.zeros(6)])
    assert vectors.lookup([]).shape == (0, 6)


def test_unknown_word_is_retried_lowercase_and_without_punctuation(tmp_path):
    (tmp_path / "glove.txt").write_text("us 1 1\nUS 2 2\nu.s. 3 3\n")
    actual = load_vectors(tmp_path / "glove.txt").lookup(["US", "Us", "U.S.", "(US),", "“Us”", "..."])
    assert actual[:, 0].tolist() == [2, 1, 3, 2, 1, 0]


@pytest.mark.parametrize("header", ["", "4 2\r\n"])
def test_file_with_bom_crlf_and_duplicate_word_is_read(tmp_path, header, capfd):
    (tmp_path / "v.txt").write_bytes(f"{header}a 1 2\r\nb 3 4\r\na 9 9\r\nc 5 6\r\n\r\n".encode("utf-8-sig"))
    assert load_vectors(tmp_path / "v.txt").lookup(["a", "b", "c"]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "first line"),
        (b"<!DOCTYPE html>\n", "first line"),
        (b"PK\x03\x04 \xff\xfe\n", r"unpack a \.zip"),
        (b"a 1 2\nb 3\n", "starts 'b 3"),
        (b"a 1 2\nb nan 1\n", "not finite"),
        (b"3 2\na 1 2\nb 3 4\n", "2 words .* announces 3"),
        (b"3 2\na \x00\x00\x80?\x00\x00\x80?", "truncated"),
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(fusekit.FusekitError, match=rf"bad\.txt .*{message}"):
        load_vectors(tmp_path / "bad.txt")


def test_missing_or_modified_file_is_detected_despite_equal_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TIMESTAMP_RESOLUTION_NS", -1)
    path = write_vectors(tmp_path / "v.txt")
    state, before = load_vectors(path).fit([]), path.stat()
    assert state == {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes().replace(b"the", b"thy"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fusekit.FusekitError, match="not the file"):
        load_vectors(path, state=state)
    path.unlink()
    with pytest.raises(fusekit.FusekitError, match=r"no file .*v\.txt"):
        load_vectors(path, state=state)


def test_second_load_skips_hashing_and_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TIMESTAMP_RESOLUTION_NS", -1)
    load_vectors(write_vectors(tmp_path / "v.txt"))
    monkeypatch.delattr(hashlib, "file_digest")
    monkeypatch.delattr(store, "read_vectors")
    np.testing.assert_array_equal(load_vectors(tmp_path / "v.txt").lookup(WORDS), MATRIX)


@pytest.mark.parametrize("suffix", ["table", "npz"])
@pytest.mark.parametrize("corruption", ["start", "middle", "end", "cut", "emptied", "cleared"])
def test_corrupt_table_is_rebuilt(tmp_path, cache_dir, corruption, suffix):
    load_vectors(write_vectors(tmp_path / "v.txt"))
    (table,) = cache_dir.rglob(f"*.{suffix}")
    data = bytearray(table.read_bytes())
    data[{"start": 100, "middle": 500, "end": -43}.get(corruption, 0)] ^= 1
    table.unlink()
    table.write_bytes(data[: {"cut": 500, "emptied": 0}.get(corruption)])
    if corruption == "cleared":
        shutil.rmtree(cache_dir)
    np.testing.assert_array_equal(load_vectors(tmp_path / "v.txt").lookup(WORDS), MATRIX)


def test_concurrent_processes_convert_file_once(tmp_path, cache_dir):
    script = (
        "import fusekit, sys; v = fusekit.create('vectors', 'word2vec', path=sys.argv[1]); "
        "v.setup(v.fit([])); print(float(v.lookup(['the'])[0, 0]))"
    )
    command = [sys.executable, "-c", script, write_vectors(tmp_path / "v.txt")]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [float(process.communicate()[0]) for process in processes] == [MATRIX[0, 0]] * 2
    assert len(list(cache_dir.rglob("*.table"))) == 1


def test_bundled_copy_loads_without_original(tmp_path):
    vectors = load_vectors(write_vectors(tmp_path / "v.txt.gz"))
    state, overrides = vectors.fit([]), vectors.bundle(tmp_path / "run")
    (tmp_path / "v.txt.gz").unlink()
    bundled = load_vectors(overrides["path"], state=state)
    np.testing.assert_array_equal(bundled.lookup(WORDS), MATRIX)
    assert bundled.bundle(tmp_path / "run") == overrides
