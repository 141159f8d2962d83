"""Input specifications, and the OCR engine and cache that all record loaders share."""

from collections.abc import Iterable
from typing import NamedTuple

from fusekit.core.config.schema import DocumentsSection
from fusekit.core.options import ComponentSpec
from fusekit.core.parallel import cores
from fusekit.core.records import File, Record
from fusekit.core.storage.cache import Cache
from fusekit.data.ocr import OcrRunner

IMAGE, TEXT, WORDS = "image", "text", "words"
OPENING = "text.opening"
"""The first characters of a page's text, for which OCR reads only the top region."""


def get_source_inputs(inputs: Iterable[str]) -> list[str]:
    """Return the record inputs from which `inputs` are derived."""
    return [TEXT if name == OPENING else name for name in inputs]


class InputSpec(NamedTuple):
    """The names of a branch's `inputs`, and the input type that its encoder `takes`."""

    inputs: tuple[str, ...]
    takes: str


PAGE_IMAGE, PAGE_TEXT, PAGE_OPENING = (
    InputSpec((IMAGE,), IMAGE),
    InputSpec((TEXT,), TEXT),
    InputSpec((OPENING,), TEXT),
)


class InputReader:
    """The state that all record loaders of a command or a loaded run share.

    Args:
        input_specs: The inputs that will be requested.
        ocr: The OCR engine, which starts when a page first needs it.
        settings: The `[documents]` section of the config.
        cache: Whether results are written to the cache.
        allow_remote: Whether the engine may send pages to another machine.
    """

    def __init__(
        self,
        input_specs: Iterable[InputSpec],
        ocr: ComponentSpec,
        settings: DocumentsSection | None = None,
        *,
        cache: bool = False,
        allow_remote: bool = False,
    ) -> None:
        self.input_specs = list(input_specs)
        self.settings = settings or DocumentsSection()
        self.cache = Cache(writable=cache)
        self.ocr = OcrRunner(ocr, self.cache, allow_remote)

    @property
    def reads_text(self) -> bool:
        """Whether the input `text` is the document's own text, as opposed to an independent column."""
        return self.settings.ocr is not False

    def may_ocr(self, spec: InputSpec) -> bool:
        """Return whether `spec` uses OCR for a document without supplied text."""
        is_text = spec == PAGE_OPENING or (spec.takes == TEXT and TEXT in spec.inputs)
        return spec.takes == WORDS or (self.reads_text and is_text)

    def will_ocr(self, records: Iterable[Record]) -> bool:
        """Return whether words must be extracted from the document of any of `records`."""
        input_types = {spec.takes for spec in self.input_specs if self.may_ocr(spec)}
        document_records = (record for record in records if isinstance(record.inputs.get(IMAGE), File))
        requires_words = (WORDS in input_types or TEXT not in record.inputs for record in document_records)
        return bool(input_types) and any(requires_words)

    def get_thread_count(self, records: Iterable[Record]) -> int:
        """Return the core count, or a remote engine's concurrency. Starts the engine if `records` need it."""
        if self.will_ocr(records) and (engine := self.ocr.start_engine()).remote:
            return max(cores(), engine.concurrency)
        return cores()
