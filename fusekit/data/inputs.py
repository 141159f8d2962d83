"""Typed access to the inputs that a record supplies, and their cache keys."""

import re
import unicodedata

from fusekit.core.errors import InputError
from fusekit.core.records import File, Record, TextFile
from fusekit.data import documents
from fusekit.data.documents.limits import as_input_error, check_file_size

# OCRmyPDF writes this to its sidecar file for the pages that it skipped.
PLACEHOLDER = re.compile(r"\[(?:OCR skipped on page(?:\(s\))? (\d{1,4})(?:-(\d{1,4}))?|skipped page)\]")


def get_file_digest(file: File) -> str:
    """Return the SHA-256 of `file`. Raises `InputError` if it is unreadable or exceeds `MAX_BYTES`."""
    with as_input_error():
        check_file_size(file)
        return file.digest


def get_file_key(file: File) -> str:
    """Return the cache key of the decoded pages of `file`: its content hash and its decoder's version."""
    return f"{get_file_digest(file)} {documents.get_decoding_version(file)}"


def normalize_text(text: str) -> str:
    """Convert `text` to Unicode NFKC with LF line endings."""
    return unicodedata.normalize("NFKC", text).replace("\r\n", "\n").replace("\r", "\n")


def get_input_file(record: Record, name: str) -> File | None:
    value = record.inputs.get(name)
    if isinstance(value, str):
        raise InputError(f'{name}: "{value[:80]}" is not a file that can be read. Give an existing path')
    return value


def get_input_text(record: Record, name: str) -> str | None:
    value = record.inputs.get(name)
    if isinstance(value, TextFile):
        with as_input_error():
            value = value.text()
    if isinstance(value, File):
        raise InputError(f"{name} is a file, but the model takes text. Give a string or a .txt file")
    return None if value is None else normalize_text(value)


def split_page_texts(text: str) -> list[str | None]:
    """Split `text` into pages at form feeds, with `None` for pages that match `PLACEHOLDER`."""
    parts = text.split("\f")
    if len(parts) > 1 and not parts[-1].strip():
        parts.pop()  # OCR programs also write a form feed after the last page.
    pages: list[str | None] = []
    for part in parts:
        if skipped := PLACEHOLDER.fullmatch(part.strip()):
            first, last = skipped.groups()
            pages += [None] * (max(int(last) - int(first), 0) + 1 if last else 1)
        else:
            pages.append(part)
    return pages
