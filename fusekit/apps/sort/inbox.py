"""Read files from an inbox, and remove them without losing bytes that a writer may still append."""

import logging
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import find_unused_path
from fusekit.apps.sort.open_files import OpenFileDetector
from fusekit.core.errors import InputError
from fusekit.core.records import File, Record
from fusekit.core.storage.permissions import copy_metadata, create_directory, restrict_for_move
from fusekit.data.system_files import is_system_name

logger = logging.getLogger(__name__)

MOVED_DIRECTORY = ".fusekit-moved"
CHANGED_MESSAGE = "the file changed while it was being sorted. Sort again."


@dataclass(frozen=True)
class InboxFile:
    """A `path`, and the SHA-256 `digest` that the file had before the model read it."""

    path: Path
    digest: str

    def copy_to(self, target: Path) -> None:
        """Copy the content, mode, times and owner to `target`. Raise `InputError` if `digest` differs."""
        shutil.copyfile(self.path, target)
        if File(target).digest != self.digest:
            raise InputError(CHANGED_MESSAGE)
        copy_metadata(self.path, target)


def list_record_paths(record: Record) -> dict[Path, File]:
    """Return the files of `record` by path: the document, then its sidecar text if it has one."""
    files = (record.inputs.get("image"), record.inputs.get("text"))
    return {file.source: file for file in files if isinstance(file, File) and isinstance(file.source, Path)}


def group_by_file(records: list[Record]) -> list[list[Record]]:
    """Group the `records` that are links to one file. The record with the real path is first in its group."""
    groups: dict[object, dict[Path, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: os.path.realpath(record.id) != record.id):
        path = Path(record.id)
        # A link to a directory gives one directory entry two paths.
        groups[_get_file_identity(path)].setdefault(resolve_parent(path), record)
    indices = {record.id: index for index, record in enumerate(records)}
    return sorted((list(group.values()) for group in groups.values()), key=lambda group: indices[group[0].id])


class Inbox:
    """The source directory `root`. Link targets outside it are never removed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.open_files = OpenFileDetector()
        self._retained_directories: set[Path] = set()
        self._reported_directories: set[Path] = set()

    def hash_files(self, record: Record) -> list[InboxFile]:
        """Hash the document and the sidecar of `record`. Raise `InputError` if one is open for writing."""
        files = list_record_paths(record)
        for path in files:
            self.check_closed(path)
        return [InboxFile(path, file.digest) for path, file in files.items()]

    def build_entry(self, file: InboxFile) -> SortEntry:
        """Return an entry with the source paths, hash and size of `file`, and no target or label."""
        name = file.path.relative_to(self.root).as_posix() if file.path.is_relative_to(self.root) else ""
        source, size = str(file.path.resolve()), file.path.stat().st_size
        return SortEntry(
            source=source, name=name, to="", folder="", sha256=file.digest, size=size, label=None
        )

    def check_closed(self, path: Path) -> None:
        if self.open_files.is_open(path):
            raise InputError(f"{path.name} is still being written. Sort again when it is finished.")

    def remove_files(self, copies: dict[InboxFile, Path]) -> None:
        """Remove the keys of `copies`, after verifying their copies. A sidecar must follow its document."""
        files = [file for file in copies if resolve_parent(file.path).is_relative_to(self.root)]
        versions = {file: _get_version(file.path) for file in files}
        for file in files:
            if any(File(path).digest != file.digest for path in (copies[file], file.path)):
                raise InputError(CHANGED_MESSAGE)
        for file in files:
            self.check_closed(file.path)
            if _get_version(file.path) != versions[file]:
                raise InputError(CHANGED_MESSAGE)
        # A remaining sidecar would be sorted as a document, so it is removed first, as links are.
        for file in reversed(files):
            if file.path.is_symlink() or file.path.samefile(copies[file]):
                file.path.unlink()
                continue
            try:
                restrict_for_move(file.path, copies[file])
                # The inode replaces its copy, so an undetected writer appends to the filed document.
                file.path.replace(copies[file])
            except OSError:
                self._hide_file(file, versions[file])

    def _hide_file(self, file: InboxFile, version: str) -> None:
        """Rename `file` into `MOVED_DIRECTORY`, so that no new writer can open it while it is verified."""
        directory = file.path.parent / MOVED_DIRECTORY / f"{file.digest}_{version}_{file.path.stat().st_ino}"
        create_directory(directory, sources=[file.path.parent])
        try:
            file.path.rename(directory / file.path.name)
        finally:
            _remove_if_empty(directory)
        if self._restore_or_delete(directory / file.path.name):
            raise InputError(CHANGED_MESSAGE)

    def recover_hidden_files(self) -> None:
        """Restore or delete the files that earlier sorts left in `MOVED_DIRECTORY`."""
        for directory, subdirectories, _ in os.walk(self.root):
            if MOVED_DIRECTORY in subdirectories and not Path(directory, MOVED_DIRECTORY).is_symlink():
                for path in sorted(Path(directory, MOVED_DIRECTORY).glob("*_*_*/[!.]*")):
                    if resolve_parent(path) == path and not is_system_name(path.name):
                        with suppress(OSError):  # The next sort retries.
                            self._restore_or_delete(path)
            subdirectories[:] = [name for name in subdirectories if not is_system_name(name)]

    def _restore_or_delete(self, path: Path) -> bool:
        """Restore the hidden `path` and return `True` if it changed. Delete it if it has no writer."""
        digest, version, _ = path.parent.name.split("_", 2)
        is_closed = self.open_files.is_known_closed(path)
        has_changed = File(path).digest != digest if is_closed else _get_version(path) != version
        if has_changed:
            path.rename(find_unused_path(path.parents[2] / path.name))
        elif is_closed:
            path.unlink()
        else:
            self._retained_directories.add(path.parents[1])
        _remove_if_empty(path.parent)
        return has_changed

    def report_retained_files(self) -> None:
        """Log a warning, once, for every `MOVED_DIRECTORY` whose files could not be deleted."""
        for directory in sorted(self._retained_directories - self._reported_directories):
            self._reported_directories.add(directory)
            logger.warning(
                "The originals of moved files are retained in %s, because an undetectable writer may still "
                "append to them. Delete that directory when nothing is being scanned.",
                directory,
            )


def resolve_parent(path: Path) -> Path:
    """Resolve the links in the directories of `path`, but not in its last component."""
    return path.parent.resolve() / path.name


def _get_file_identity(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        if status.st_ino and status.st_nlink:  # Some network file systems report no inode numbers.
            return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return os.path.realpath(path)


def _get_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
        directory.parent.rmdir()
