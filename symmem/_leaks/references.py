"""Finds the references that the garbage collector cannot see.

Nothing here runs the user's code, or unpacks a saved tensor: that could recompute a checkpoint.
"""

import collections
import contextlib
import enum
import sys
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

import torch

from .._base import compat
from .._base.errors import BackendUnavailableError
from . import storages

HOOKS = "its hooks"
NEXT_NODE = "autograd node "

_NODES_THAT_FIT_A_STACK = 4000


class ObjectKind(enum.Enum):
    LEAF = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    #: What torch's own ``rendezvous`` returns. Under ``symmem.install()`` it holds its allocation.
    HANDLE = enum.auto()
    NODE = enum.auto()
    ARRAY = enum.auto()
    OTHER = enum.auto()


HAVE_HOOKS = (ObjectKind.TENSOR, ObjectKind.NODE)


def kind_of(cls: type) -> ObjectKind:
    if any(cls is leaf for leaf in (str, int, float, bytes, bool, type(None), CodeType)):
        return ObjectKind.LEAF
    if issubclass(cls, torch.Tensor):
        return ObjectKind.TENSOR
    if issubclass(cls, torch.UntypedStorage):
        return ObjectKind.STORAGE
    if compat.is_torchs_handle(cls):
        return ObjectKind.HANDLE
    if issubclass(cls, compat.FunctionBase) or (
        "next_functions" in vars(cls) and cls.__module__ == "builtins"
    ):
        return ObjectKind.NODE
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return ObjectKind.ARRAY
    return ObjectKind.OTHER


def hidden(holder: Any, kind: ObjectKind, *, with_hooks: bool) -> list[tuple[str, object]]:
    """What ``holder`` keeps alive through native code, each with a name for the reference."""
    found: list[tuple[str, object]] = []
    try:
        if kind is ObjectKind.TENSOR:
            found.extend(_of_tensor(holder))
        elif kind is ObjectKind.NODE:
            found.extend(_of_node(holder, with_hooks))
        elif kind is ObjectKind.ARRAY:
            found.append(("the memory of that NumPy array", holder.base))
    except BackendUnavailableError:
        raise
    except RuntimeError:  # A node or a tensor may be past use.
        pass
    return [(name, held) for name, held in found if held is not None]


def of_tensor(tensor: torch.Tensor) -> list[object]:
    """Its base, its gradient and its node, any of which may be ``None``, and then its storages."""
    try:
        node = compat.TensorBase.grad_fn.__get__(tensor)
    except RuntimeError:  # A view may be past use.
        node = None
    held = [compat.view_base(tensor), storages.gradient_of(tensor), node]
    for _, storage in storages.parts_of(tensor):
        held.append(storage)
    return held


def _of_tensor(tensor: torch.Tensor) -> Iterator[tuple[str, object]]:
    base, gradient, node, *parts = of_tensor(tensor)
    name = "its indices or values" if storages.storage_of(tensor) is None else "its storage"
    yield from ((name, each) for each in parts)
    yield from (("._base", base), (".grad", gradient), (".grad_fn", node))


def _of_node(node: Any, with_hooks: bool) -> Iterator[tuple[str, object]]:
    if with_hooks:
        # A node shows its table of hooks only to the handle of a new one.
        for register in (node.register_prehook, node.register_hook):
            with register(lambda *_: None) as handle:
                table = handle.hooks_dict_ref()
            yield HOOKS, table
    for successor, _ in node.next_functions:
        yield NEXT_NODE + type(successor).__name__, successor
    if type(node).__name__ == "AccumulateGrad":
        yield ".variable", node.variable
    for name in compat.saved_tensor_attributes(node):
        with contextlib.suppress(RuntimeError):  # Backward has run, and freed it.
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                yield f"saved for backward by {type(node).__name__}", getattr(each, "data", None)


def add_graph(tensor: torch.Tensor, nodes: dict[int, object]) -> int:
    """Adds a tensor's autograd nodes by their ids, and says how many were not there yet."""
    before, base = len(nodes), compat.TensorBase
    with contextlib.suppress(RuntimeError):
        queue = [base.grad_fn.__get__(tensor)]
        for node in queue:
            if node is not None and id(node) not in nodes:
                nodes[id(node)] = node
                queue += [successor for successor, _ in node.next_functions]
    return len(nodes) - before


def keep_destructible(nodes: Collection[Any]) -> None:
    """Keeps the graph of the autograd nodes that a search has visited safe to destroy.

    From torch 2.13 a node keeps its Python object, and a graph of such nodes is destroyed by
    recursion, which overflows the stack if it is deep. So each gets a second reference to its
    successors, in a list: Python destroys nested lists without deep recursion.
    """
    if len(nodes) > _NODES_THAT_FIT_A_STACK:
        for node in nodes:
            with contextlib.suppress(RuntimeError):
                node.metadata["symmem"] = [successor for successor, _ in node.next_functions]


def is_hook_table(candidate: Any) -> bool:
    """Whether it looks like the table in which torch keeps hooks by their handles' ids."""
    return (
        type(candidate) is collections.OrderedDict
        and bool(candidate)
        and all(type(key) is int and callable(hook) for key, hook in candidate.items())
    )
