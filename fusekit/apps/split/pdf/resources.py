"""Reduces every resource dictionary to the entries that the selected pages' content streams name.

qpdf's own pruning covers only fonts and XObjects, and skips appearances, patterns and Type 3 fonts.
"""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pikepdf
from pikepdf import Array, Dictionary, Name, Object, Pdf, Stream, String

from fusekit.apps.split.pdf.selection import ObjectSelection, get_content_streams
from fusekit.data.documents.pdf_objects import ObjectId, get_dictionary, get_list

RESOURCE_CATEGORIES = {
    "Do": "/XObject",
    "Tf": "/Font",
    "gs": "/ExtGState",
    "sh": "/Shading",
    "cs": "/ColorSpace",
    "CS": "/ColorSpace",
    "scn": "/Pattern",
    "SCN": "/Pattern",
    "BDC": "/Properties",
    "DP": "/Properties",
}
TEXT_OPERATORS = ("Tj", "TJ", "'", '"')
PARSED_OPERATORS = " ".join([*RESOURCE_CATEGORIES, *TEXT_OPERATORS, "q Q BI ID EI"])
DEFAULT_COLOR_SPACES = (Name.DefaultGray, Name.DefaultRGB, Name.DefaultCMYK)


class ResourceScope(NamedTuple):
    """A resource dictionary, and the subset of it that is used so far."""

    available: Dictionary
    used: Dictionary


class ContentContext(NamedTuple):
    """The state that a content stream inherits.

    Attributes:
        scope_ids: Owners of resource dictionaries, innermost first. Viewers fall back on the outer ones.
        font_id: The current font, if it is a Type 3 font.
    """

    scope_ids: tuple[ObjectId, ...]
    font_id: ObjectId | None = None


class ResourcePruner:
    """Walks the objects that pages use, and overrides their /Resources and /CharProcs in `selection`.

    Attributes:
        structure_keys: The keys into the structure tree's /ParentTree that were reached.
        form_resources: The used subset of the interactive form's default resources.
    """

    def __init__(self, source: Pdf, selection: ObjectSelection) -> None:
        self._source, self._selection = source, selection
        self.structure_keys: set[int] = set()
        self.form_resources = Dictionary()
        self._form, self._form_id = get_dictionary(source.Root, "/AcroForm"), source.Root.objgen
        self._scopes = {self._form_id: ResourceScope(get_dictionary(self._form, "/DR"), self.form_resources)}
        self._glyph_names: dict[ObjectId, dict[int, Name]] = {}
        self._used_glyphs: dict[ObjectId, Dictionary] = {}
        self._visited: set[tuple[ObjectId, ContentContext]] = set()
        self._pending: list[tuple[Any, ContentContext]] = []

    def prune_page(self, page: Object) -> None:
        context = self._enter_scope(page, ContentContext((self._form_id,)))
        self._scan_content(page, context)
        self._visit_entries(page, context)
        self._scan_default_appearance(self._form)
        while self._pending:
            self._visit_object(*self._pending.pop())

    def _visit_object(self, value: Any, context: ContentContext) -> None:
        if isinstance(value, list):
            self._pending += [(item, context) for item in value]
        if not (isinstance(value, Array | Dictionary | Stream) and self._selection.is_visible(value)):
            return
        if value.is_indirect:
            if (value.objgen, context) in self._visited:
                return
            self._visited.add((value.objgen, context))
        if isinstance(value, Array):
            self._pending.append((list(value), context))
            return
        if value.get("/Type") == Name.Page:
            return
        if value.get("/Subtype") == Name.Type3 and value.is_indirect:
            self._register_type3_font(value)
        elif _is_content_stream(value):
            context = self._enter_scope(value, context)
            self._scan_content(value, context)
        self._mark_layers_used(value.get("/OC"))
        self._scan_default_appearance(value)
        self._mark_color_spaces_used(value, context)
        self._visit_entries(value, context)

    def _visit_entries(self, node: Object, context: ContentContext) -> None:
        for key, value in self._selection.get_entries(node).items():
            if key in ("/StructParent", "/StructParents") and isinstance(value, int):
                self.structure_keys.add(value)
            elif key not in ("/Resources", "/CharProcs"):
                self._pending.append((value, context))

    def _enter_scope(self, owner: Object, context: ContentContext) -> ContentContext:
        if "/Resources" not in owner:
            return context
        if owner.objgen not in self._scopes:
            self._scopes[owner.objgen] = scope = ResourceScope(
                get_dictionary(owner, "/Resources"), Dictionary()
            )
            self._selection.override_entries(owner, {"/Resources": scope.used})
            for name in DEFAULT_COLOR_SPACES:
                self._mark_resource_used("/ColorSpace", name, ContentContext((owner.objgen,)))
        # Viewers fall back on the parent's and the page's resources. Keeping no more bounds the contexts.
        outer_ids = (*context.scope_ids[:1], *context.scope_ids[-2:])
        return context._replace(scope_ids=tuple(dict.fromkeys((owner.objgen, *outer_ids))))

    def _mark_resource_used(self, category: str, name: Any, context: ContentContext) -> Any:
        """Mark the resource `name` as used in the innermost scope that defines it, and return it."""
        for scope_id in context.scope_ids if isinstance(name, Name) else ():
            scope = self._scopes[scope_id]
            available = get_dictionary(scope.available, category)
            if (resource := available.get(name)) is None:
                continue
            if isinstance(resource, Dictionary) and not resource.is_indirect and category == "/Font":
                resource = available[name] = self._source.make_indirect(resource)
            if isinstance(resource, Stream):  # It may also be another page's content stream.
                self._selection.include_object(resource)
            self._mark_layers_used(resource)
            if category not in scope.used:
                scope.used[category] = Dictionary()
            scope.used[category][name] = resource
            self._pending.append((resource, context))
            return resource
        return None

    def _mark_layers_used(self, value: Any) -> None:
        """Include the optional content groups in a group, a membership dictionary or its expression."""
        if isinstance(value, Array):
            for item in value:
                self._mark_layers_used(item)
        elif isinstance(value, Dictionary):
            if value.is_indirect and value.get("/Type") == Name.OCG:
                self._selection.include_object(value)
            self._mark_layers_used(value.get("/OCGs"))
            self._mark_layers_used(value.get("/VE"))

    def _mark_color_spaces_used(self, image: Object, context: ContentContext) -> None:
        for name in get_list(image, "/ColorSpace"):
            self._mark_resource_used("/ColorSpace", name, context)

    def _scan_default_appearance(self, node: Object) -> None:
        """Keep the font with which a viewer redraws an edited field."""
        if isinstance(appearance := node.get("/DA"), String):
            for token in bytes(appearance).replace(b"/", b" /").split():
                if token.startswith(b"/"):
                    self._mark_resource_used("/Font", Object.parse(token), ContentContext((self._form_id,)))

    def _scan_content(self, content: Object, context: ContentContext) -> None:
        saved_contexts = []
        for operator, operands in _parse_instructions(content, self._source):
            if operator == "q":
                saved_contexts.append(context)
            elif operator == "Q":
                context = saved_contexts.pop() if saved_contexts else context
            elif not operands:
                continue
            elif operator in TEXT_OPERATORS:
                self._mark_glyphs_used(operands[-1], context)
            elif operator in RESOURCE_CATEGORIES:
                name = operands[-2:][0] if operator == "Tf" else operands[-1]
                resource = self._mark_resource_used(RESOURCE_CATEGORIES[operator], name, context)
                fonts = [resource] if operator == "Tf" else get_list(resource, "/Font")
                if fonts:
                    is_type3 = isinstance(fonts[0], Dictionary) and fonts[0].get("/Subtype") == Name.Type3
                    context = context._replace(font_id=fonts[0].objgen if is_type3 else None)
            elif isinstance(operands[0], pikepdf.PdfInlineImage):
                self._mark_color_spaces_used(operands[0].obj, context)

    def _register_type3_font(self, font: Object) -> None:
        if font.objgen in self._used_glyphs:
            return
        glyph_names, code = {}, 0
        for item in get_list(font.get("/Encoding"), "/Differences"):
            if isinstance(item, int):
                code = item
            elif isinstance(item, Name):
                glyph_names[code], code = item, code + 1
        self._glyph_names[font.objgen], self._used_glyphs[font.objgen] = glyph_names, Dictionary()
        self._selection.override_entries(font, {"/CharProcs": self._used_glyphs[font.objgen]})
        self._enter_scope(font, ContentContext(()))

    def _mark_glyphs_used(self, text: Any, context: ContentContext) -> None:
        """Keep the Type 3 glyphs that `text` shows. A glyph is a content stream, and may draw anything."""
        if context.font_id is None:
            return
        font = self._source.get_object(context.font_id)
        self._register_type3_font(font)
        strings = text if isinstance(text, Array) else [text]
        codes = {code for string in strings if isinstance(string, String) for code in bytes(string)}
        glyph_names, glyphs = self._glyph_names[font.objgen], get_dictionary(font, "/CharProcs")
        names: list[Any] = [glyph_names[code] for code in codes if code in glyph_names]
        if len(names) < len(codes):  # The base encoding may map to any glyph that /Differences omits.
            names += [name for name in glyphs if name not in glyph_names.values()]
        context = self._enter_scope(font, ContentContext(context.scope_ids))
        for name in names:
            if isinstance(glyph := glyphs.get(name), Stream) and (glyph.objgen, context) not in self._visited:
                self._visited.add((glyph.objgen, context))
                self._scan_content(glyph, context)
            if glyph is not None:
                self._used_glyphs[font.objgen][name] = glyph


def _is_content_stream(value: Object) -> bool:
    """Detect form XObjects, tiling patterns and appearances. The last often lack their /Subtype."""
    if not isinstance(value, Stream) or "/ShadingType" in value or value.get("/Subtype") == Name.Image:
        return False
    return value.get("/Subtype") == Name.Form or "/BBox" in value or "/Resources" in value


def _parse_instructions(content: Object, source: Pdf) -> Iterator[tuple[str, list[Any]]]:
    with warnings.catch_warnings(action="ignore"):  # Trailing operands, which viewers ignore too.
        try:
            instructions = pikepdf.parse_content_stream(content, PARSED_OPERATORS)
        except pikepdf.PdfError:
            streams = [content] if isinstance(content, Stream) else get_content_streams(content)
            recovered = source.make_stream(b"\n".join(map(_recover_content, streams)))
            instructions = pikepdf.parse_content_stream(recovered, PARSED_OPERATORS)
    return ((str(instruction.operator), list(instruction.operands)) for instruction in instructions)


def _recover_content(stream: Object) -> bytes:
    """Decode a content stream as viewers do: up to its first corrupt byte, or else as uncompressed data."""
    try:
        return stream.read_bytes()
    except pikepdf.PdfError:
        if get_list(stream, "/Filter") != [Name.FlateDecode] or "/DecodeParms" in stream:
            raise  # Its resources are unknown, and keeping all of them could disclose other pages.
    data, decompressor, content = stream.read_raw_bytes(), zlib.decompressobj(), bytearray()
    with suppress(zlib.error):
        for offset in range(len(data)):
            content += decompressor.decompress(data[offset : offset + 1])
    return bytes(content) or data
