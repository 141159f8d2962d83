"""Writes some pages of a PDF as a new PDF that holds only the objects that those pages use."""

import io
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, BinaryIO

import pikepdf
from pikepdf import Dictionary, Name

from fusekit.apps.split.pdf import trees
from fusekit.apps.split.pdf.metadata import SharedMetadata
from fusekit.apps.split.pdf.navigation import Bookmarks, PageLabels
from fusekit.apps.split.pdf.resources import ResourcePruner
from fusekit.apps.split.pdf.selection import ObjectCopier, ObjectSelection, SourceIndex, get_content_streams
from fusekit.data.documents.pdf_integrity import find_pdf_cut_loss
from fusekit.data.documents.pdf_objects import get_dictionaries, get_dictionary

PAGE_KEYS = {
    *("/Type", "/MediaBox", "/CropBox", "/BleedBox", "/TrimBox", "/ArtBox", "/Rotate", "/UserUnit"),
    *("/Contents", "/Resources", "/Group", "/Annots", "/Tabs", "/AA", "/AF", "/StructParents"),
    *("/OutputIntents", "/BoxColorInfo", "/VP", "/Trans", "/Dur"),
}
"""Any other entry of a page, such as a thumbnail, article beads or private data, may cover other pages."""
CATALOG_KEYS = ("/OutputIntents", "/Lang", "/PageLayout")


class PageExtractor:
    """Parses a PDF once, for any number of parts. The caller keeps `stream` open until `close`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.source = pikepdf.open(stream, inherit_page_attributes=True)
        self._index = SourceIndex(self.source)
        self.pages = self._index.pages
        self._bookmarks, self._labels = Bookmarks(self.source, self._index), PageLabels(self.source)
        self._metadata = SharedMetadata(self.source)

    @cached_property
    def cut_loss(self) -> str | None:
        return find_pdf_cut_loss(self.source)

    def close(self) -> None:
        self.source.close()

    def write_pages(self, indices: Sequence[int], output: BinaryIO) -> None:
        """Write the pages at the 0-based `indices`, with the source's encryption and conformance."""
        pages = [self.pages[index] for index in indices]
        selection = ObjectSelection(self._index)
        catalog = self._select_objects(pages, selection)
        catalog["/PageLabels"] = self._labels.select_labels(indices)
        is_encrypted = self.source.is_encrypted
        with pikepdf.open(io.BytesIO(self._encrypted_template)) if is_encrypted else pikepdf.new() as part:
            copier = ObjectCopier(selection, part)
            for page in copier.copy_graph(pages):
                part.pages.append(pikepdf.Page(page))
            attachments = [
                item for item in get_dictionaries(self.source.Root, "/AF") if copier.has_copied(item)
            ]
            for key, value in copier.copy_graph(catalog | {"/AF": attachments or None}).items():
                part.Root[key] = value
            if bookmarks := self._bookmarks.copy_items(pages, copier):
                with part.open_outline() as outline:
                    outline.root.extend(bookmarks)
            self._metadata.write_metadata(part, indices)
            # Widgets without /AcroForm are copied as the source has them.
            with warnings.catch_warnings(action="ignore", category=pikepdf.PageCopyWarning):
                part.save(
                    output,
                    min_version=(self.source.pdf_version, self.source.extension_level),
                    compress_streams=False,
                    fix_metadata_version=False,
                    encryption=is_encrypted,
                    deterministic_id=not is_encrypted,
                )

    def _select_objects(self, pages: list[Dictionary], selection: ObjectSelection) -> dict[str, Any]:
        """Add what `pages` use to `selection`, and return the entries of the part's catalog."""
        root, widgets = self.source.Root, []
        for page in pages:
            annotations = [
                annotation if annotation.is_indirect else self.source.make_indirect(annotation)
                for annotation in get_dictionaries(page, "/Annots")
            ]
            for node in [page, *get_content_streams(page), *annotations]:
                selection.include_object(node)
            for annotation in annotations:
                if annotation.get("/Subtype") == Name.Widget:
                    widgets.append(annotation)
                elif not selection.is_included(annotation.get("/Parent")):  # A pop-up's annotation.
                    selection.override_entries(annotation, {"/Parent": None})
            selection.override_entries(
                page, dict.fromkeys(page.keys() - PAGE_KEYS) | {"/Annots": annotations or None}
            )
        fields = trees.select_fields(widgets, selection)
        pruner = ResourcePruner(self.source, selection)
        for page in pages:
            pruner.prune_page(page)
        catalog: dict[str, Any] = {key: root.get(key) for key in CATALOG_KEYS}
        preferences = selection.get_entries(get_dictionary(root, "/ViewerPreferences"))
        preferences.pop("/PrintPageRange", None)
        catalog["/ViewerPreferences"] = preferences or None
        catalog["/OCProperties"] = trees.select_layers(self.source, selection)
        if (structure := trees.select_structure(self.source, pruner.structure_keys, selection)) is not None:
            catalog |= {"/StructTreeRoot": structure, "/MarkInfo": root.get("/MarkInfo")}
        if "/AcroForm" in root and (fields or len(pruner.form_resources)):
            form = get_dictionary(root, "/AcroForm")
            catalog["/AcroForm"] = {key: form.get(key) for key in ("/DA", "/Q", "/NeedAppearances", "/CO")}
            catalog["/AcroForm"] |= {"/Fields": fields, "/DR": pruner.form_resources}
        return catalog

    @cached_property
    def _encrypted_template(self) -> bytes:
        """The source without any content. qpdf keeps an unknown owner password only within one file."""
        template = io.BytesIO()
        with pikepdf.open(self._stream) as pdf:
            del pdf.pages[:]
            for key in pdf.trailer.keys() - {"/Root", "/Encrypt", "/ID", "/Size"}:
                del pdf.trailer[key]
            for key in pdf.Root.keys() - {"/Type", "/Pages"}:
                del pdf.Root[key]
            for key in pdf.Root.Pages.keys() - {"/Type", "/Kids", "/Count"}:
                del pdf.Root.Pages[key]
            pdf.save(template, encryption=True, object_stream_mode=pikepdf.ObjectStreamMode.disable)
        return template.getvalue()
