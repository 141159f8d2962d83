"""The built-in decoders. Their readers, and so Pillow and PDFium, are imported when a file is opened."""

from importlib import metadata
from typing import BinaryIO

from fusekit.core.interfaces.decoders import Decoder, PageReader


class PdfDecoder(Decoder):
    """Renders PDF pages with PDFium, and uses their text layers where they are valid."""

    suffixes = (".pdf",)
    multipage = True

    def accepts(self, header: bytes, suffix: str) -> bool:
        # Mail and web clients prepend text to a PDF. An image's header has a zero byte before its metadata.
        return b"%PDF-" in header.partition(b"\0")[0]

    def open(self, stream: BinaryIO) -> PageReader:
        from fusekit.data.documents.pdf import PdfReader

        return PdfReader(stream)

    def version(self) -> str:
        return metadata.version("pypdfium2")


class _PillowDecoder(Decoder):
    def open(self, stream: BinaryIO) -> PageReader:
        from fusekit.data.documents.raster import RasterReader

        return RasterReader(stream)


class TiffDecoder(_PillowDecoder):
    """Decodes TIFF and BigTIFF files, including multi-page faxes, with Pillow."""

    suffixes = (".tif", ".tiff")
    signatures = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    multipage = True

    def version(self) -> str:
        return metadata.version("pillow")


class ImageDecoder(_PillowDecoder):
    """Decodes PNG, JPEG, WebP, BMP, GIF, JPEG 2000 and HEIC files with Pillow."""

    suffixes = (
        *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif"),
        *(".jp2", ".j2k", ".jpf", ".jpx", ".heic", ".heif"),
    )
    fallback = True

    def accepts(self, header: bytes, suffix: str) -> bool:
        return True  # Pillow identifies the format, and the reader reports an unknown one.

    def version(self) -> str:
        return f"{metadata.version('pillow')} {metadata.version('pillow-heif')}"
