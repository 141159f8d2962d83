"""Inter-process file locks that work across user accounts."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fusekit.core.errors import FusekitError
from fusekit.core.storage.permissions import SourcePaths, create_directory, share_file


class SharedFileLock(FileLock):
    """A lock that every account with write access to its directory can acquire."""

    def acquire(self, *args: Any, **kwargs: Any) -> Any:
        # The file is not created in advance: where flock is unsupported, its existence is the lock.
        proxy = super().acquire(*args, **kwargs)
        if Path(self.lock_file).parent.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            share_file(self.lock_file)
        return proxy


def create_lock(path: Path) -> FileLock:
    """Return a lock that other accounts can acquire too. Nothing is written until it is acquired."""
    return SharedFileLock(path)


@contextmanager
def hold_exclusive_lock(lock_file: Path, error_message: str, *, sources: SourcePaths = ()) -> Iterator[None]:
    """Hold `lock_file`, or raise `FusekitError(error_message)` immediately if another process holds it.

    A missing parent directory is created, no more readable than `sources`.
    """
    create_directory(lock_file.parent, sources=sources)
    try:
        lock = create_lock(lock_file).acquire(timeout=0)
    except Timeout:
        raise FusekitError(error_message) from None
    with lock:
        yield
