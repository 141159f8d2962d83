"""Detect whether a process has a file open for writing."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

# On these, a lease reflects only this machine's cache, and not the writers on other machines.
REMOTE_FILE_SYSTEMS = tuple(
    "nfs cifs smb fuse 9p virtiofs vboxsf ceph afs lustre gpfs afpfs webdav".split()  # noqa: SIM905
)
RESCAN_SECONDS = 2

# Constants of the Windows API.
GENERIC_READ = 0x80000000
FILE_SHARE_READ, FILE_SHARE_DELETE = 1, 4
OPEN_EXISTING = 3
INVALID_HANDLE_VALUE = ctypes.c_void_p(-1).value
ERROR_SHARING_VIOLATION = 32
DRIVE_REMOTE = 4


class OpenFileDetector:
    """Queries the kernel with a lease or a share mode, and otherwise scans the accessible processes."""

    def __init__(self) -> None:
        partitions = [] if sys.platform == "win32" else psutil.disk_partitions(all=True)
        self._mounts = {Path(partition.mountpoint): partition.fstype for partition in partitions}
        self._open_paths: set[Path] = set()
        self._scan_time = float("-inf")

    def is_open(self, path: Path) -> bool:
        """Return whether `path` has a known writer. Remote writers and other users may be undetected."""
        path = path.resolve()
        if sys.platform == "win32":
            return _try_open_excluding_writers(path) is False
        is_granted = self._try_lease(path)
        if is_granted is not None:
            return not is_granted
        if time.monotonic() - self._scan_time > RESCAN_SECONDS:
            self._open_paths = _list_files_open_for_writing()
            self._scan_time = time.monotonic()
        return path in self._open_paths

    def is_known_closed(self, path: Path) -> bool:
        """Return whether the kernel guarantees that `path` has no writer."""
        path = path.resolve()
        if sys.platform == "win32":
            # A NAS does not enforce share modes on its local processes or its NFS clients.
            return not self.is_remote(path) and _try_open_excluding_writers(path) is True
        return self._try_lease(path) is True

    def is_remote(self, path: Path) -> bool:
        """Return whether `path` is on a file system that other machines may write to."""
        if sys.platform == "win32":
            return ctypes.WinDLL("kernel32").GetDriveTypeW(path.anchor) == DRIVE_REMOTE
        types = (self._mounts[parent] for parent in (path, *path.parents) if parent in self._mounts)
        return next(types, "").startswith(REMOTE_FILE_SYSTEMS)

    def _try_lease(self, path: Path) -> bool | None:
        """Return whether Linux grants a read lease, which requires no writer, or `None` if unsupported."""
        if sys.platform != "linux" or self.is_remote(path):
            return None
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        try:
            # A write during the lease sends a signal. The default, SIGIO, would terminate this process.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return False
        except OSError:
            return None  # Another user owns the file, or the file system has no leases.
        finally:
            os.close(descriptor)
        return True


def _try_open_excluding_writers(path: Path) -> bool | None:
    """Return whether Windows opens `path` without FILE_SHARE_WRITE, or `None` on an unrelated error."""
    if sys.platform != "win32":
        return None
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel32.CreateFileW.restype = ctypes.c_void_p
    access, share_mode = ctypes.c_uint32(GENERIC_READ), FILE_SHARE_READ | FILE_SHARE_DELETE
    handle = kernel32.CreateFileW(str(path), access, share_mode, None, OPEN_EXISTING, 0, None)
    if handle == INVALID_HANDLE_VALUE:
        return False if ctypes.get_last_error() == ERROR_SHARING_VIOLATION else None
    kernel32.CloseHandle(ctypes.c_void_p(handle))
    return True


def _list_files_open_for_writing() -> set[Path]:
    paths: set[Path] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            # Only Linux reports the mode. Elsewhere, any file that another process has open counts.
            default_mode = "r" if process.pid == os.getpid() else "w"
            paths.update(
                Path(file.path) for file in process.open_files() if getattr(file, "mode", default_mode) != "r"
            )
    return paths
