import pytest

import fusekit
from tests.apps.split.stacks import make_config, write_documents


@pytest.fixture(scope="package")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents"))


@pytest.fixture(scope="package")
def run(tmp_path_factory, documents):
    """Return the directory of a run with a boundary model. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("splitting")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        return fusekit.train(make_config(), data=documents, out=directory / "run").run.directory


@pytest.fixture(scope="package")
def classifier(run):
    return fusekit.load(run)
