import errno
import importlib
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusekit
from fusekit.core.options import configure_component
from fusekit.core.storage import cache as cache_module
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.core.storage.fingerprint import compute_component_fingerprint
from fusekit.testing.under_test import ComponentUnderTest

parts = st.lists(
    st.recursive(st.none() | st.integers(2, 5) | st.text('a,2"', max_size=3), st.lists), max_size=3
)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@settings(derandomize=True, deadline=None)
@given(parts, parts)
def test_digests_are_equal_only_for_equal_parts(left, right):
    assert (compute_digest(*left) == compute_digest(*right)) == (left == right)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    *[st.fixed_dictionaries({"psm": st.sampled_from([3, 6]), "languages": st.sampled_from(["eng", "deu"])})]
    * 2
)
def test_fingerprints_are_equal_only_for_equal_options(left, right):
    specs = [configure_component("ocr", {"kind": "tesseract", **options}) for options in (left, right)]
    first, second = (compute_component_fingerprint(spec, spec.build()) for spec in specs)
    assert (first == second) == (left == right)


def test_fingerprint_changes_with_source_code_and_option_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "import pathlib, fusekit\nclass Engine(fusekit.OcrEngine):\n"
        "    def __init__(self, *, model: pathlib.Path): pass\n    def read(self, page): return {}\n"
    )
    fingerprints = []
    for result, weights in [("[]", "a"), ("list()", None), ("list()", "bb")]:
        (tmp_path / "edited_engine.py").write_text(source.format(result))
        if weights:
            (tmp_path / "weights").write_text(weights)
        fusekit.register("ocr", "edited", importlib.reload(importlib.import_module("edited_engine")).Engine)
        spec = configure_component("ocr", {"kind": "edited", "model": tmp_path / "weights"})
        fingerprints.append(compute_component_fingerprint(spec, spec.build()))
    assert len(set(fingerprints)) == 3


ENGINE_SOURCE = """
import fusekit
class Base(fusekit.OcrEngine):
    cache_version = {base_version}
    def read(self, page): return []
class Engine(Base):
    "{docstring}"
    {declaration}
"""


@pytest.mark.parametrize(
    ("declaration", "edit", "is_invalidated"),
    [
        ("cache_version = 1", {"docstring": "Edited."}, False),
        ("cache_version = 1", {"package_version": "2.0"}, False),
        ("cache_version = 1", {"declaration": "cache_version = 22"}, True),
        ("cache_version = 1", {"base_version": 22}, True),
        ("pass", {}, False),
        ("pass", {"docstring": "Edited."}, True),
        ("pass", {"package_version": "2.0"}, True),
    ],
)
def test_cache_version_replaces_source_hash_and_is_not_inherited(
    tmp_path, monkeypatch, declaration, edit, is_invalidated
):
    monkeypatch.syspath_prepend(tmp_path)
    original = {"base_version": 1, "docstring": "", "declaration": declaration, "package_version": "1.0"}
    fingerprints = []
    for values in (original, original | edit):
        (tmp_path / "versioned_engine.py").write_text(ENGINE_SOURCE.format(**values))
        engine = importlib.import_module("versioned_engine").Engine
        spec = ComponentUnderTest("ocr", engine, {}).spec
        spec = replace(spec, registration=replace(spec.registration, version=values["package_version"]))
        fingerprints.append(compute_component_fingerprint(spec, spec.build()))
        del sys.modules["versioned_engine"]
    assert (fingerprints[0] != fingerprints[1]) == is_invalidated


def test_corrupt_entry_is_recomputed(cache_dir):
    Cache().put("words", "key", {"a": np.arange(3)})
    [entry] = list_files(cache_dir)
    for corrupt in (b"", entry.read_bytes()[:-1], entry.read_bytes()[:-1] + b"!"):
        entry.write_bytes(corrupt)
        assert Cache().get_or_compute("words", "key", lambda: "fresh") == "fresh"
    assert Cache().get("words", "key") == "fresh"


def test_entries_are_readable_only_by_owner(cache_dir):
    Cache().put("words", "key", "private")
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_dir.rglob("*")} == {0o700, 0o600}


def test_eviction_enforces_size_limit_and_removes_ocr_last(cache_dir, monkeypatch):
    monkeypatch.setenv("FUSEKIT_CACHE_SIZE", "100kB")
    cache = Cache()
    cache.put("words", "oldest", "text")
    for index in range(100):
        cache.put("encodings", f"key{index}", np.zeros(1000, np.float32))
        assert sum(file.stat().st_size for file in list_files(cache_dir)) <= 100_000
    assert cache.get("words", "oldest") == "text"
    assert cache.get("encodings", "key99") is not None


def test_full_disk_disables_caching_without_error(monkeypatch, cache_dir):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_module, "write_atomically", raise_disk_full)
    assert Cache().get_or_compute("words", "key", lambda: "value") == "value"


def test_concurrent_processes_share_small_cache(monkeypatch):
    monkeypatch.setenv("FUSEKIT_CACHE_SIZE", "200kB")
    script = (
        "import numpy as np; from fusekit.core.storage.cache import Cache; cache = Cache()\n"
        "for index in list(range(100)) * 4:\n"
        "    value = cache.get_or_compute('encodings', f'{index:02}', lambda: np.full(1000, index))\n"
        "    assert (value == index).all()\n"
        "assert cache.writable"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


def test_clear_preserves_unrelated_files(cli, cache_dir):
    (cache_dir / "pages").mkdir()
    (cache_dir / "pages/mine.png").write_text("mine")
    Cache().put("pages", "key", "value")
    assert cli("cache", "--clear").exit_code == 0
    assert list_files(cache_dir) == [cache_dir / "pages/mine.png"]
