"""Cache of the checksums and memory-mapped tables of vector files."""

import hashlib
import logging
import mmap
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from fusekit import FusekitError, cache_folder, write_atomically
from fusekit.builtin.vectors.formats import read_vectors
from fusekit.builtin.vectors.table import Subwords, VectorTable, build_word_index

logger = logging.getLogger(__name__)

TABLE_FORMAT_VERSION = 2
# File timestamps are coarse, so two writes within this interval may leave them unchanged.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
MIN_LOGGED_BYTES = 10**8


class CorruptTableError(Exception):
    """A row of a `MappedTable` does not match its CRC."""


class MappedTable(VectorTable):
    """A memory-mapped float32 matrix. A sibling `.npz` file stores the word index and each row's CRC."""

    def __init__(self, path: Path) -> None:
        with np.load(path.with_suffix(".npz")) as archive:
            self.crcs = archive["checks"]
            matrix = np.memmap(path, np.float32, "r", shape=(len(self.crcs), int(archive["dim"])))
            super().__init__(archive["index"], np.asarray(matrix), Subwords(*archive["subwords"].tolist()))
        self.mapping = matrix.base
        self._call_madvise("MADV_RANDOM")

    def read_rows(self, rows: list[int]) -> np.ndarray:
        vectors = super().read_rows(rows)
        # The kernel maps up to 2 MB around each row that is read, which counts towards this process's RSS.
        self._call_madvise("MADV_DONTNEED")
        if list(map(zlib.crc32, vectors)) != self.crcs[rows].tolist():
            raise CorruptTableError
        return vectors

    def _call_madvise(self, advice: str) -> None:
        if isinstance(self.mapping, mmap.mmap) and hasattr(mmap, advice):  # Windows has no madvise.
            self.mapping.madvise(getattr(mmap, advice))


def get_checksum(path: Path) -> str:
    """Return the SHA-256 of `path`, recomputing it only if the file's metadata has changed."""
    signature = _get_stat_signature(path)
    # The cache entry is an empty file named SIGNATURE.CHECKSUM, so it cannot be partially written.
    directory, name = cache_folder("vectors"), hashlib.sha256(repr(signature).encode()).hexdigest()
    if entry := next(directory.glob(f"{name}.{'?' * 64}"), None):
        return entry.suffix[1:]
    is_timestamp_reliable = time.time_ns() - path.stat().st_ctime_ns > TIMESTAMP_RESOLUTION_NS
    if path.stat().st_size > MIN_LOGGED_BYTES:
        logger.info("Computing the checksum of %s", path)
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if is_timestamp_reliable and _get_stat_signature(path) == signature:
        with suppress(OSError):
            (directory / f"{name}.{digest}").touch()
    return digest


def _get_stat_signature(path: Path) -> tuple[object, ...]:
    # ctime changes on every write and, unlike mtime, cannot be reset.
    stat = path.stat()
    return path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def open_table(source: Path, digest: str, *, rebuild: bool = False) -> MappedTable:
    """Open the cached table for `digest`. Convert `source` first if it is invalid or `rebuild` is true."""
    target = cache_folder("vectors") / f"{digest}.{TABLE_FORMAT_VERSION}.table"
    if not rebuild and (table := _try_open_table(target)):
        return table
    try:
        with FileLock(target.with_suffix(".lock")):
            # Another process may have converted the file while this process waited for the lock.
            if rebuild or not _try_open_table(target):
                _convert_file(source, digest, target)
            return MappedTable(target)
    except (ValueError, EOFError, OSError, MemoryError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno:
            raise FusekitError(
                f"{source} cannot be converted into {target.parent}: {error.strerror}. "
                "FUSEKIT_CACHE_DIR moves the cache."
            ) from None
        raise FusekitError(
            f"{source} cannot be read as word vectors: {error}. Use a complete fastText, GloVe or word2vec "
            "file, plain or as .gz; unpack a .zip first."
        ) from None


def _try_open_table(target: Path) -> MappedTable | None:
    with suppress(Exception):  # NumPy and zipfile raise many exception types for a corrupt file.
        return MappedTable(target)
    return None


def _convert_file(source: Path, digest: str, target: Path) -> None:
    if source.stat().st_size > MIN_LOGGED_BYTES:
        logger.info("Converting %s to a table in %s. This is done once.", source, target.parent)
    with (
        read_vectors(source) as vector_file,
        write_atomically(target, draft=target.with_suffix(".draft")) as staging_path,
    ):
        crcs = []
        with staging_path.open("wb") as stream:
            for block in vector_file.blocks:
                if not np.isfinite(block).all():
                    raise ValueError("it holds numbers that are not finite")
                crcs.append(np.fromiter(map(zlib.crc32, block), np.uint32))
                stream.write(block.data)
        if not vector_file.words:
            raise ValueError("it holds no words")
        if get_checksum(source) != digest:
            raise FusekitError(f"{source} changed while it was in use. Restore the original file.")
        index, dim, subwords = build_word_index(vector_file.words), vector_file.dim, vector_file.subwords
        with write_atomically(target.with_suffix(".npz")) as index_path, index_path.open("wb") as stream:
            np.savez(stream, index=index, dim=dim, subwords=subwords, checks=np.concatenate(crcs))
