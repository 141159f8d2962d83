"""The internal interface of readers with a text layer, and its adapter for plugins' readers."""

from abc import abstractmethod

from PIL import Image

from fusekit.core.interfaces.decoders import PageReader, SizeLimit
from fusekit.core.records import Word
from fusekit.data.documents import limits
from fusekit.data.documents.orientation import Orientation
from fusekit.data.documents.pixels import (
    RelativeBox,
    drop_unused_color,
    fit_to_limit,
    normalize_image,
    set_dpi,
)


class TextLayerReader(PageReader):
    """A reader whose text layer is validated against `image`, a legible rendering of the page."""

    @abstractmethod
    def get_text_rotation(self, index: int, image: Image.Image, detected: Orientation | None) -> int | None:
        """Return the text layer's rotation if it overrides `detected`, which is `None` for a blank image."""

    @abstractmethod
    def read_valid_words(self, index: int, image: Image.Image, rotation: int) -> list[Word] | None:
        """Return the text layer if it can replace OCR of the page at `rotation`."""

    def find_text_images(self, index: int, image: Image.Image) -> list[RelativeBox]:
        """Return the boxes of embedded images whose text is missing from the text layer."""
        return []


class PluginReader(TextLayerReader):
    """Adapts a plugin's reader: enforces the limits, normalises its images and trusts its text layer."""

    def __init__(self, reader: PageReader) -> None:
        self._reader = reader
        self.page_count = reader.page_count
        limits.check_page_count(self.page_count)
        if self.page_count < 1:
            raise ValueError("it has no pages")

    def render_page(self, index: int, limit: SizeLimit) -> Image.Image:
        source = self._reader.render_page(index, limit)
        limits.check_pixel_count(source.size)
        # The copy outlives the stream, and leaves an image that the plugin retains unmodified.
        page = drop_unused_color(fit_to_limit(normalize_image(source), limit)).copy()
        set_dpi(page, source.info.get("dpi", (0, 0))[0] * page.width / source.width)
        return page

    def get_text_rotation(self, index: int, image: Image.Image, detected: Orientation | None) -> int | None:
        return 0 if detected is None and self._reader.read_words(index) else None

    def read_valid_words(self, index: int, image: Image.Image, rotation: int) -> list[Word] | None:
        words = self._reader.read_words(index)
        return None if words is None else list(words)
