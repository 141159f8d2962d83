"""Runs the configured OCR engine within its concurrency limit, and caches its results."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.interfaces.contracts import OcrEngine
from fusekit.core.options import ComponentSpec
from fusekit.core.records import Word
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.core.storage.fingerprint import compute_component_fingerprint
from fusekit.data.ocr_regions import PixelBox, to_page_coordinates

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)


class OcrRunner:
    """Starts the engine lazily, so that records with supplied text need no installed engine."""

    def __init__(self, spec: ComponentSpec, cache: Cache, allow_remote: bool) -> None:
        self.spec = spec
        self.cache = cache
        self.allow_remote = allow_remote
        self._engine: OcrEngine | None = None
        self._lock = threading.Lock()
        self._reported_notes: set[str] = set()

    def start_engine(self) -> OcrEngine:
        """Return the validated engine. Raises `FusekitError` if it is unavailable or disallowed."""
        with self._lock:
            if self._engine is None:
                engine = self.spec.build()
                if engine.remote and not self.allow_remote:
                    raise FusekitError(
                        f'the OCR engine "{self.spec.kind}" sends pages to another machine. '
                        "To allow that, pass --allow-remote (from Python, allow_remote=True)."
                    )
                try:
                    engine.check()
                except FusekitError as error:
                    raise FusekitError(self.spec.redact(str(error))) from None
                self._fingerprint = compute_component_fingerprint(self.spec, engine)
                self._semaphore = threading.Semaphore(engine.concurrency)
                self._engine = engine
            return self._engine

    def read_words(
        self, page_key: str, page_name: str, render_region: Callable[[], tuple["Image", PixelBox | None]]
    ) -> tuple[list[Word], float]:
        """Return the words of a page or region, and the OCR time in seconds.

        Args:
            page_key: The cache key of the page or region.
            page_name: Identifies the page when the engine's `note` is first logged.
            render_region: Returns the page and an optional crop box. It is called only on a cache miss.
        """
        engine = self.start_engine()

        def run_engine() -> tuple[list[Word], float, str | None]:
            page, box = render_region()
            image = page.crop(box) if box else page
            with self._semaphore:
                start = time.perf_counter()
                try:
                    result = engine.read(image)
                    words = list(result)
                except Exception as error:
                    cause = str(error) if isinstance(error, InputError) else f"OCR failed: {error!r}"
                    raise InputError(self.spec.redact(cause)) from None
                seconds = time.perf_counter() - start
            words = to_page_coordinates(words, box, page.size) if box else words
            return words, seconds, getattr(result, "note", None)

        key = compute_digest(self._fingerprint, page_key)
        words, seconds, note = self.cache.get_or_compute("words", key, run_engine)
        if note:
            self._report_note(page_name, note)
        return deserialize_words(words), seconds

    def _report_note(self, page_name: str, note: str) -> None:
        with self._lock:
            if note not in self._reported_notes:
                self._reported_notes.add(note)
                logger.info(
                    "note: %s: %s Further such pages are not listed.", page_name, self.spec.redact(note)
                )


def deserialize_words(serialized: list) -> list[Word]:
    """Convert the cache's nested lists to `Word` tuples."""
    return [Word(text, tuple(box), confidence, line) for text, box, confidence, line in serialized]
