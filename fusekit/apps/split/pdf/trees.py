"""Reduces the trees that span a whole PDF to their nodes for the selected pages."""

from functools import partial
from itertools import islice, takewhile
from typing import Any

from pikepdf import Array, Dictionary, Name, NumberTree, Pdf, String

from fusekit.apps.split.pdf.selection import ObjectSelection
from fusekit.data.documents.pdf_objects import (
    ObjectId,
    count_items,
    get_dictionaries,
    get_dictionary,
    get_list,
    iter_ancestors,
)

FIELD_IDENTITY_KEYS = {"/T", "/Parent", "/Kids", "/AA"}
ELEMENT_DESCRIPTION_KEYS = ("/T", "/Alt", "/ActualText", "/E", "/A", "/C", "/ID", "/AF")


def select_fields(widgets: list[Dictionary], selection: ObjectSelection) -> list[Dictionary]:
    """Include the ancestors of `widgets`, with only the entries that they inherit. Return the root fields."""
    fields: dict[ObjectId, Dictionary] = {}
    roots: dict[ObjectId, Dictionary] = {}
    inherited_keys: dict[ObjectId, set[str]] = {}
    for widget in widgets:
        defined_keys: set[str] = set()
        ancestors = [widget, *takewhile(_is_parent_field, islice(iter_ancestors(widget, "/Parent"), 1, None))]
        selection.override_entries(ancestors[-1], {"/Parent": None})
        for field in ancestors:
            selection.include_object(field)
            fields[field.objgen] = field
            inherited_keys.setdefault(field.objgen, set()).update(field.keys() - defined_keys)
            defined_keys |= field.keys()
        roots[ancestors[-1].objgen] = ancestors[-1]
    for field_id, field in fields.items():
        if kid_count := count_items(field, "/Kids"):
            kids = selection.find_kids(field, "/Kids")
            selected_kids = {index: kid for index, kid in kids.items() if selection.is_included(kid)}
            unused_keys = field.keys() - inherited_keys[field_id] - FIELD_IDENTITY_KEYS
            selection.override_entries(
                field, {**dict.fromkeys(unused_keys), "/Kids": list(selected_kids.values())}
            )
            if len(selected_kids) < kid_count:
                _select_button_states(field, selected_kids, selection)
    return list(roots.values())


def _is_parent_field(node: Dictionary) -> bool:
    """Return whether `node` is a form field. After a PDFium merge, /Parent may reference any object."""
    if "/Kids" in node:
        return node.get("/Type") != Name.Pages
    return "/T" in node and "/Subtype" not in node


def _select_button_states(
    field: Dictionary, selected_kids: dict[int, Dictionary], selection: ObjectSelection
) -> None:
    """Remove from the radio group `field` the values that name buttons outside `selected_kids`."""
    if not any(node.get("/FT") == Name.Btn for node in iter_ancestors(field, "/Parent")):
        return
    states = [get_dictionary(kid.get("/AP"), "/N") for kid in selected_kids.values()]
    for key in ("/V", "/DV"):
        if isinstance(value := field.get(key), Name) and not any(value in state for state in states):
            selection.override_entries(field, {key: Name.Off})
    if options := get_list(field, "/Opt"):
        selection.override_entries(
            field, {"/Opt": [options[index] for index in selected_kids if index < len(options)]}
        )


def select_structure(source: Pdf, structure_keys: set[int], selection: ObjectSelection) -> Dictionary | None:
    """Include the structure elements of the content with `structure_keys`. Return the root, if tagged."""
    root = get_dictionary(source.Root, "/StructTreeRoot")
    if not (root.is_indirect and isinstance(root.get("/ParentTree"), Dictionary)):
        return None
    if not root.ParentTree.is_indirect:  # `NumberTree` requires an indirect object.
        root.ParentTree = source.make_indirect(root.ParentTree)
    parent_tree = NumberTree(root.ParentTree)
    parents = {key: parent_tree[key] for key in sorted(structure_keys) if key in parent_tree}
    elements: dict[ObjectId, Dictionary] = {root.objgen: root}
    for parent in parents.values():
        for leaf in parent if isinstance(parent, Array) else [parent]:
            elements |= {element.objgen: element for element in iter_ancestors(leaf, "/P")}
    for element in elements.values():
        selection.include_object(element)
    for element in elements.values():
        kids = selection.find_kids(element, "/K", partial(_get_kid_owner, element)).values()
        selected_kids = [kid for kid in kids if _is_selected_kid(kid, element, selection)]
        # An element without content, such as an empty table cell, is in no page's parent array.
        empty_kids = [kid for kid in kids if _is_empty_element(kid) and not selection.is_included(kid)]
        if len(selected_kids) + len(empty_kids) == count_items(element, "/K"):
            for kid in empty_kids:
                selection.include_object(kid)
            continue
        selection.override_entries(element, {"/K": selected_kids})
        for ancestor in iter_ancestors(element, "/P"):  # Their descriptions cover other pages too.
            selection.override_entries(ancestor, dict.fromkeys(ELEMENT_DESCRIPTION_KEYS))
    entries = [selection.get_entries(element) for element in elements.values()]
    class_names = {str(name) for element in elements.values() for name in get_list(element, "/C")}
    elements_by_id = {
        bytes(element_entries["/ID"]): element
        for element_entries, element in zip(entries, elements.values(), strict=True)
        if isinstance(element_entries.get("/ID"), String)
    }
    names = [item for name in sorted(elements_by_id) for item in (String(name), elements_by_id[name])]
    class_map = get_dictionary(root, "/ClassMap")
    selection.override_entries(
        root,
        {
            "/ParentTree": {"/Nums": [item for pair in parents.items() for item in pair]},
            "/IDTree": {"/Names": names} if names else None,
            "/ClassMap": {name: value for name, value in class_map.items() if name in class_names} or None,
        },
    )
    return root


def _get_kid_owner(element: Dictionary, kid: Any) -> Any:
    """Return what a part must include to keep `kid`: the kid itself if it has content, or else its page."""
    if not isinstance(kid, Dictionary):
        return element.get("/Pg")
    if "/S" not in kid:
        return kid.get("/Pg", element.get("/Pg"))
    return kid if count_items(kid, "/K") else kid.get("/Pg")


def _is_selected_kid(kid: Any, element: Dictionary, selection: ObjectSelection) -> bool:
    if not isinstance(kid, Dictionary):
        return selection.is_included(element.get("/Pg"))
    return selection.is_included(kid) if "/S" in kid else selection.is_visible(kid.get("/Obj"))


def _is_empty_element(kid: Any) -> bool:
    return isinstance(kid, Dictionary) and kid.is_indirect and "/S" in kid and not count_items(kid, "/K")


def select_layers(source: Pdf, selection: ObjectSelection) -> dict[str, Any] | None:
    """Return /OCProperties for the included optional content groups, each in its default state."""
    properties = get_dictionary(source.Root, "/OCProperties")
    layers = [layer for layer in get_dictionaries(properties, "/OCGs") if selection.is_included(layer)]
    default = get_dictionary(properties, "/D")
    keys = ("/BaseState", "/ON", "/OFF", "/Intent", "/AS", "/ListMode", "/RBGroups", "/Locked")
    # The stack's /Order has headings, which may name other documents.
    configuration = {key: default.get(key) for key in keys} | {"/Name": "Default", "/Order": layers}
    return {"/OCGs": layers, "/D": configuration} if layers else None
