"""One page of a record, whose inputs are computed lazily."""

from functools import reduce
from itertools import groupby
from typing import Any

from PIL.Image import Image

from fusekit.core.errors import InputError
from fusekit.core.records import Word
from fusekit.core.storage.cache import compute_digest
from fusekit.data import documents, ocr_regions
from fusekit.data.documents.limits import as_input_error
from fusekit.data.documents.pixels import RelativeBox, to_pixel_box
from fusekit.data.inputs import get_file_digest, get_file_key, get_input_file, get_input_text, normalize_text
from fusekit.data.ocr import deserialize_words
from fusekit.data.reader import IMAGE, PAGE_IMAGE, PAGE_OPENING, TEXT, WORDS, InputSpec
from fusekit.data.record_content import RecordContent

SUPPLIED, TEXT_LAYER = "supplied", "text layer"
OCR_PAGE_STEP, OCR_REGION_STEPS = "OCR", ("OCR of the top", "OCR")


class Page:
    """A page of the record's document or, if it has no document, of its supplied text.

    Attributes:
        page_count: The number of pages in the record.
        rotation: The anticlockwise degrees that made the page upright.
        is_blank: Whether both its image and its supplied text are empty.
        text_source: The origin of its text, or `None` until the text is requested.
        ocr_seconds: The OCR time by step name, for the regions that were read.
    """

    def __init__(self, loader: RecordContent, index: int) -> None:
        self.loader, self.record, self.reader, self.index = loader, loader.record, loader.reader, index
        self.text_source: str | None = None
        self.ocr_seconds: dict[str, float] = {}
        self._region_words: dict[int, list[Word]] = {}
        self._words: list[Word] | None = None
        self._text_layer: list[Word] | None = None
        self._text_images: list[RelativeBox] = []
        texts = loader.supplied_texts
        self.supplied_text = texts[index] if index < len(texts) else None
        has_text = bool(self.supplied_text and self.supplied_text.strip())
        if loader.file is None:
            self.page_count, self.rotation, self._is_image_blank = loader.count_pages(), 0, False
            self.is_blank = len(texts) > 1 and not has_text
            return
        self.cache_key = compute_digest(loader.file_key, index)
        metadata = self.reader.cache.get_or_compute("pages", self.cache_key, self._compute_metadata)
        self.page_count, self.rotation, self._is_image_blank = metadata
        self.is_blank = self._is_image_blank and not (has_text and len(texts) == self.page_count)
        if len(texts) == 1:
            self.supplied_text = texts[0]  # Text without page breaks applies to every page.
        if loader.requires_words and not self._is_image_blank:
            self._load_text_layer()  # Eagerly, while the document caches this page's rendering.

    def get_input(self, spec: InputSpec) -> Any:
        """Return the input for `spec` in the type that its encoder takes, or `None` if it is absent."""
        if spec.takes == IMAGE:
            return self._load_image(spec.inputs[0])
        if spec.takes == WORDS:
            return self.get_words() if self.loader.file else None
        if spec.takes == "file":
            file = get_input_file(self.record, spec.inputs[0])
            with as_input_error():
                return file and file.read()
        if spec == PAGE_OPENING:
            return self._get_opening()
        uses_page_text = self.reader.may_ocr(spec)
        cells = {
            name: self.get_text() if name == TEXT and uses_page_text else get_input_text(self.record, name)
            for name in spec.inputs
        }
        present_cells = [cell for cell in cells.values() if cell is not None]
        if not present_cells:
            return None
        return "\n".join(present_cells) if spec.takes == TEXT else cells

    def get_input_key(self, spec: InputSpec) -> str | None:
        """Return a content hash of the input for `spec` without decoding it, or `None` if it is absent."""
        if spec.takes not in (IMAGE, "file"):
            value = self.get_input(spec)
            return None if value is None else compute_digest(value)
        if spec == PAGE_IMAGE:
            return self.cache_key if self._has_image else None
        if (file := get_input_file(self.record, spec.inputs[0])) is None:
            return None
        return compute_digest(
            get_file_key(file) if spec.takes == IMAGE else get_file_digest(file), spec.takes
        )

    def needs_ocr(self, spec: InputSpec) -> bool:
        """Return whether `get_input(spec)` requires OCR results, cached or not."""
        requires_words = spec.takes == WORDS or (self.reader.may_ocr(spec) and self._lacks_text)
        is_layer_complete = self._text_layer is not None and not self._text_images
        has_content = self.loader.file is not None and not self._is_image_blank
        return requires_words and has_content and not is_layer_complete

    def get_text(self) -> str | None:
        """Return the page's supplied text if it has any, or else the text of `get_words`."""
        if self._lacks_text:
            return _join_words(self.get_words())
        if self.supplied_text is not None:
            self.text_source = SUPPLIED
        return self.supplied_text

    def get_words(self) -> list[Word]:
        """Return the words of a valid text layer and of its embedded images, or else those from OCR."""
        if self._words is None:
            self._words = _normalize_words(self._extract_words())
        return self._words

    def _get_opening(self) -> str | None:
        if self._text_layer is None and self.needs_ocr(PAGE_OPENING):
            # An empty top region is an absent input: it does not imply that the page has no text.
            return ocr_regions.get_opening(_join_words(_normalize_words(self._read_region(0)))) or None
        return (text := self.get_text()) and ocr_regions.get_opening(text)

    @property
    def _lacks_text(self) -> bool:
        """Whether text must be extracted. An empty `text` cell is an absent input, and is not extracted."""
        is_absent = TEXT in self.record.inputs and not self.loader.supplied_texts
        return self.supplied_text is None and self.loader.file is not None and not is_absent

    @property
    def _has_image(self) -> bool:
        """Whether the image is present. In a row with other inputs, a blank image is a placeholder."""
        return self.loader.file is not None and not (self._is_image_blank and self.loader.has_columns)

    def _compute_metadata(self) -> tuple[int, int, bool]:
        view = self.loader.get_view(self.index)
        return self.loader.count_pages(), view.rotation, view.is_blank

    def _load_text_layer(self) -> None:
        def extract_layer() -> tuple[list[Word] | None, list[RelativeBox]]:
            with self.loader.open_document() as document:
                words = document.read_text_layer(self.index, self.rotation)
                return words, document.find_text_images(self.index, self.rotation) if words else []

        words, self._text_images = self.reader.cache.get_or_compute("words", self.cache_key, extract_layer)
        self._text_layer = None if words is None else deserialize_words(words)

    def _extract_words(self) -> list[Word]:
        if self._is_image_blank:
            return []
        if not self.loader.requires_words:  # The supplied text ends before this page.
            self._load_text_layer()
        engine_name = self.reader.ocr.spec.kind
        if self._text_layer is not None:
            self.text_source = f"{TEXT_LAYER} and {engine_name}" if self._text_images else TEXT_LAYER
            image_words = map(self._read_text_image, self._text_images)
            return reduce(ocr_regions.merge_image_words, image_words, self._text_layer)
        self.text_source = engine_name
        if PAGE_OPENING in self.reader.input_specs:
            return ocr_regions.concatenate_words(self._read_region(0), self._read_region(1))
        words, self.ocr_seconds[OCR_PAGE_STEP] = self.reader.ocr.read_words(
            self.cache_key, self._display_name, lambda: (self._get_ocr_image(), None)
        )
        return words

    def _read_region(self, region_index: int) -> list[Word]:
        if region_index not in self._region_words:
            words, self.ocr_seconds[OCR_REGION_STEPS[region_index]] = self.reader.ocr.read_words(
                compute_digest(self.cache_key, ocr_regions.SPLIT_VERSION, region_index),
                self._display_name,
                lambda: (image := self._get_ocr_image(), ocr_regions.split_page(image)[region_index]),
            )
            self._region_words[region_index] = words
        return self._region_words[region_index]

    def _read_text_image(self, box: RelativeBox) -> list[Word]:
        words, _ = self.reader.ocr.read_words(
            compute_digest(self.cache_key, box),
            self._display_name,
            lambda: (image := self._get_ocr_image(), to_pixel_box(box, image.size)),
        )
        return words

    @property
    def _display_name(self) -> str:
        return f"{self.record.id}, page {self.index + 1}"

    def _get_ocr_image(self) -> Image:
        return self.loader.get_ocr_image(self.index, self.rotation)

    def _load_image(self, name: str) -> Image | None:
        if name == IMAGE:
            return self.loader.get_view(self.index).image if self._has_image else None
        if (file := get_input_file(self.record, name)) is None:
            return None
        with documents.Document(file) as document:
            if document.page_count > 1:
                raise InputError(
                    f'{name} has {document.page_count} pages, but only the input "image" may have several. '
                    "Rename its column to image, or split the file"
                )
            return document.render_view(0).image


def _normalize_words(words: list[Word]) -> list[Word]:
    return [word._replace(text=normalize_text(word.text)) for word in words]


def _join_words(words: list[Word]) -> str:
    lines = groupby(words, key=lambda word: word.line)
    return "\n".join(" ".join(word.text for word in line) for _, line in lines)
