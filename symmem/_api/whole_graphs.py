"""Finishes a graph of Dynamo's that has symmem's operators, before a compiler gets it."""

import torch
from torch import Tensor, fx

from .._base import _C, compat
from .._base.errors import SymmemError
from .._runtime.context import context

_FACTORIES = ("empty", "zeros", "full")


def finish(module: fx.GraphModule, inputs: list[object]) -> None:
    ours = [
        node for node in module.graph.nodes if getattr(node.target, "namespace", "") == "symmem"
    ]
    factories = [node for node in ours if node.target.name().partition("::")[2] in _FACTORIES]
    if len(factories) < len(ours) and any(map(_is_peer_view, inputs)):
        raise SymmemError(
            "a graph cannot have both a collective of symmem.ops and a view of a peer's memory, "
            "since the compiler would not keep them in order; compile without fullgraph"
        )
    for node in factories:
        _keep_symmetric(module.graph, node)
    module.recompile()


def _is_peer_view(value: object) -> bool:
    if type(value) is not Tensor or value.layout is not torch.strided:
        return False
    address = value.untyped_storage().data_ptr()
    return not _C.locate(address) and any(
        _C.diagnostics.find_view(heap, address) for heap in context.heaps.matching()
    )


def _keep_symmetric(graph: fx.Graph, factory: fx.Node) -> None:
    """A compiler gives a tensor that is written new memory, which is ordinary. If such a tensor
    leaves the graph, its last contents move to symmetric memory.
    """
    made = factory.meta["example_value"]
    if not made.is_inference() and compat.version_of(made) == 0:
        return
    output = graph.output_node()
    leaving = [
        node
        for node in output.all_input_nodes
        if isinstance(value := node.meta.get("example_value"), Tensor)
        and value.layout is torch.strided
        and value.untyped_storage() is made.untyped_storage()
    ]
    if not leaving:
        return
    with graph.inserting_before(output):
        moved = graph.call_function(torch.ops.symmem.clone.default, (factory, factory.args[-1]))
        moved.meta.update(factory.meta)
        for node in leaving:
            same = node.meta["example_value"] is made
            replacement = moved if same else graph.call_function(_same_view, (moved, node))
            replacement.meta.update(node.meta)
            output.replace_input_with(node, replacement)


def _same_view(base: Tensor, view: Tensor) -> Tensor:
    if not view.requires_grad:
        base = base.detach()
    if base.dtype != view.dtype:
        base = base.view(-1).view(view.dtype)
    return base.as_strided(view.size(), view.stride(), view.storage_offset())
