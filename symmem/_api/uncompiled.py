"""Runs one of Dynamo's graphs step by step, as the eager code that it was traced from."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .._base import _C, compat
from . import whole_graphs

_log = logging.getLogger("symmem")


def prepare(module: fx.GraphModule, why: str) -> Callable[..., Any]:
    """Copies a graph before a compiler can change it. The copy is built only if it is ever run."""
    build = _copy_of(module)

    @functools.cache
    def built() -> fx.GraphModule:
        _log.warning("symmem: a graph of torch.compile runs uncompiled, since %s", why)
        return build()

    return lambda *arguments: built().forward(*arguments)


def _copy_of(module: fx.GraphModule) -> Callable[[], fx.GraphModule]:
    graph = copy.deepcopy(module.graph)
    attributes: dict[str, Any] = {}
    parts = {}
    for node in graph.nodes:
        node.meta = {}  # The metadata has fake tensors, which should not outlive compilation.
        if node.op in ("get_attr", "call_module"):
            value = functools.reduce(getattr, node.target.split("."), module)
            if isinstance(value, fx.GraphModule):
                parts[node.target] = _copy_of(value)
            else:
                attributes[node.target] = value

    def build() -> fx.GraphModule:
        for node in list(graph.nodes):
            if whole_graphs.is_checkpoint(node):
                node.target, node.kwargs = _checkpoint, {}
            _supply_buffers(node)
        return fx.GraphModule(attributes | {name: part() for name, part in parts.items()}, graph)

    return build


def _checkpoint(body: fx.GraphModule, *arguments: object) -> Any:
    """Replaces the graph's checkpoint operator, which needs a compiler to replay random numbers."""
    return checkpoint(body, *arguments, use_reentrant=False)


def _supply_buffers(node: fx.Node) -> None:
    """Inductor lets some operators take an ordinary tensor, so a graph that it skips must too."""
    for place, name in compat.symmetric_inputs_of(node.target):
        given = node.args[place] if place < len(node.args) else node.kwargs.get(name)
        if isinstance(given, fx.Node):
            with node.graph.inserting_before(node):
                node.replace_input_with(given, node.graph.call_function(_symmetric, (given,)))


def _symmetric(tensor: Tensor) -> Tensor:
    is_symmetric = _C.locate(tensor.untyped_storage().data_ptr())
    return tensor if is_symmetric else torch.ops.symmem.clone.default(tensor)
