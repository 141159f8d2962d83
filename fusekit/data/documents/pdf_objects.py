"""Accessors for pikepdf objects that tolerate missing keys, wrong types and cycles."""

from collections.abc import Iterator
from typing import Any

from pikepdf import Array, Dictionary, Name, Object, Stream

ObjectId = tuple[int, int]


def get_object_id(value: Any) -> ObjectId | None:
    return value.objgen if isinstance(value, Object) and value.is_indirect else None


def get_dictionary(node: Any, key: str | Name) -> Dictionary:
    """Return `node[key]`, or an empty dictionary if it is missing or has another type."""
    value = node.get(key) if isinstance(node, Dictionary | Stream) else None
    return value if isinstance(value, Dictionary) else Dictionary()


def get_list(node: Any, key: str) -> list[Any]:
    """Return `node[key]` as a list. PDF allows a single value instead of most arrays."""
    value = node.get(key) if isinstance(node, Dictionary | Stream) else None
    if value is None:
        return []
    return list(value) if isinstance(value, Array) else [value]


def count_items(node: Object, key: str) -> int:
    """Return `len(get_list(node, key))` in constant time."""
    value = node.get(key)
    return len(value) if isinstance(value, Array) else int(value is not None)


def get_dictionaries(node: Any, key: str) -> list[Dictionary]:
    return [value for value in get_list(node, key) if isinstance(value, Dictionary)]


def iter_ancestors(node: Any, parent_key: str) -> Iterator[Dictionary]:
    """Yield `node` and its ancestors, stopping at a cycle."""
    visited = set()
    while isinstance(node, Dictionary) and node.is_indirect and node.objgen not in visited:
        visited.add(node.objgen)
        yield node
        node = node.get(parent_key)


def iter_tree(nodes: list[Dictionary], *link_keys: str) -> Iterator[Dictionary]:
    """Yield `nodes` and every dictionary that is reachable from them through `link_keys`."""
    visited = set()
    while nodes:
        node = nodes.pop()
        if not node.is_indirect or node.objgen not in visited:
            visited.add(node.objgen)
            yield node
            nodes += [linked for key in link_keys for linked in get_dictionaries(node, key)]
