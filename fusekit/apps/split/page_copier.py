"""Copies pages of a PDF or TIFF into new files, without rendering or recompressing them."""

import io
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fusekit.core.errors import InputError
from fusekit.core.records import File
from fusekit.data.documents import Document, limits, tiff

if TYPE_CHECKING:
    from fusekit.apps.split.pdf.extractor import PageExtractor

TIFF_DESCRIPTION_TAGS = (269, 270, 700, 33723, 34377, 37680, *range(40091, 40096))
"""DocumentName, ImageDescription, XMP, IPTC, Photoshop, Office's property set, and Windows' five tags."""


class PageCopier:
    """Keeps a source file open, so that it is parsed once for all its parts."""

    def __init__(self, path: Path) -> None:
        with Document(File(path)) as document:
            self.path, self.page_count, self._decoder_name = path, document.page_count, document.decoder_name
        self._stream = path.open("rb")
        self._extractor: PageExtractor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._extractor is not None:
            self._extractor.close()
        self._stream.close()

    def write_pages(self, page_numbers: Sequence[int], output_path: Path) -> None:
        """Write the pages with the 1-based `page_numbers` to `output_path`, in the source format.

        The write is not atomic. The output is deterministic unless the source is encrypted.

        Raises:
            InputError: The source is damaged, has a format that cannot be cut, or would lose content.
        """
        indices = [number - 1 for number in page_numbers]
        if not (indices and 0 <= min(indices) <= max(indices) < self.page_count):
            raise InputError(
                f"the file has changed since it was read: it now has {self.page_count} pages. Split it again."
            )
        if indices == list(range(self.page_count)):
            shutil.copyfile(self.path, output_path)
        elif self._decoder_name == "tiff":
            self._write_tiff(indices, output_path)
        elif self._decoder_name == "pdf":
            self._write_pdf(indices, output_path)
        else:
            raise InputError(
                f'cannot cut the format "{self._decoder_name}", only PDF and TIFF. Convert the file to PDF.'
            )

    def _write_tiff(self, indices: list[int], output_path: Path) -> None:
        from tifftools.tifftools import read_ifd, write_tiff

        stream = self._stream
        directories: list[dict] = []
        with limits.as_input_error():
            # tifftools would count thumbnails as pages, and never leave a list of pages that loops.
            headers = tiff.read_page_headers(stream)
            byte_order, is_bigtiff = (
                "<" if headers[0].startswith(b"II") else ">",
                tiff.BIG_TIFF in headers[0][2:4],
            )
            file = {"path_or_fobj": stream, "size": stream.seek(0, io.SEEK_END), "bigtiff": is_bigtiff}
            file |= {"bigEndian": byte_order == ">", "endianPack": byte_order}
            offsets = [
                struct.unpack(byte_order + ("8xQ" if is_bigtiff else "4xI"), header)[0] for header in headers
            ]
            for index in [0, 1, *indices]:
                read_ifd(stream, file, offsets[index], directories)
            first, second, *directories = directories
            stack_descriptions = _get_stack_descriptions(first["tags"], second["tags"])
            for directory in directories:
                _remove_linked_pages(directory, set(offsets))
                for tag, value in stack_descriptions.items():
                    if directory["tags"].get(tag, {}).get("data") == value:
                        directory["tags"].pop(tag, None)
        with _convert_library_errors(), output_path.open("wb") as output:
            write_tiff(directories, output)

    def _write_pdf(self, indices: list[int], output_path: Path) -> None:
        with _convert_library_errors():
            extractor = self._open_pdf()
            with output_path.open("wb") as output:
                extractor.write_pages(indices, output)

    def _open_pdf(self) -> "PageExtractor":
        from fusekit.apps.split.pdf.extractor import PageExtractor

        self._extractor = self._extractor or PageExtractor(self._stream)
        if len(self._extractor.pages) != self.page_count:
            raise InputError("the PDF's list of pages is damaged. Print it to a new PDF.")
        if loss := self._extractor.cut_loss:
            raise InputError(f"the file is not cut, because its parts would lose {loss}. Keep it whole.")
        return self._extractor


def _get_stack_descriptions(first_tags: dict, second_tags: dict) -> dict[int, object]:
    """Return the first page's descriptive tags that describe the file: the second page has no other value."""
    return {
        tag: first_tags[tag].get("data")
        for tag in TIFF_DESCRIPTION_TAGS
        if tag in first_tags
        and second_tags.get(tag, first_tags[tag]).get("data") == first_tags[tag].get("data")
    }


def _remove_linked_pages(directory: dict, page_offsets: set[int]) -> None:
    """Remove the pages that a sub-directory, such as the Exif one, links to as its successors."""
    for tag in directory["tags"].values():
        for chain in tag.get("ifds", []):
            chain[:] = takewhile(lambda child: child["offset"] not in page_offsets, chain)
            for child in chain:
                _remove_linked_pages(child, page_offsets)


@contextmanager
def _convert_library_errors() -> Iterator[None]:
    """Re-raise any exception except `OSError` as an `InputError`."""
    try:
        yield
    except OSError:
        raise
    except Exception:
        with limits.as_input_error():
            raise
