"""Atomic creation and replacement of files and directories."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusekit.core.errors import FusekitError
from fusekit.core.storage.permissions import (
    SourcePaths,
    create_directory,
    create_file,
    get_permitted_mode,
    restrict_permissions,
)

STAGING_PREFIX = ".fusekit-draft-"


@contextmanager
def create_directory_atomically(
    directory: str | os.PathLike[str], *, sources: SourcePaths = ()
) -> Iterator[Path]:
    """Yield a staging directory, no more readable than `sources`, that becomes `directory` on success."""
    target, sources = Path(directory).resolve(), list(sources)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FusekitError(f"{directory} exists and is not an empty directory. Choose another, or remove it.")
    # An existing empty directory is filled, not replaced: it may be a mount point or a working directory.
    existing_ancestor = next(path for path in (target, *target.parents) if path.exists())
    staging_path = existing_ancestor / (STAGING_PREFIX + secrets.token_hex(8))
    create_directory(staging_path, sources=sources)
    try:
        yield staging_path
        if existing_ancestor == target:
            for path in list(staging_path.iterdir()):
                restrict_permissions(path, sources=sources)
                path.rename(target / path.name)
        else:
            create_directory(target.parent, sources=sources)
            staging_path.rename(target)
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)


@contextmanager
def write_atomically(
    path: Path,
    *,
    durable: bool = False,
    private: bool = False,
    draft: Path | None = None,
    sources: SourcePaths = (),
) -> Iterator[Path]:
    """Yield an empty staging file, which atomically replaces `path` if the block raises no exception.

    Args:
        path: The file to write. A new file follows the umask, and a replaced file keeps its mode.
        durable: If true, the file and its directory are synced to disk.
        private: If true, the file's mode is 0o600.
        draft: A fixed staging path on the same file system, for a caller that holds a lock. The next call
            then removes a staging file that a killed process left.
        sources: The files that its content derives from. It is no more readable than any of them.
    """
    if draft:
        draft.unlink(missing_ok=True)
    else:
        draft = path.with_name(STAGING_PREFIX + secrets.token_hex(8))
    sources = list(sources)
    create_file(draft, 0o600 if private else 0o666, sources=sources)
    try:
        if not private:
            with suppress(OSError):  # `path` does not exist, or the file system stores no modes.
                permitted_mode = get_permitted_mode(draft, draft.stat().st_gid, sources)
                draft.chmod(path.stat().st_mode & permitted_mode | 0o200)
        yield draft
        if durable:
            sync_to_disk(draft)
        draft.replace(path)
        if durable:
            sync_to_disk(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory `path` to stable storage, if the file system supports it."""
    # Windows requires write access to sync a file. It and some network drives cannot sync a directory.
    with suppress(OSError if path.is_dir() else PermissionError):
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # On macOS, fsync leaves the data in the drive's volatile cache.
        import fcntl

        with suppress(OSError):  # Network file systems support only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
