"""Divides the memory under one variable among its holders.

The paths from a variable to the memory form a tree. A holder is the object at which they stop
having names that a reader would know, such as a list of losses. Two attributes of one object are
two holders, but two items of one list are not.
"""

import collections
import types
from collections.abc import Iterator
from typing import Any

from . import graphs, paths, references
from .references import ObjectKind

_DEEPEST = 24
_MOST_ATTRIBUTES = 8
_MOST_KEYS = 4

#: The references from the variable to the holder, and words to follow the holder's name.
Branch = tuple[list[object], str]


def divide(value: object, children: graphs.Edges) -> Iterator[Branch]:
    """Each chain's last object holds all below it, except what a longer chain leads to."""
    chains: list[list[object]] = [[value]]
    for chain in chains:
        holder = chain[-1]
        below = children.get(id(holder), ())
        kind = references.kind_of(type(holder))
        is_namespace = len(chain) > 1 and paths.is_namespace(holder, chain[-2])
        if kind is ObjectKind.NODE or (kind is ObjectKind.TENSOR and any(map(_is_node, below))):
            yield chain, paths.GRAPH
        elif len(chain) >= _DEEPEST or not _have_names(holder, below, is_namespace):
            is_container = issubclass(type(holder), _CONTAINERS) and not is_namespace
            yield chain, paths.ITEMS if is_container else ""
        else:
            yield chain, ""
            chains += [[*chain, each] for each in below]


_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


def _is_node(thing: object) -> bool:
    return references.kind_of(type(thing)) is ObjectKind.NODE


def _have_names(holder: Any, below: Any, is_namespace: bool) -> bool:
    if len(below) <= 1:
        return True
    cls = type(holder)
    is_closure = cls is tuple and type(below[0]) is types.CellType
    if is_namespace or is_closure or not issubclass(cls, _CONTAINERS):
        return len(below) <= _MOST_ATTRIBUTES
    if not issubclass(cls, dict) or len(below) > _MOST_KEYS:
        return False
    keys = [paths.names_of(each, holder) for each in below]
    return all(names and not any(map(str.isdigit, names[0])) for names in keys)
