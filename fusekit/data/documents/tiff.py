"""Gives random access to TIFF pages. Pillow seeks to a page by parsing all tags of the preceding pages."""

import struct
import threading
from collections.abc import Hashable
from typing import BinaryIO

from PIL.ExifTags import Base as Tag

from fusekit.data.documents import limits, streams

THUMBNAIL_OR_MASK_FLAGS = 0b101
BIG_TIFF = 43
SHORT_FIELD_TYPE = 3
MIN_CACHED_PAGE_COUNT = 32
MAX_CACHED_FILES = 64

# Worker threads reopen the file for every page, so the headers of long files are cached.
_header_cache: dict[Hashable, list[bytes]] = {}
_lock = threading.Lock()


def read_page_headers(stream: BinaryIO) -> list[bytes]:
    """Return, per page, a TIFF header whose first directory offset points to that page."""
    identity = streams.get_stream_identity(stream)
    with _lock:
        if identity in _header_cache:
            return _header_cache[identity]
    try:
        headers = _parse_directories(stream)
    except (struct.error, OverflowError):
        raise ValueError("its directory chain is truncated") from None
    if len(headers) >= MIN_CACHED_PAGE_COUNT:
        with _lock:
            _header_cache[identity] = headers
            if len(_header_cache) > MAX_CACHED_FILES:
                del _header_cache[next(iter(_header_cache))]
    return headers


def _parse_directories(stream: BinaryIO) -> list[bytes]:
    """Traverse the linked image directories, which consist of a tag count, the tags and the next offset."""
    stream.seek(0)
    file_header = stream.read(16)
    byte_order = "<" if file_header.startswith(b"II") else ">"
    codes = ("Q", "HHQ8s", "Q") if BIG_TIFF in file_header[2:4] else ("H", "HHI4s", "I")
    count_format, tag_format, offset_format = (struct.Struct(byte_order + code) for code in codes)
    prefix = file_header[: offset_format.size]
    [offset] = offset_format.unpack_from(file_header, offset_format.size)
    is_page: dict[int, bool] = {}
    while offset and offset not in is_page:
        limits.check_page_count(len(is_page) + 1)
        stream.seek(offset)
        [tag_count] = count_format.unpack(stream.read(count_format.size))
        # Tags are sorted by id, and NewSubfileType has the lowest.
        tag_id, field_type, _, value = tag_format.unpack(stream.read(tag_format.size))
        [flags] = struct.unpack_from(byte_order + ("H" if field_type == SHORT_FIELD_TYPE else "I"), value)
        is_page[offset] = not (tag_id == Tag.NewSubfileType and flags & THUMBNAIL_OR_MASK_FLAGS)
        stream.seek(offset + count_format.size + tag_count * tag_format.size)
        [offset] = offset_format.unpack(stream.read(offset_format.size))
    return [prefix + offset_format.pack(offset) for offset in is_page if is_page[offset]] or [file_header]


class PatchedHeaderStream(streams.StreamProxy):
    """A stream whose leading bytes are replaced by `header`."""

    def __init__(self, stream: BinaryIO, header: bytes) -> None:
        super().__init__(stream)
        self._header = header

    def read(self, size: int = -1) -> bytes:
        start = self.stream.tell()
        content = self.stream.read(size)
        patch = self._header[start : start + len(content)]
        return patch + content[len(patch) :]
