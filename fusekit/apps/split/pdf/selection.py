"""Selects and copies the subgraph of a PDF's objects that belongs to a subset of its pages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pikepdf import Array, Dictionary, Name, Object, Pdf, Stream, String

from fusekit.data.documents.pdf_objects import (
    ObjectId,
    get_dictionaries,
    get_dictionary,
    get_list,
    get_object_id,
    iter_tree,
)

DOCUMENT_TYPES = (Name.Catalog, Name.Pages, Name.Page, Name.StructTreeRoot, Name.Thread, Name.Bead)
SHARED_KEYS = ("/Resources", "/PieceInfo", "/Metadata")
"""Entries of any object that may cover the whole document. They are visible only through an override."""


def _is_page_scoped(node: Dictionary) -> bool:
    """Detect pages, annotations, fields, structure elements and outline items, whose /Type is optional."""
    return (
        node.get("/Type") in DOCUMENT_TYPES
        or (isinstance(node.get("/Rect"), Array) and isinstance(node.get("/Subtype"), Name))
        or isinstance(node.get("/FT"), Name)
        or (isinstance(node.get("/T"), String) and any(key in node for key in ("/Kids", "/Parent", "/V")))
        or (isinstance(node.get("/S"), Name) and isinstance(node.get("/P"), Dictionary))
        or (isinstance(node.get("/Title"), String) and "/Parent" in node)
    )


def get_content_streams(page: Object) -> list[Any]:
    return [stream for stream in get_list(page, "/Contents") if isinstance(stream, Stream)]


class SourceIndex:
    """Lookup tables that are built once per PDF, so that a part's cost does not grow with the file.

    Attributes:
        page_scoped_ids: Objects that are page-scoped whatever their type, such as content streams.
        kids_by_owner: For each tree node, its (index, kid) pairs by owner. Filled by `find_kids`.
    """

    def __init__(self, source: Pdf) -> None:
        root = source.Root
        self.pages = [page.obj for page in source.pages]
        nodes = [*self.pages, *(stream for page in self.pages for stream in get_content_streams(page))]
        nodes += get_dictionaries(root.get("/OCProperties"), "/OCGs")
        nodes += [root.get("/AcroForm"), source.trailer.get("/Info")]
        self.page_scoped_ids = {get_object_id(node) for node in nodes} - {None}
        self.kids_by_owner: dict[ObjectId, dict[ObjectId | None, list[tuple[int, Any]]]] = {}
        self._destinations_by_name = get_dictionary(root, "/Dests")
        self._destinations_by_string: dict[bytes, Any] = {}
        for node in iter_tree([get_dictionary(root.get("/Names"), "/Dests")], "/Kids"):
            items = get_list(node, "/Names")
            for name, value in zip(items[::2], items[1::2], strict=False):
                if isinstance(name, String):
                    self._destinations_by_string[bytes(name)] = value

    def resolve_destination(self, destination: Any) -> list[Any] | None:
        """Return `destination` as a page object and its view parameters, or `None` if it is invalid."""
        if isinstance(destination, String):
            destination = self._destinations_by_string.get(bytes(destination))
        elif isinstance(destination, Name):
            destination = self._destinations_by_name.get(destination)
        if isinstance(destination, Dictionary):
            destination = destination.get("/D")
        if not (isinstance(destination, Array) and len(destination)):
            return None
        page, *parameters = list(destination)
        if isinstance(page, int) and 0 <= page < len(self.pages):  # Not standard, but viewers accept it.
            page = self.pages[page]
        return [page, *parameters] if get_object_id(page) else None


class ObjectSelection:
    """A filtered view of a PDF's object graph. A page-scoped object is invisible until it is included."""

    def __init__(self, source_index: SourceIndex) -> None:
        self._source_index = source_index
        self._included_ids: set[ObjectId] = set()
        self._overrides: dict[ObjectId, dict[str, Any]] = {}

    def include_object(self, node: Object) -> None:
        self._included_ids.add(node.objgen)

    def is_included(self, node: Any) -> bool:
        return get_object_id(node) in self._included_ids

    def find_kids(
        self, node: Object, key: str, get_owner: Callable[[Any], Any] = lambda kid: kid
    ) -> dict[int, Any]:
        """Return the items of `node[key]`, by index, whose owner is included or is no indirect object."""
        if (by_owner := self._source_index.kids_by_owner.get(node.objgen)) is None:
            by_owner = self._source_index.kids_by_owner[node.objgen] = defaultdict(list)
            for index, kid in enumerate(get_list(node, key)):
                by_owner[get_object_id(get_owner(kid))].append((index, kid))
        owner_ids = [None, *by_owner.keys() & self._included_ids]
        return dict(sorted(pair for owner_id in owner_ids for pair in by_owner.get(owner_id, ())))

    def override_entries(self, node: Object, entries: dict[str, Any]) -> None:
        """Replace entries of the indirect object `node` in the view. `None` removes an entry."""
        self._overrides.setdefault(node.objgen, {}).update(entries)

    def is_visible(self, value: Any) -> bool:
        if not isinstance(value, Dictionary | Stream) or self.is_included(value):
            return True
        if value.is_indirect and value.objgen in self._source_index.page_scoped_ids:
            return False
        if isinstance(value, Stream):
            return True
        if value.get("/S") == Name.GoTo:
            return self.resolve_destination(value.get("/D")) is not None
        return value.get("/S") != Name.Thread and not (value.is_indirect and _is_page_scoped(value))

    def resolve_destination(self, destination: Any) -> list[Any] | None:
        """Return the explicit form of `destination`, or `None` unless it is on an included page."""
        destination = self._source_index.resolve_destination(destination)
        return destination if destination and self.is_included(destination[0]) else None

    def get_entries(self, node: Object) -> dict[str, Any]:
        """Return the visible entries of a dictionary or stream."""
        entries: dict[str, Any] = {key: value for key, value in node.items() if key not in SHARED_KEYS}
        if entries.get("/S") == Name.GoTo:
            entries |= {"/D": self.resolve_destination(entries.get("/D")), "/SD": None}
        elif entries.get("/Subtype") == Name.Link:
            entries["/Dest"] = self.resolve_destination(entries.get("/Dest"))
        if node.is_indirect:
            entries |= self._overrides.get(node.objgen, {})
        return {key: value for key, value in entries.items() if value is not None and self.is_visible(value)}


class ObjectCopier:
    """Copies what is visible in `selection` into `target`. Stream data is copied still compressed."""

    def __init__(self, selection: ObjectSelection, target: Pdf) -> None:
        self._selection, self._target = selection, target
        self._copies: dict[ObjectId, Object] = {}
        self._pending: list[Object] = []

    def copy_graph(self, value: Any) -> Any:
        """Copy a PDF object, or a `dict` or `list` of them, with everything that it references."""
        result = self._copy_value(value)
        while self._pending:
            source = self._pending.pop()
            copy = self._copies[source.objgen]
            if isinstance(source, Array):
                copy.extend(self._copy_value(list(source)))
                continue
            for key, entry in self._selection.get_entries(source).items():
                if not (key == "/Length" and isinstance(source, Stream)):
                    copy[key] = self._copy_value(entry)
        return result

    def has_copied(self, source: Object) -> bool:
        return source.objgen in self._copies

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, Array | Dictionary | Stream) and value.is_indirect:
            if value.objgen not in self._copies:
                self._copies[value.objgen] = self._create_empty(value)
                self._pending.append(value)
            return self._copies[value.objgen]
        if isinstance(value, Array | list):
            return Array([self._copy_value(item) for item in value if self._selection.is_visible(item)])
        if isinstance(value, Dictionary | dict):
            copy = Dictionary()
            for key, entry in (
                value if isinstance(value, dict) else self._selection.get_entries(value)
            ).items():
                if entry is not None and self._selection.is_visible(entry):
                    copy[key] = self._copy_value(entry)
            return copy
        return Object.parse(value.unparse(True)) if isinstance(value, Object) else value

    def _create_empty(self, source: Object) -> Object:
        if isinstance(source, Stream):
            return self._target.make_stream(source.read_raw_bytes())
        return self._target.make_indirect(Array() if isinstance(source, Array) else Dictionary())
