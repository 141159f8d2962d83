"""Contract checks for a decoder."""

import io
from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path

from PIL.Image import Image

from fusekit.core.interfaces.decoders import HEADER_BYTES, Decoder, PageReader
from fusekit.data.documents.limits import MAX_PAGES
from fusekit.data.documents.pixels import VIEW_LIMIT
from fusekit.testing.ocr import _check_word
from fusekit.testing.under_test import ComponentUnderTest

MAX_CHECKED_PAGES = 3
PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def check_decoder(component: str | type, files: Sequence[str | PathLike[str]], /) -> None:
    """Check that a decoder recognises `files` and decodes them reproducibly, in any page order.

    Args:
        component: A registered name, or the class.
        files: Paths of one or more valid files. The first three pages of a file are decoded.
    """
    subject = ComponentUnderTest("decoders", component, {})
    subject.assert_true(files, "`files` is empty. Pass at least one sample file.")
    with subject.report_errors("`__init__`"):
        decoder = subject.spec.component()
    subject.check_version(decoder)
    suffixes = decoder.suffixes
    subject.assert_true(
        isinstance(suffixes, tuple)
        and all(suffix == Path(f"name{suffix}").suffix.lower() not in ("", ".txt") for suffix in suffixes),
        f'`suffixes` is {suffixes!r}. Use a tuple of lower-case extensions such as (".abc",), except ".txt".',
    )
    with subject.report_errors("`accepts`"):
        is_selective = decoder.fallback or ".png" in suffixes or not decoder.accepts(PNG_HEADER, ".png")
    subject.assert_true(
        is_selective, "`accepts` is true for a PNG file. Restrict it, or set `fallback = True`."
    )
    for path in map(Path, files):
        _check_file(subject, decoder, path)


def _check_file(subject: ComponentUnderTest, decoder: Decoder, path: Path) -> None:
    assert_true, content = subject.assert_true, path.read_bytes()
    with subject.report_errors(f"decoding {path.name}"):
        is_accepted = decoder.accepts(content[:HEADER_BYTES], path.suffix.lower())
        assert_true(is_accepted, f"`accepts` is false for {path.name}. Correct `suffixes` or `signatures`.")
        reader = decoder.open(io.BytesIO(content))
        assert_true(
            isinstance(reader, PageReader), f"`open` must return a fusekit.PageReader, not {reader!r}."
        )
        with closing(reader):
            page_count = reader.page_count
            is_valid_count = isinstance(page_count, int) and 1 <= page_count <= MAX_PAGES
            assert_true(is_valid_count, f"`page_count` is {page_count!r}. It must be from 1 to {MAX_PAGES}.")
            assert_true(
                page_count == 1 or decoder.multipage,
                f"{path.name} has {page_count} pages. Set `multipage = True`.",
            )
            indices = range(min(page_count, MAX_CHECKED_PAGES))
            expected = {index: _decode_page(subject, reader, index) for index in indices}
        with closing(decoder.open(io.BytesIO(content))) as reader:
            actual = {index: _decode_page(subject, reader, index) for index in reversed(indices)}
    assert_true(
        actual == expected, f"decoding {path.name} again, in reverse page order, gave different pages."
    )


def _decode_page(subject: ComponentUnderTest, reader: PageReader, index: int) -> tuple[object, ...]:
    """Validate page `index`, and return its mode, size, pixels and words."""
    image, words = reader.render_page(index, VIEW_LIMIT), reader.read_words(index)
    subject.assert_true(
        isinstance(image, Image), f"`render_page` must return a PIL image, not {image!r:.80}."
    )
    if words is not None:
        words = list(words)
        for word in words:
            _check_word(subject, word)
        lines = [word.line for word in words]
        subject.assert_true(lines == sorted(lines), f"words must be in reading order, but `line` is {lines}.")
        subject.round_trip_value(words, "read_words")
    return image.mode, image.size, image.tobytes(), words
