"""The contract of a file format: a `Decoder` recognises a file and opens it as a `PageReader`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, ClassVar

from fusekit.core.interfaces.contracts import Component
from fusekit.core.records import Word

if TYPE_CHECKING:
    from PIL.Image import Image

HEADER_BYTES = 1024


@dataclass(frozen=True)
class SizeLimit:
    """The maximum size of a rendered page: its longer `side` and its `area`, in pixels."""

    side: int
    area: int

    def compute_scale(self, width: float, height: float) -> float:
        """Return the largest factor by which a page of `width` by `height` stays within the limit."""
        return min(self.side / max(width, height), math.sqrt(self.area / (width * height)))


class PageReader(ABC):
    """The pages of one open file. It is used by one thread at a time, in any page order."""

    page_count: int = 1
    """The number of pages, from 1 to 5,000."""

    @abstractmethod
    def render_page(self, index: int, limit: SizeLimit) -> "Image":
        """Return page `index`, counted from 0, as a PIL image of any mode.

        An image that exceeds `limit` is downscaled afterwards, so only vector formats need to use it.
        """

    def read_words(self, index: int) -> Sequence[Word] | None:
        """Return the text layer of page `index` in reading order, or `None` to have it read by OCR.

        Word boxes are fractions of the image that `render_page` returns.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release the reader's resources. The caller closes the stream."""


class Decoder(Component):
    """A file format. One instance, built with its default options, is shared by all threads.

    Listing a directory imports every decoder's module, so import heavy libraries inside `open`.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The extensions that are listed from a directory, in lower case and with the dot."""

    signatures: ClassVar[tuple[bytes, ...]] = ()
    """The byte prefixes that identify the format, whatever the file's extension."""

    multipage: ClassVar[bool] = False
    """Whether a file can have several pages."""

    fallback: ClassVar[bool] = False
    """Whether `accepts` is called only after every other decoder has declined."""

    def accepts(self, header: bytes, suffix: str) -> bool:
        """Return whether this decoder reads a file: by `signatures` if it has any, or else by `suffixes`.

        Args:
            header: The first 1,024 bytes of the file.
            suffix: Its extension in lower case, or `""` if it has no name.
        """
        return header.startswith(self.signatures) if self.signatures else suffix in self.suffixes

    @abstractmethod
    def open(self, stream: BinaryIO) -> PageReader:
        """Open a seekable `stream`, positioned at 0, without decoding its pages.

        An `InputError` from this method or from the reader is reported with its message, and any other
        exception as a damaged file.
        """
