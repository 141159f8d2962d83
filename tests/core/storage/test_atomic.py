import errno
import os
import sys
from types import SimpleNamespace

import pytest

from fusekit import write_atomically
from fusekit.core.storage import atomic


def test_failed_write_preserves_content_and_removes_staging_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as staging_path:
        staging_path.write_text("half")
        raise KeyboardInterrupt
    assert {child.name: child.read_text() for child in tmp_path.iterdir()} == {"file": "old"}


def test_new_file_follows_umask_and_replaced_file_keeps_mode(tmp_path):
    (tmp_path / "old").touch(0o600)
    umask = os.umask(0o027)
    try:
        for name in ("new", "old", "private"):
            with write_atomically(tmp_path / name, private=name == "private"):
                pass
    finally:
        os.umask(umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"new": 0o640, "old": 0o600, "private": 0o600}


@pytest.mark.parametrize("is_supported", [True, False])
def test_durable_write_uses_full_fsync_on_macos(tmp_path, monkeypatch, is_supported):
    """macOS cannot run here, so the platform and F_FULLFSYNC are mocked."""
    calls = []

    def mock_fcntl(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=mock_fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    with write_atomically(tmp_path / "file", durable=True):
        pass
    assert calls == (["full"] if is_supported else ["full", "fsync"]) * 2  # The file, then its directory.
