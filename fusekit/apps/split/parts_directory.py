"""Writes the parts of stacks to a directory. An interrupted write is idempotent when repeated."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from fusekit.apps.split.page_copier import PageCopier
from fusekit.core.errors import InputError
from fusekit.core.records import File, Record
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.locks import hold_exclusive_lock
from fusekit.core.storage.permissions import SourcePaths, get_permitted_mode
from fusekit.data.inputs import get_file_digest
from fusekit.inference.prediction import Part

STATE_DIRECTORY = ".fusekit-split"
MAX_STEM_BYTES = 200


class PartsManifest(NamedTuple):
    """The page ranges and file names of the parts of the stack with content hash `digest`."""

    digest: str
    ranges: list[str]
    files: list[str]


class PartsDirectory:
    """An output directory. A manifest reserves a stack's file names before its first part is written."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._state_directory = directory, directory / STATE_DIRECTORY
        self._manifests = _read_manifests(directory)

    def write_parts(self, record: Record, parts: Sequence[Part]) -> None:
        """Write the `parts` of `record` that do not exist yet, and set the key `file` on every part."""
        file = record.inputs.get("image")
        if not (isinstance(file, File) and isinstance(file.source, Path)):
            raise InputError("only the parts of a PDF, TIFF or image file can be written")
        digest = get_file_digest(file)
        with PageCopier(file.source) as copier:
            if get_file_digest(File(file.source)) != digest:
                raise InputError("the file changed while it was read. Split it again once it is complete.")
            for part, name in zip(parts, self._reserve_names(copier, digest, parts), strict=True):
                if not os.path.lexists(output_path := self.directory / name):
                    self._write_part(copier, part, output_path)
                part["file"] = str(output_path)

    def _write_part(self, copier: PageCopier, part: Part, output_path: Path) -> None:
        with write_atomically(
            output_path, durable=True, private=True, draft=self._state_directory / "draft"
        ) as staging_path:
            copier.write_pages(part.pages, staging_path)
            with suppress(OSError):  # Some shared drives keep no permissions.
                permitted_mode = get_permitted_mode(output_path, staging_path.stat().st_gid, [copier.path])
                staging_path.chmod(copier.path.stat().st_mode & 0o666 & permitted_mode | 0o200)

    def _reserve_names(self, copier: PageCopier, digest: str, parts: Sequence[Part]) -> list[str]:
        """Reserve and return names such as `post-p03-05.pdf`. On a collision the stem becomes `post-2`."""
        stem, suffix, width = copier.path.stem, copier.path.suffix, len(str(copier.page_count))
        while len(os.fsencode(stem)) > MAX_STEM_BYTES:
            stem = stem[:-1]
        ranges = [f"p{part.first_page:0{width}}-{part.last_page:0{width}}" for part in parts]
        if reserved_names := self._find_reserved_names(digest, ranges):
            return reserved_names
        for number in count(1):
            unique_stem = stem if number == 1 else f"{stem}-{number}"
            path, names = (
                self._state_directory / f"{unique_stem}{suffix}.json",
                [f"{unique_stem}-{pages}{suffix}" for pages in ranges],
            )
            reserved_names = _read_manifest(path).files if path.exists() else []
            if not self._filter_existing(reserved_names + names):
                break
        with write_atomically(path, durable=True, draft=self._state_directory / "draft") as staging_path:
            self._manifests[path] = PartsManifest(digest, ranges, names)
            staging_path.write_text(json.dumps(self._manifests[path]._asdict()), encoding="utf-8")
        return names

    def _find_reserved_names(self, digest: str, ranges: list[str]) -> list[str] | None:
        """Return the names reserved for the stack with hash `digest`, if any of those files exists."""
        for manifest in self._manifests.values():
            if manifest.digest == digest and (existing := self._filter_existing(manifest.files)):
                if manifest.ranges != ranges:
                    raise InputError(
                        f"{self.directory} holds parts of this file that were cut differently, such as "
                        f"{existing[0]}. Remove them, or choose another --to directory."
                    )
                return manifest.files
        return None

    def _filter_existing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.directory / name)]


def _read_manifest(path: Path) -> PartsManifest:
    return PartsManifest(**json.loads(path.read_bytes()))


def _read_manifests(directory: Path) -> dict[Path, PartsManifest]:
    return {path: _read_manifest(path) for path in (directory / STATE_DIRECTORY).glob("*.json")}


@contextmanager
def open_parts_directory(directory: Path, sources: SourcePaths = ()) -> Iterator[PartsDirectory]:
    """Create and lock `directory`, with permissions no wider than those of `sources`."""
    error_message = f"another fusekit split is writing to {directory}. Wait for it, or choose another --to."
    with hold_exclusive_lock(directory / STATE_DIRECTORY / "lock", error_message, sources=sources):
        yield PartsDirectory(directory)


def exclude_written_parts(records: Sequence[Record], directory: Path) -> list[Record]:
    """Return `records` without the files that were written to `directory` as parts."""
    part_paths = {
        os.path.realpath(directory / name)
        for manifest in _read_manifests(directory).values()
        for name in manifest.files
    }
    return [record for record in records if os.path.realpath(record.id) not in part_paths]
