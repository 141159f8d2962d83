"""Fixtures that memoize deterministic, expensive calls across tests. `conftest.py` registers them."""

import gc
import hashlib
from functools import cache
from pathlib import Path

import pytest

from fusekit.core.storage.cache import Cache
from fusekit.core.storage.serialization import deserialize_value, serialize_value
from fusekit.data.deduplication import near_duplicates
from fusekit.data.documents import document

CACHE_ENTRIES, GRAPHS, ORIENTATIONS, DOCUMENT_COMPARISONS = {}, {}, {}, {}


def is_test_under(request, *relative_paths):
    """Return whether the running test is in one of `relative_paths`, which must exist under tests/."""
    paths = [(Path(__file__).parent / path).resolve(strict=True) for path in relative_paths]
    return any(request.path.resolve().is_relative_to(path) for path in paths)


@pytest.fixture(scope="module")
def warm_cache():
    """Share one in-memory cache among modules that retrain on the same documents and do not test caching."""

    def get_entry(cache, section, key):
        serialized = CACHE_ENTRIES.get((section, key))
        return None if serialized is None else deserialize_value(serialized)

    def put_entry(cache, section, key, value):
        if cache.writable:
            CACHE_ENTRIES[section, key] = serialize_value(value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cache, "get", get_entry)
        patch.setattr(Cache, "put", put_entry)
        yield


@pytest.fixture(autouse=True)
def memoize_graphs(request, monkeypatch):
    """Trace each frozen encoder once per process, except in the backend and storage tests."""
    get_entry, put_entry = Cache.get, Cache.put

    def get_shared_entry(cache, section, key):
        if section == "graphs" and key in GRAPHS:
            return deserialize_value(GRAPHS[key])
        return get_entry(cache, section, key)

    def put_shared_entry(cache, section, key, value):
        if section == "graphs":
            GRAPHS[key] = serialize_value(value)
        put_entry(cache, section, key, value)

    if not is_test_under(request, "inference/backends", "core/storage"):
        monkeypatch.setattr(Cache, "get", get_shared_entry)
        monkeypatch.setattr(Cache, "put", put_shared_entry)


@pytest.fixture(autouse=True)
def memoize_page_analysis(request, monkeypatch):
    """Memoize orientation detection and document comparison by content, except in their own tests."""
    detect_orientation, is_same_document = document.detect_orientation, near_duplicates._is_same_document

    def detect_orientation_once(page):
        key = page.mode, page.size, hashlib.sha256(page.tobytes()).digest()
        if key not in ORIENTATIONS:
            ORIENTATIONS[key] = detect_orientation(page)
        return ORIENTATIONS[key]

    def compare_documents_once(first, second, *options):
        key = first.digest, second.digest, options
        if key not in DOCUMENT_COMPARISONS:
            DOCUMENT_COMPARISONS[key] = is_same_document(first, second, *options)
        return DOCUMENT_COMPARISONS[key]

    # test_trainer.py checks that the disk cache alone saves a second run this work.
    if not is_test_under(request, "data", "training/test_trainer.py"):
        monkeypatch.setattr(document, "detect_orientation", detect_orientation_once)
        monkeypatch.setattr(near_duplicates, "_is_same_document", compare_documents_once)


@pytest.fixture(autouse=True, scope="session")
def memoize_onnx_registry():
    """Build torch's ONNX operator registry once: the exporter parses every operator's source per model."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Exclude the objects that imports created, about a million, from full garbage collections."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Unfreeze the heap: extension modules report objects that are frozen at exit as leaks."""
    gc.unfreeze()
