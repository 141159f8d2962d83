"""Contract check for OCR engines."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL.Image import Image

from fusekit.core.records import Word
from fusekit.testing import samples
from fusekit.testing.under_test import ComponentUnderTest


def check_ocr(component: str | type, pages: Sequence[Image] | None = None, /, **options: Any) -> None:
    """Check the format of an engine's words, but not their accuracy. A remote engine receives the pages.

    Args:
        component: A registered name, or the class.
        pages: By default, generated greyscale, RGB and blank pages. At least one must yield a word.
        **options: The engine's options.
    """
    subject = ComponentUnderTest("ocr", component, options)
    assert_true = subject.assert_true
    pages = pages or samples.create_pages()
    with subject.report_errors("construction"):
        engine = subject.saved.build()
        engine.check()
    subject.check_version(engine)
    assert_true(isinstance(engine.concurrency, int) and engine.concurrency > 0, "`concurrency` must be >= 1.")

    def read_page(page: Image) -> list[Word]:
        with subject.report_errors(f"reading a {page.width}x{page.height} page in mode {page.mode}"):
            copy = page.copy()
            words = list(engine.read(copy))
        assert_true(copy.tobytes() == page.tobytes(), "`read` modifies the page, which encoders also use.")
        return words

    results = [read_page(page) for page in pages]
    assert_true(any(results), "`read` returned no word for any page.")
    for words in results:
        for word in words:
            _check_word(subject, word)
        lines = [word.line for word in words]
        assert_true(lines == sorted(lines), f"words must be in reading order, but their lines are {lines}.")
        subject.round_trip_value(words, "read")
    with ThreadPoolExecutor(engine.concurrency) as executor:
        repeated = list(executor.map(read_page, pages))
    assert_true(repeated == results, "rereading the pages on `concurrency` threads returned different words.")


def _check_word(subject: ComponentUnderTest, word: Word) -> None:
    assert_true = subject.assert_true
    assert_true(isinstance(word, Word), f"`read` must return fusekit.Word objects, not {word!r}.")
    assert_true(word.text.split() == [word.text], f"`text` must be non-empty, with no whitespace: {word}.")
    left, top, right, bottom = word.box
    is_valid_box = 0 <= left <= right <= 1 and 0 <= top <= bottom <= 1
    assert_true(is_valid_box, f"`box` must be left, top, right and bottom, as fractions of the page: {word}.")
    assert_true(0 <= word.confidence <= 1, f"`confidence` must be between 0 and 1: {word}.")
