"""Distinguish a file that a scanner has appended to from another file with the same name."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fusekit.apps.sort.fingerprints import is_pdf
from fusekit.core.errors import InputError
from fusekit.core.records import File
from fusekit.data.documents import Document

BLOCK_BYTES = 1 << 20
TIFF_POINTER_BYTES = 8


def is_continuation(longer: Path, shorter: Path) -> bool:
    """Return whether `longer` extends the bytes or pages of `shorter`, and retains its invisible content."""
    if longer.stat().st_size <= shorter.stat().st_size:
        return False
    return _has_byte_prefix(longer, shorter) or (
        _has_page_prefix(longer, shorter) and _retains_invisible_content(longer, shorter)
    )


def is_superset(longer: Path, shorter: Path) -> bool:
    """Return whether `longer` starts with the bytes of `shorter`, and retains its invisible content."""
    return _has_byte_prefix(longer, shorter) and _retains_invisible_content(longer, shorter)


def _has_byte_prefix(longer: Path, shorter: Path) -> bool:
    """Compare the files bytewise. Appending to a TIFF also overwrites one null pointer to the next page."""
    with shorter.open("rb") as old_stream, longer.open("rb") as new_stream:
        tolerance = TIFF_POINTER_BYTES if old_stream.peek(2)[:2] in (b"II", b"MM") else 0
        while old_block := old_stream.read(BLOCK_BYTES):
            if old_block != (new_block := new_stream.read(len(old_block))):
                overwritten = [old for old, new in zip(old_block, new_block, strict=False) if old != new]
                tolerance -= len(overwritten)
                if any(overwritten) or tolerance < 0 or len(new_block) < len(old_block):
                    return False
    return True


def _has_page_prefix(longer: Path, shorter: Path) -> bool:
    """Compare the rendered pages, because some scanners rewrite the whole file after every page."""
    with suppress(InputError), Document(File(shorter)) as old, Document(File(longer)) as new:
        return old.page_count < new.page_count and all(
            old.render_view(index).image == new.render_view(index).image for index in range(old.page_count)
        )
    return False


def _retains_invisible_content(longer: Path, shorter: Path) -> bool:
    """Return whether `longer` has all attachments and annotations of `shorter`. Only PDFs have any."""
    if not is_pdf(shorter):
        return True
    import pikepdf

    with suppress(pikepdf.PdfError, pikepdf.PasswordError):
        return _list_invisible_content(shorter) <= _list_invisible_content(longer)
    return False


def _list_invisible_content(path: Path) -> set[object]:
    """Return a key for every attachment and annotation of the PDF at `path`."""
    import pikepdf

    keys: set[object] = set()
    with pikepdf.open(path) as pdf:
        for index, page in enumerate(pdf.pages):
            annotations = page.get("/Annots")
            for annotation in annotations.as_list() if isinstance(annotations, pikepdf.Array) else ():
                if isinstance(annotation, pikepdf.Dictionary):
                    keys.add((index, *(str(annotation.get(key)) for key in ("/Subtype", "/Contents", "/V"))))
        for item in pdf.objects:
            if isinstance(item, pikepdf.Stream) and item.get("/Type") == pikepdf.Name.EmbeddedFile:
                keys.add(hashlib.sha256(item.read_raw_bytes()).digest())
        keys.update(pdf.attachments)  # The /Type of an embedded file is optional.
    return keys
