"""Checks whether a file can be cut into parts without losing content."""

from importlib.util import find_spec

from fusekit.core.interfaces.decoders import HEADER_BYTES
from fusekit.core.records import File
from fusekit.data.documents.decoders import select_decoder
from fusekit.data.documents.limits import as_input_error, open_stream


def find_cut_loss(file: File) -> str | None:
    """Describe what the parts of `file` would lose, such as "its digital signature", or return `None`."""
    with as_input_error(), open_stream(file) as stream:
        header = stream.read(HEADER_BYTES)
        if not select_decoder(header, file.suffix).is_builtin:
            return "its format (only PDF and TIFF can be cut)"
        # A prediction-only install lacks pikepdf: it reports page ranges, and cuts no PDF.
        if b"%PDF-" not in header or find_spec("pikepdf") is None:
            return None
        from fusekit.data.documents.pdf_integrity import read_cut_loss

        return read_cut_loss(stream)
