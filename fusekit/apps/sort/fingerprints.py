"""Content hashes of files, cached until the file's inode, size or timestamps change."""

import ctypes
import hashlib
import math
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from fusekit.core.errors import InputError
from fusekit.core.records import File

if TYPE_CHECKING:
    import pypdfium2

MAX_CACHED_HASHES = 1 << 17
MAX_FINGERPRINT_PAGES = 3
# Decoding is slow, and one scanned page identifies a document, so pages beyond this total are skipped.
MAX_FINGERPRINT_PIXELS = 800_000
MIN_SCAN_AREA_FRACTION = 0.5
PDF_HEADER_BYTES = 1024


def get_digest(path: Path) -> str | None:
    """Return the SHA-256 of `path`, or `None` if it cannot be read."""
    return get_cached_hash(_compute_digest, path)


def get_fingerprint(path: Path) -> str | None:
    """Return a hash of the text and images on a PDF's first pages, or `None` if `path` has none.

    Annotating, attaching, signing or saving the PDF again leaves it unchanged. It is stored in sort logs,
    so its definition must not change. For a scanned PDF, a hyphen and a hash of the scans alone follow.
    """
    return get_cached_hash(_compute_fingerprint, path)


def get_scan_hash(fingerprint: str | None) -> str:
    """Return the part of `fingerprint` that a stamp or an added text layer does not change, or `""`."""
    return (fingerprint or "").partition("-")[2]


def is_pdf(path: Path) -> bool:
    """Return whether `path` has a PDF header, regardless of its suffix."""
    with path.open("rb") as stream:
        return b"%PDF-" in stream.read(PDF_HEADER_BYTES)


def get_cached_hash(compute_hash: Callable[[Path], str | None], path: Path) -> str | None:
    """Return `compute_hash(path)` from the cache, or `None` if `path` is not a readable regular file."""
    with suppress(OSError):
        status = path.stat()
        if path.is_file():  # Opening a named pipe would block.
            version = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            return _hash_file_version(compute_hash, str(path), version)
    return None


@lru_cache(MAX_CACHED_HASHES)
def _hash_file_version(compute_hash: Callable[[Path], str | None], path: str, version: int) -> str | None:
    return compute_hash(Path(path))


def _compute_digest(path: Path) -> str:
    return File(path).digest


def _compute_fingerprint(path: Path) -> str | None:
    if not is_pdf(path):
        return None
    import pypdfium2 as pdfium

    from fusekit.data.documents import limits, pdf, pdf_scans

    hashes, scan_hashes, pixel_count = [], [], 0
    with suppress(InputError), limits.as_input_error():
        limits.check_file_size(File(path))
        with pdf.PDFIUM_LOCK, closing(pdfium.PdfDocument(path)) as document:
            for index in range(min(len(document), MAX_FINGERPRINT_PAGES)):
                with closing(document[index]) as page:
                    page.set_rotation(0)  # Text is extracted in the displayed order.
                    with closing(page.get_textpage()) as text_page:
                        text = "".join(text_page.get_text_range().split()).encode(errors="replace")
                    hashes.append(hashlib.sha256(text).digest() if text else b"")
                    min_scan_area = MIN_SCAN_AREA_FRACTION * math.prod(page.get_size())
                    for image in pdf_scans.list_images(page) if pixel_count < MAX_FINGERPRINT_PIXELS else ():
                        hashes.append(_hash_image(image))
                        pixel_count += math.prod(image.get_px_size())
                        left, bottom, right, top = image.get_bounds()
                        if (right - left) * (top - bottom) >= min_scan_area:
                            scan_hashes.append(hashes[-1])
        digests = [hashlib.sha256(b"/".join(group)) for group in (hashes, scan_hashes) if any(group)]
        return "-".join(digest.hexdigest()[:32] for digest in digests) or None
    return None


def _hash_image(image: "pypdfium2.PdfImage") -> bytes:
    """Hash the data of `image` without its lossless filters, which saving the PDF again may change."""
    from pypdfium2.raw import FPDFImageObj_GetImageDataDecoded

    # `get_data` decodes twice, the first time only for the size. Few images need over 3 bytes per pixel.
    buffer = ctypes.create_string_buffer(3 * math.prod(image.get_px_size()))
    size = FPDFImageObj_GetImageDataDecoded(image, buffer, len(buffer))
    data = memoryview(buffer)[:size] if size <= len(buffer) else image.get_data(decode_simple=True)
    return hashlib.sha256(data).digest()
