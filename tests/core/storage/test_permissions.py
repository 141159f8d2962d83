import os
import stat
import struct
from pathlib import Path

import pytest

from fusekit.core.storage.atomic import create_directory_atomically
from fusekit.core.storage.locks import create_lock, hold_exclusive_lock
from fusekit.core.storage.permissions import create_directory, create_shared_file

OTHER_GROUP_ID = 54321
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign any group")


@pytest.fixture(autouse=True)
def set_default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def make_directory(path, mode, group_id=-1):
    path.mkdir()
    os.chown(path, -1, group_id)
    path.chmod(mode)
    return path


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("source_mode", "expected"), [(0o700, 0o700), (0o750, 0o750), (0o711, 0o700), (0o777, 0o755)]
)
def test_directory_and_parents_are_no_more_readable_than_source(tmp_path, source_mode, expected):
    source = make_directory(tmp_path / "source", source_mode)
    create_directory(tmp_path / "a/b", sources=[source, tmp_path / "missing"])
    assert get_mode(tmp_path / "a") == get_mode(tmp_path / "a/b") == expected


def test_directory_is_restricted_from_creation(tmp_path, monkeypatch):
    source = make_directory(tmp_path / "source", 0o700)

    def refuse_chmod(*_):
        raise PermissionError("mock of a file system that does not support chmod")

    tmp_path.chmod(0o775)
    monkeypatch.setattr(Path, "chmod", refuse_chmod)
    create_directory(tmp_path / "output", sources=[source])
    create_shared_file(tmp_path / "log")
    assert (get_mode(tmp_path / "output"), get_mode(tmp_path / "log")) == (0o700, 0o600)


def test_private_ancestor_of_a_linked_source_restricts_output(tmp_path):
    source = make_directory(make_directory(tmp_path / "home", 0o700) / "data", 0o755)
    (tmp_path / "link").symlink_to(source)
    create_directory(tmp_path / "output", sources=[tmp_path / "link"])
    assert get_mode(tmp_path / "output") == 0o700


@requires_root
def test_source_of_another_group_is_not_disclosed_to_output_group(tmp_path):
    source = make_directory(tmp_path / "source", 0o750, OTHER_GROUP_ID)
    create_directory(tmp_path / "output", sources=[source])
    assert get_mode(tmp_path / "output") == 0o700


def test_acl_mask_is_not_mistaken_for_group_access(tmp_path):
    source = make_directory(tmp_path / "source", 0o700)
    no_id = 2**32 - 1
    entries = [(1, 7, no_id), (2, 7, os.geteuid()), (4, 0, no_id), (16, 7, no_id), (32, 0, no_id)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("the file system has no POSIX ACLs")
    create_directory(tmp_path / "output", sources=[source])
    assert (get_mode(source), get_mode(tmp_path / "output")) == (0o770, 0o700)


@requires_root
@pytest.mark.parametrize("parent_mode", [0o770, 0o2770])
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_group_directory_stays_writable_by_its_group(tmp_path, parent_mode, umask):
    office = make_directory(tmp_path / "office", parent_mode, OTHER_GROUP_ID)
    inbox = make_directory(office / "inbox", 0o770, OTHER_GROUP_ID)
    os.umask(umask)
    with (
        hold_exclusive_lock(office / "sorted/lock", "locked", sources=[inbox]),
        create_lock(office / "sorted/other"),
    ):
        create_shared_file(office / "sorted/log")
    paths = [office / "sorted", *sorted((office / "sorted").iterdir())]
    assert [get_mode(path) & 0o770 for path in paths] == [0o770, 0o660, 0o660, 0o660]
    assert {path.stat().st_gid for path in paths} == {OTHER_GROUP_ID}


def test_temporary_directory_is_not_treated_as_shared(tmp_path):
    create_directory(make_directory(tmp_path / "tmp", 0o1777) / "output")
    assert get_mode(tmp_path / "tmp/output") == 0o755


def test_shared_file_follows_sources_and_keeps_existing_content(tmp_path):
    output = make_directory(tmp_path / "output", 0o755)
    (output / "existing").write_text("content")
    create_shared_file(output / "existing")
    create_shared_file(output / "public")
    create_shared_file(output / "private", sources=[make_directory(tmp_path / "source", 0o700)])
    assert (get_mode(output / "public"), get_mode(output / "private")) == (0o644, 0o600)
    assert (output / "existing").read_text() == "content"


@pytest.mark.parametrize("exists", [False, True])
def test_atomic_directory_discloses_nothing_from_private_source(tmp_path, exists):
    source, output = make_directory(tmp_path / "source", 0o700), tmp_path / "output"
    if exists:
        output.mkdir()
    with create_directory_atomically(output, sources=[source]) as staging_path:
        assert get_mode(staging_path) == 0o700
        (staging_path / "file").write_text("content")
    assert (get_mode(output), get_mode(output / "file")) == ((0o755, 0o600) if exists else (0o700, 0o644))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "output", "source"]
