import pytest

import fusekit
from fusekit.core.registry import get_plugin_registry
from tests.apps.sort.directories import write_scan
from tests.factories import WORDS


@pytest.fixture(scope="package")
def classifier(trained):
    return fusekit.load(trained)


@pytest.fixture
def inbox(tmp_path):
    for label in WORDS:
        write_scan(tmp_path / "inbox" / f"{label}.png", label)
    return tmp_path / "inbox"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def isolated_registry():
    """Discard the plugins and components that a test registers."""
    yield
    get_plugin_registry.cache_clear()
