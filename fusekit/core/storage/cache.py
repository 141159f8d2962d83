"""The content-addressed cache: one private, checksummed file per entry, with LRU eviction."""

import hashlib
import json
import logging
import os
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ByteSize, TypeAdapter, ValidationError

from fusekit.core.errors import ConfigError
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.serialization import deserialize_value, serialize_value

logger = logging.getLogger(__name__)

DEFAULT_MAX_SIZE = "10GB"
SECTIONS = ("pages", "words", "fitted", "prepared", "encodings", "graphs")
FILES_SECTION = "files"


def get_cache_root() -> Path:
    parent = os.environ.get("FUSEKIT_CACHE_DIR") or platformdirs.user_cache_dir("fusekit")
    # A dedicated subdirectory, because eviction and clearing delete every file under the root.
    return Path(parent).expanduser() / "fusekit-content"


def cache_folder(name: str) -> Path:
    """Create and return the private cache directory `name`, for a component's large files.

    It does not count towards the size limit. `fusekit cache --clear` may empty it at any time.
    """
    return _create_private_directory(FILES_SECTION, name)


def _create_private_directory(*names: str) -> Path:
    directory = get_cache_root()
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    for name in names:
        directory /= name
        directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def compute_digest(*parts: Any) -> str:
    """Return the SHA-256 hex digest of `parts`, which must be JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Cache:
    """A disk cache of recomputable values. Any entry may be evicted at any time."""

    def __init__(self, *, writable: bool = True) -> None:
        self.root = get_cache_root()
        self.writable = writable
        size = os.environ.get("FUSEKIT_CACHE_SIZE", DEFAULT_MAX_SIZE)
        try:
            self.max_bytes = int(TypeAdapter(ByteSize).validate_python(size))
        except ValidationError:
            raise ConfigError(f'FUSEKIT_CACHE_SIZE: "{size}" is not a size. Use a value like 20GB.') from None
        self._bytes_until_scan = 0
        self._lock = threading.Lock()

    def get(self, section: str, key: str) -> Any:
        """Return the value of `key` in `section`, or `None` if it is missing or fails its checksum."""
        path = self.root / section / key[:2] / key
        try:
            with path.open("rb") as stream:
                checksum, data = stream.read(4), stream.read()
        except OSError:
            return None
        if checksum != _compute_checksum(key, data):
            return None
        if self.writable:
            with suppress(OSError):
                os.utime(path)
        return deserialize_value(data)

    def put(self, section: str, key: str, value: Any) -> None:
        """Store `value` if the cache is writable. A write error logs a warning and makes it read-only."""
        if not self.writable:
            return
        data = serialize_value(value)
        if len(data) > self.max_bytes // 2:
            return
        try:
            self._reserve_space(len(data) + 4)
            path = _create_private_directory(section, key[:2]) / key
            with write_atomically(path, private=True) as staging_path, staging_path.open("wb") as stream:
                stream.writelines([_compute_checksum(key, data), data])
        except FileNotFoundError:
            pass  # Another process is clearing the cache.
        except OSError as error:
            self.writable = False
            logger.warning("continuing without writing to the cache at %s: %s", self.root, error.strerror)

    def get_or_compute(self, section: str, key: str, compute: Callable[[], Any]) -> Any:
        """Return the value of `key`. On a cache miss, call `compute` and store its result."""
        value = self.get(section, key)
        if value is None:
            value = compute()
            self.put(section, key, value)
        return value

    def iter_usage(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name, entry count and total bytes of each section."""
        for section in (*SECTIONS, FILES_SECTION):
            sizes = [stat.st_size for _, stat in self._iter_entries(section)]
            yield section, len(sizes), sum(sizes)

    def clear(self) -> None:
        """Delete all sections, leaving any other files in the cache directory."""
        for section in (*SECTIONS, FILES_SECTION):
            with suppress(FileNotFoundError):
                shutil.rmtree(self.root / section)

    def _iter_entries(self, section: str) -> Iterator[tuple[Path, os.stat_result]]:
        for directory, _, names in os.walk(self.root / section):
            for name in names:
                with suppress(FileNotFoundError):
                    yield Path(directory, name), Path(directory, name).stat()

    def _reserve_space(self, size: int) -> None:
        """Evict entries as needed so that `size` more bytes fit within `max_bytes`."""
        with self._lock:
            if self._bytes_until_scan < size:
                entries = [entry for section in SECTIONS for entry in self._iter_entries(section)]
                total_bytes = size + sum(stat.st_size for _, stat in entries)
                # OCR results cost the most per byte to recompute, so they are evicted last.
                entries.sort(key=lambda entry: (entry[0].parts[-3] in ("pages", "words"), entry[1].st_mtime))
                for path, stat in entries:
                    if total_bytes <= 0.9 * self.max_bytes:
                        break
                    with suppress(OSError):  # It may be deleted already or, on Windows, open.
                        path.unlink()
                    total_bytes -= stat.st_size
                # Other processes also write, so rescan after a tenth of the limit.
                self._bytes_until_scan = size + self.max_bytes // 10
            self._bytes_until_scan -= size


def _compute_checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4)
