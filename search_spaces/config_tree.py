"""Traversal of a config as a tree, whose inner nodes are dicts, lists and tuples."""

from collections.abc import Callable, Iterator
from typing import Any


class Placeholder:
    """The base class of the leaves that stand for a value that has not been filled in."""


def get_children(node: Any) -> list[tuple[Any, Any]] | None:
    """Return the (key or index, child) pairs of `node`, or None if it is a leaf."""
    if type(node) in (list, tuple):
        return list(enumerate(node))
    return list(node.items()) if isinstance(node, dict) else None


def map_children(node: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Return a copy of the inner node `node` with each child replaced by `convert(key, child)`."""
    converted = {key: convert(key, child) for key, child in get_children(node) or []}
    return converted if isinstance(node, dict) else type(node)(converted.values())


def has_placeholders(node: Any) -> bool:
    """Return whether `node` is or contains a `Placeholder`."""
    if isinstance(node, Placeholder):
        return True
    return any(has_placeholders(child) for _, child in get_children(node) or [])


def iterate_strings(node: Any) -> Iterator[str]:
    """Yield the leaves of `node` that are strings."""
    if isinstance(node, str):
        yield node
    for _, child in get_children(node) or []:
        yield from iterate_strings(child)


def join_name(parent_name: str, key: Any) -> str:
    """Return the flattened name, such as "optimizer/lr", of the child `key` of the node `parent_name`."""
    return f"{parent_name}/{key}" if parent_name else str(key)
