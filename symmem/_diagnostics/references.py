"""The references that the garbage collector cannot see, and the variables of frames.

Nothing here runs the user's code, or unpacks a saved tensor: that could recompute a checkpoint.
"""

import collections
import contextlib
import enum
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from .._base import compat
from . import storages

HOOKS = "its hooks"
NEXT_NODE = "autograd node "


class Kind(enum.Enum):
    LEAF = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    #: What torch's own ``rendezvous`` returns. Under ``symmem.install()`` it holds its allocation.
    HANDLE = enum.auto()
    NODE = enum.auto()
    ARRAY = enum.auto()
    OTHER = enum.auto()


def kind_of(cls: type) -> Kind:
    if any(cls is leaf for leaf in (str, int, float, bytes, bool, type(None), CodeType)):
        return Kind.LEAF
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if issubclass(cls, torch.UntypedStorage):
        return Kind.STORAGE
    if cls is compat.SymmetricMemory:
        return Kind.HANDLE
    if issubclass(cls, compat.FunctionBase) or (
        "next_functions" in vars(cls) and cls.__module__ == "builtins"
    ):
        return Kind.NODE
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return Kind.ARRAY
    return Kind.OTHER


def hidden(holder: Any, kind: Kind, *, with_hooks: bool) -> list[tuple[str, object]]:
    """What ``holder`` keeps alive through native code, each with a name for the reference."""
    found: list[tuple[str, object]] = []
    with contextlib.suppress(RuntimeError):  # A node or a tensor may be past use.
        if kind is Kind.TENSOR:
            found.extend(_of_tensor(holder))
        elif kind is Kind.NODE:
            found.extend(_of_node(holder, with_hooks))
        elif kind is Kind.ARRAY:
            found.append(("the memory of that NumPy array", holder.base))
    return [(name, held) for name, held in found if held is not None]


def _of_tensor(tensor: torch.Tensor) -> Iterator[tuple[str, object]]:
    def read(name: str) -> Any:
        return getattr(compat.TensorBase, name).__get__(tensor)

    yield "its storage", storages.storage_of(tensor)
    yield "._base", compat.view_base(tensor)
    if read("is_leaf") or read("retains_grad"):
        yield ".grad", read("grad")
    yield ".grad_fn", read("grad_fn")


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


def is_hook_table(candidate: Any) -> bool:
    """Whether it looks like the table in which torch keeps hooks by their handles' ids."""
    return (
        type(candidate) is collections.OrderedDict
        and bool(candidate)
        and all(type(key) is int and callable(hook) for key, hook in candidate.items())
    )


def variables_of(frame: FrameType, *, spare_shared: bool = True) -> dict[str, object]:
    code, view = frame.f_code, frame.f_locals
    variables = dict(view) if type(view) is dict or code.co_flags & inspect.CO_OPTIMIZED else {}
    # Before Python 3.13, reading f_locals leaves a copy in the frame, which would keep a tensor
    # alive after `del`. The copy is ours to empty unless a debugger or locals() has it too.
    if (
        type(view) is dict
        and code.co_flags & inspect.CO_OPTIMIZED
        and frame.f_trace is None
        and (not spare_shared or sys.getrefcount(view) <= 3)
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables
