"""Create directories and files that a group can share and that disclose no more than their sources."""

import os
import shutil
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fusekit.core.records import File, Record

SourcePaths = Iterable[str | os.PathLike[str]]

ACL_ATTRIBUTE = "system.posix_acl_access"
ACL_OWNING_GROUP_TAG = 4


def list_record_files(records: Iterable[Record]) -> list[Path]:
    """Return the paths of the files that `records` are read from, for use as `sources`."""
    inputs = (value for record in records for value in record.inputs.values())
    return [file.source for file in inputs if isinstance(file, File) and isinstance(file.source, Path)]


def create_directory(path: str | os.PathLike[str], *, sources: SourcePaths = ()) -> None:
    """Create `path` and its missing parents. An existing directory is left unchanged.

    The mode follows the umask, except that whoever may write to the parent may write to the new directory.

    Args:
        path: The directory to create.
        sources: The files or directories that its content derives from. The group and others get access
            only if they can read every source. Sources that do not exist are ignored.
    """
    if Path(path).is_dir():
        return
    directory, sources = Path(path).resolve(), list(sources)
    if directory.parent != directory:  # The root of an unmounted Windows drive does not exist.
        create_directory(directory.parent, sources=sources)
    try:
        directory.mkdir(_get_creation_mode(directory, sources))
    except FileExistsError:
        if directory.is_dir():  # Another process created it.
            return
        raise
    _set_permissions(directory, _get_shared_mode(directory.parent.stat()), sources)


def create_file(path: Path, mode: int, *, sources: SourcePaths = ()) -> None:
    """Create a new empty file with at most `mode`, further limited by the umask and by `sources`."""
    path.touch(mode & _get_creation_mode(path, sources) if mode & 0o077 else mode, exist_ok=False)


def create_shared_file(path: str | os.PathLike[str], *, sources: SourcePaths = ()) -> None:
    """Create an empty file, if absent, as readable and writable as its directory and `sources` permit."""
    with suppress(FileExistsError):
        Path(path).touch(0o600, exist_ok=False)
        share_file(path, sources=sources)


def share_file(path: str | os.PathLike[str], *, sources: SourcePaths = ()) -> None:
    """Grant access to the file `path` to those who can read or write its directory and read `sources`."""
    parent = Path(path).parent.stat()
    _set_permissions(Path(path), (parent.st_mode & 0o044 | _get_shared_mode(parent)) & 0o066, sources)


def restrict_permissions(path: str | os.PathLike[str], *, sources: SourcePaths) -> None:
    """Revoke the group's and others' access to the existing `path` unless they can read every source."""
    _set_permissions(Path(path), 0, sources)


def copy_metadata(source: Path, copy: Path) -> None:
    """Give `copy` the owner, times and mode of `source`, less the access that its ancestors deny."""
    status = source.stat()
    get_limit = cache(lambda group_id: get_permitted_mode(copy, group_id, [source]))
    # A file can have a group of its own, yet be reachable only by the group of its directory.
    group_id = max(
        (status.st_gid, source.parent.stat().st_gid),
        key=lambda group_id: status.st_mode & 0o044 & get_limit(group_id),
    )
    # Anyone may give a file to a group of their own, but only root to another user. Windows has no chown.
    for owner in ((-1, group_id), (status.st_uid, -1)):
        with suppress(OSError, AttributeError):
            os.chown(copy, *owner)
    mode = status.st_mode & 0o777
    permitted_mode = mode & get_limit(copy.stat().st_gid)
    with suppress(OSError):  # Some shared drives store no times or modes.
        if permitted_mode == mode:
            shutil.copystat(source, copy)
        else:
            copy.chmod(permitted_mode)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def restrict_for_move(source: Path, target: Path) -> None:
    """Revoke the access to `source` that renaming it to `target` would add.

    Raises:
        OSError: Access has to be revoked, and this account may not change the mode of `source`.
    """
    directory, status = target.parent.stat(), source.stat()
    if directory.st_mode & 0o011 & ~get_permitted_mode(target.parent, directory.st_gid, [source.parent]):
        mode = status.st_mode & 0o777
        if (permitted_mode := mode & get_permitted_mode(target, status.st_gid, [source])) != mode:
            source.chmod(permitted_mode)


def _get_creation_mode(path: Path, sources: SourcePaths) -> int:
    """Return the permitted mode of `path` for the group that the system will assign to it."""
    parent = path.parent.stat()
    inherits_group = sys.platform != "linux" or parent.st_mode & stat.S_ISGID
    return get_permitted_mode(path, parent.st_gid if inherits_group else os.getegid(), sources)


def get_permitted_mode(path: Path, group_id: int, sources: SourcePaths) -> int:
    """Return the widest mode at which `path`, owned by `group_id`, discloses nothing from `sources`."""
    # A record's id need not be a valid path, on which Path.exists raises.
    if not (source_paths := {os.path.realpath(source) for source in sources if os.path.exists(source)}):  # noqa: PTH110
        return 0o777
    # An ancestor of both restricts `path` exactly as it restricts the source.
    ancestors = _list_ancestors(source_paths) - _list_ancestors([os.path.realpath(path)])
    mode = 0o777
    for paths, required_bit in ((source_paths, stat.S_IROTH), (ancestors, stat.S_IXOTH)):
        for source in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(source)  # noqa: PTH116
                group_has_access = _get_group_bits(source, status) & required_bit
                others_have_access = status.st_mode & required_bit
                if status.st_gid == group_id:
                    mode &= (0o770 if group_has_access else 0o700) | (0o007 if others_have_access else 0)
                elif not (group_has_access and others_have_access):
                    return 0o700
    return mode


def _list_ancestors(paths: Iterable[str]) -> set[str]:
    """Return the directories above absolute `paths`. `Path.parents` is too slow for each filed document."""
    ancestors: set[str] = set()
    for path in paths:
        parent = path
        while (parent := os.path.dirname(parent)) not in ancestors:  # noqa: PTH120
            ancestors.add(parent)
    return ancestors


def _get_group_bits(path: str, status: os.stat_result) -> int:
    """Return the owning group's rwx bits. If `path` has an ACL, `st_mode` holds only their upper limit."""
    bits = status.st_mode >> 3 & 0o7
    if sys.platform == "linux":
        with suppress(OSError):  # It has no ACL.
            for tag, permissions, _ in struct.iter_unpack("<HHI", os.getxattr(path, ACL_ATTRIBUTE)[4:]):
                if tag == ACL_OWNING_GROUP_TAG:
                    bits &= permissions
    return bits


def _get_shared_mode(parent: os.stat_result) -> int:
    """Return the group's and others' bits of a directory, for those who may write to it."""
    if parent.st_mode & stat.S_ISVTX and parent.st_mode & stat.S_IWOTH:  # /tmp is not a shared workspace.
        return 0
    return parent.st_mode & (
        (stat.S_IRWXG if parent.st_mode & stat.S_IWGRP else 0)
        | (stat.S_IRWXO if parent.st_mode & stat.S_IWOTH else 0)
    )


def _set_permissions(path: Path, added_mode: int, sources: SourcePaths) -> None:
    """Add `added_mode`, whose group bits are meant for the parent's group, as far as `sources` permit."""
    if sys.platform == "win32":  # The parent's ACL is inherited.
        return
    with suppress(OSError):  # The file system stores no modes, or another account owns `path`.
        status, parent_group = path.lstat(), path.parent.stat().st_gid
        if stat.S_ISLNK(status.st_mode):
            return
        mode, group_id = stat.S_IMODE(status.st_mode), status.st_gid
        if added_mode & stat.S_IRWXG and group_id != parent_group:
            path.chmod(mode & (get_permitted_mode(path, parent_group, sources) | ~0o777))
            with suppress(PermissionError):  # This account is not a member of that group.
                os.chown(path, -1, parent_group)
                group_id = parent_group
        if group_id != parent_group:
            added_mode = added_mode & 0o007 | (added_mode & 0o007) << 3
        mode = (mode | added_mode) & (get_permitted_mode(path, group_id, sources) | ~0o777)
        if mode != stat.S_IMODE(path.lstat().st_mode):
            path.chmod(mode)
