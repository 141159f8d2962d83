"""Identifies streams, so that parsed file structure can be cached across openings."""

import io
import os
from collections.abc import Hashable
from typing import Any, BinaryIO


def get_stream_identity(stream: BinaryIO) -> Hashable:
    """Return a key that is equal for any two streams of the same unmodified file."""
    if isinstance(stream, io.BytesIO):
        content = stream.getvalue()  # This does not copy, and `bytes` caches its hash.
        return len(content), hash(content)
    status = os.fstat(stream.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class StreamProxy:
    """Delegates attribute access to a replaceable `stream`."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream: Any = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
