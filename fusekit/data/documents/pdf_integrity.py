"""Detects content that belongs to a PDF as a whole, and that no part of it could keep."""

from typing import BinaryIO

import pikepdf
from pikepdf import Dictionary, Name, Pdf, Stream

from fusekit.core.console import first_few
from fusekit.data.documents.pdf_objects import ObjectId, get_dictionaries, get_dictionary, get_list, iter_tree


def find_pdf_cut_loss(source: Pdf) -> str | None:
    """Describe what cutting `source` would lose, or return `None` if it would lose nothing."""
    root = source.Root
    annotations = [
        annotation for page in source.pages for annotation in get_dictionaries(page.obj, "/Annots")
    ]
    fields = iter_tree(
        [*get_dictionaries(root.get("/AcroForm"), "/Fields"), *annotations], "/Kids", "/Parent"
    )
    if "/DocMDP" in get_dictionary(root, "/Perms") or any(map(_is_signed, fields)):
        return "its digital signature"
    page_attachments = [get_dictionary(annotation, "/FS") for annotation in annotations]
    for node in [*annotations, *(page.obj for page in source.pages)]:
        page_attachments += get_dictionaries(node, "/AF")
    kept_ids = {stream_id for attachment in page_attachments for stream_id in _get_stream_ids(attachment)}
    attachments = get_dictionaries(root, "/AF")
    for node in iter_tree([get_dictionary(root.get("/Names"), "/EmbeddedFiles")], "/Kids"):
        attachments += get_dictionaries(node, "/Names")
    lost_attachments = [attachment for attachment in attachments if _get_stream_ids(attachment) - kept_ids]
    if names := sorted(
        {str(attachment.get("/UF", attachment.get("/F", "(unnamed)"))) for attachment in lost_attachments}
    ):
        return f"its attachment {first_few(names)}"
    if root.get("/NeedsRendering") and get_list(root.get("/AcroForm"), "/XFA"):
        return "its dynamic XFA form"
    return None


def read_cut_loss(stream: BinaryIO) -> str | None:
    """Apply `find_pdf_cut_loss` to a file. A PDF that qpdf rejects is reported when its parts are written."""
    try:
        with pikepdf.open(stream) as source:
            return find_pdf_cut_loss(source)
    except (pikepdf.PdfError, pikepdf.PasswordError):
        return None


def _is_signed(field: Dictionary) -> bool:
    value = field.get("/V")
    return isinstance(value, Dictionary) and (field.get("/FT") == Name.Sig or "/ByteRange" in value)


def _get_stream_ids(attachment: Dictionary) -> set[ObjectId]:
    return {value.objgen for value in get_dictionary(attachment, "/EF").values() if isinstance(value, Stream)}
