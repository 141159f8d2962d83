import os
import shutil
import stat

import pytest

import fusekit
from tests.factories import frozen_config

pytestmark = [
    pytest.mark.usefixtures("warm_cache"),
    pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX modes."),
]


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def list_readable_names(directory):
    paths = [directory, *directory.iterdir()]
    return [path.name for path in paths if path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)]


@pytest.mark.parametrize("private_pattern", ["data", "data/letter/*.txt", "data/letter"])
def test_run_permissions_do_not_exceed_data_permissions(scans, tmp_path, private_pattern):
    data, run = shutil.copytree(scans, tmp_path / "data"), tmp_path / "run"
    data.chmod(0o755)
    fusekit.train(frozen_config(), data=data, out=run)
    assert "split.json" in list_readable_names(run)

    next(tmp_path.glob(private_pattern)).chmod(0o700)
    fusekit.train(frozen_config(), data=data, out=run, overwrite=True)
    assert list_readable_names(run) == ["run"]
    fusekit.train(frozen_config(), data=data, out=tmp_path / "new")
    assert list_readable_names(tmp_path / "new") == []
