import gc

import pytest
from click.testing import CliRunner

import fusekit
from fusekit.cli import fusekit as commands
from fusekit.core.config import layers
from tests.factories import TINY_IMAGE, frozen_config, make_scans
from tests.memoization import (  # noqa: F401
    freeze_heap,
    memoize_graphs,
    memoize_onnx_registry,
    memoize_page_analysis,
    pytest_sessionfinish,
    warm_cache,
)

# Importing and tracing make millions of objects, and Python would collect garbage after every 700.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Give every test its own empty cache directory."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FUSEKIT_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(autouse=True)
def use_tiny_default(request, monkeypatch):
    """Replace SigLIP with a tiny network in the recommended config, except in tests marked `siglip`."""
    read_toml = layers._read_toml

    def read_with_tiny_network(path, location):
        table = read_toml(path, location)
        if "encoder" in (branch := table.get("branches", {}).get("siglip", {})):
            branch["encoder"] = dict(TINY_IMAGE)
        return table

    if not request.node.get_closest_marker("siglip"):
        monkeypatch.setattr(layers, "_read_toml", read_with_tiny_network)


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A read-only directory of three classes of twenty pages, with supplied text."""
    return make_scans(tmp_path_factory.mktemp("scans"), 20)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, scans):
    """The read-only directory of a run on `scans`, with frozen branches."""
    directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        return fusekit.train(frozen_config(), data=scans, out=directory / "run").run.directory


@pytest.fixture
def cli():
    """A function that runs the CLI in this process and returns click's result."""
    return lambda *arguments: CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
