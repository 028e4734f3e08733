"""Decides whose a reference cycle is, and when the collector may run.

A cycle in the user's code is a leak that they can mend. One that a library makes is not: torch's
lazy imports pin every frame on the stack, and ``fully_shard`` ties a model to its own state.
"""

import enum
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch

from .._base import compat
from . import graphs
from .libraries import is_library

#: Only imports leave more young objects than this, and a full collection skips theirs quicker.
_MOST_YOUNG_OBJECTS = 50_000

_CODE_OF = {
    id(types.FunctionType): "__code__",
    id(types.FrameType): "f_code",
    id(types.GeneratorType): "gi_code",
    id(types.CoroutineType): "cr_code",
    id(types.AsyncGeneratorType): "ag_code",
}


class _CollectorPause:
    """Pauses the collector, so that a cycle is reported every time, and not only by luck.

    Checks on several threads end in any order, so the last one out starts it again.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._checks = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if self._checks == 0:
                self._was_enabled = gc.isenabled()
            self._checks += 1
            gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._checks -= 1
            if self._checks == 0 and self._was_enabled:
                gc.enable()


without_collector = _CollectorPause()


class _Author(enum.Enum):
    """Whose code decides what an object refers to."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    #: Both put things into a list, a tensor or a module.
    EITHER = enum.auto()


def _author_of(thing: Any) -> _Author:
    cls = type(thing)
    if cls is types.MethodType:
        return _author_of(thing.__func__)
    if cls is functools.partial:
        return _author_of(thing.func)
    if attribute := _CODE_OF.get(id(cls)):
        file = getattr(thing, attribute).co_filename
        return _Author.LIBRARY if is_library(file) else _Author.USER
    if issubclass(cls, compat.FunctionBase):  # torch makes the class of an autograd.Function's ctx.
        return _author_of_class(compat.function_of_context(cls))
    if issubclass(cls, (torch.nn.Module, torch.Tensor)):
        return _Author.EITHER
    own, *inherited = map(_author_of_class, cls.__mro__)
    return _Author.EITHER if own is _Author.USER and _Author.LIBRARY in inherited else own


def _author_of_class(cls: type) -> _Author:
    name = vars(type)["__module__"].__get__(cls) if "__module__" in vars(cls) else "builtins"
    package = name.partition(".")[0] if type(name) is str else "builtins"
    if name == "unittest.mock":  # A mock and its children refer to each other.
        return _Author.LIBRARY
    if package in sys.stdlib_module_names:
        return _Author.EITHER
    module = sys.modules.get(package)
    variables = vars(module) if type(module) is types.ModuleType else {}
    file = variables.get("__file__")
    if type(file) is not str and module is not None and package != "__main__":
        return _Author.LIBRARY  # It is a namespace package, a lazy one or a native one.
    return _Author.LIBRARY if type(file) is str and is_library(file) else _Author.USER


def users_part(cycle: Sequence[object], below: graphs.Edges) -> list[object]:
    """The members that make a strongly connected component the user's; none if it is a library's.

    Those are the user's functions, frames and objects, or else a smaller cycle with no object of a
    library in it.
    """
    # Python makes every class a cycle, so only the loops that avoid classes count.
    if len(rest := [each for each in cycle if not issubclass(type(each), type)]) < len(cycle):
        return [each for loop in _loops_among(rest, below) for each in users_part(loop, below)]
    members = {id(each) for each in cycle}
    authors = [_author_of(each) for each in cycle]

    def takes_part(thing: Any) -> bool:
        # Every frame refers to its caller, which is none of its code's doing.
        return type(thing) is not types.FrameType or any(
            id(held) in members and held is not thing.f_back for held in below[id(thing)]
        )

    pairs = list(zip(cycle, authors, strict=True))
    if own := [each for each, author in pairs if author is _Author.USER and takes_part(each)]:
        return own
    plain = [each for each, author in pairs if author is not _Author.LIBRARY]
    if len(plain) == len(cycle):
        return plain
    looped = {id(each) for loop in _loops_among(plain, below) for each in loop}
    return [each for each in cycle if id(each) in looped]


def _loops_among(objects: list[object], below: graphs.Edges) -> list[list[object]]:
    edges = {id(each): below[id(each)] for each in objects}
    return [part for part in graphs.components(objects, edges) if graphs.is_cycle(part, edges)]


def collect_libraries_garbage(*, young: bool) -> None:
    """Runs the collector, with the user's own cycles and all that they hold kept alive.

    ``young`` is much quicker: it takes only the objects made since the last collection.
    """
    objects = gc.get_objects(0) if young else _beyond_modules()
    if young and len(objects) > _MOST_YOUNG_OBJECTS:
        return
    spared = _users_cycles(objects)
    del objects
    # Native code, such as DDP's reducer, may hold one cycle on behalf of another.
    for _ in range(1 if young else 3):
        if not gc.collect(0 if young else 2):
            break
    del spared


def _beyond_modules() -> list[object]:
    """The objects that no module leads to. Only those can be garbage."""
    everything = gc.get_objects()
    rest = dict(zip(map(id, everything), everything, strict=True))
    layer: list[object] = [sys.modules]
    while layer:
        held = map(rest.pop, map(id, gc.get_referents(*layer)), itertools.repeat(None))
        layer = list(filter(functools.partial(operator.is_not, None), held))
    return list(rest.values())


def _users_cycles(objects: list[object]) -> list[object]:
    rest = dict(zip(map(id, objects), objects, strict=True))
    below = {
        key: [each for each in referents if id(each) in rest]
        for key, referents in zip(rest, map(gc.get_referents, objects), strict=True)
        if not rest.keys().isdisjoint(map(id, referents))
    }
    # Only an object that leads on can be in a cycle. Most do not, if many tensors have leaked.
    below = {key: [each for each in held if id(each) in below] for key, held in below.items()}
    return [
        component[0]
        for component in graphs.components(map(rest.get, below), below)
        if graphs.is_cycle(component, below) and users_part(component, below)
    ]
