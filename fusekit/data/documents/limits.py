"""Size limits for documents, and the conversion of decoding failures to `InputError`."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import File

MAX_BYTES = 2_000_000_000
MAX_PAGES = 5_000
MAX_PIXELS = 200_000_000
MAX_METADATA_BYTES = 200_000_000
PIXEL_LIMIT_MESSAGE = f"an image is over the limit of {MAX_PIXELS:,} pixels. Save it at a lower resolution."


@contextmanager
def as_input_error(subject: str = "the file") -> Iterator[None]:
    """Convert any exception to an `InputError` about `subject`. Decoders raise many types on corrupt data."""
    try:
        yield
    except FusekitError:
        raise
    except MemoryError:
        raise InputError(f"there is not enough memory to decode {subject}") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{subject} cannot be read: {error.strerror.lower()}") from error
        if "MAX_TEXT_" in str(error):  # Pillow has no exception class for this.
            raise InputError(
                f"{subject} has over {MAX_METADATA_BYTES:,} bytes of metadata. Save it without metadata."
            ) from error
        cause = str(error).rstrip(".") or type(error).__name__
        raise InputError(f"{subject} is damaged or cut short ({cause}). Scan or copy it again.") from error


def check_file_size(file: File) -> None:
    """Raise `InputError` if the path of `file` is missing, is not a regular file, or exceeds `MAX_BYTES`."""
    if isinstance(file.source, Path):
        with as_input_error():
            status = file.source.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("the path is a directory, pipe or device, not a regular file")
        _check_byte_count(status.st_size)


def open_stream(file: File) -> BinaryIO:
    """Open `file` as a seekable stream, after checking its size."""
    check_file_size(file)
    if isinstance(file.source, Path):
        return file.source.open("rb")
    content = file.read()
    _check_byte_count(len(content))
    return io.BytesIO(content)


def _check_byte_count(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"the file has {count:,} bytes, over the limit of {MAX_BYTES:,}. Split it.")


def check_page_count(count: int) -> None:
    if count > MAX_PAGES:
        raise InputError(f"the file is over the limit of {MAX_PAGES:,} pages. Split it.")


def check_pixel_count(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(PIXEL_LIMIT_MESSAGE)
