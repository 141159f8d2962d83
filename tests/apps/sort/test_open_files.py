"""Test writer detection on Windows, against a mock of kernel32 that implements its share modes."""

import ctypes
from types import SimpleNamespace

import pytest

from fusekit.apps.sort import open_files


@pytest.fixture
def windows(monkeypatch):
    state = SimpleNamespace(has_writer=False, is_denied=False, drive_type=3, handle_count=0, last_error=0)

    def create_file(path, access, share_mode, *_):
        file_share_write = 2
        if state.is_denied or (state.has_writer and not share_mode & file_share_write):
            state.last_error = 5 if state.is_denied else 32
            return ctypes.c_void_p(-1).value
        state.handle_count += 1
        return 100

    def close_handle(handle):
        state.handle_count -= 1

    kernel32 = SimpleNamespace(
        CreateFileW=create_file, CloseHandle=close_handle, GetDriveTypeW=lambda root: state.drive_type
    )
    monkeypatch.setattr(open_files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(open_files, "psutil", None)
    monkeypatch.setattr(ctypes, "WinDLL", lambda *_, **__: kernel32, raising=False)
    monkeypatch.setattr(ctypes, "get_last_error", lambda: state.last_error, raising=False)
    return state


@pytest.mark.parametrize(
    ("condition", "is_open", "is_known_closed", "is_remote"),
    [
        ({}, False, True, False),
        ({"has_writer": True}, True, False, False),
        ({"is_denied": True}, False, False, False),
        ({"drive_type": 4}, False, False, True),
        ({"drive_type": 4, "has_writer": True}, True, False, True),
    ],
)
def test_writer_is_detected_by_sharing_violation(
    windows, tmp_path, condition, is_open, is_known_closed, is_remote
):
    vars(windows).update(condition)
    detector, path = open_files.OpenFileDetector(), tmp_path / "scan.tif"
    assert detector.is_open(path) == is_open
    assert detector.is_known_closed(path) == is_known_closed
    assert detector.is_remote(path) == is_remote
    assert windows.handle_count == 0
