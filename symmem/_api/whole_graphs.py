"""Finishes a graph of Dynamo's that has symmem's operators, before a compiler gets it."""

import torch
from torch import Tensor, fx

from .._base import _C, compat
from .._base.errors import SymmemError
from .._runtime.context import context

_FACTORIES = ("empty", "zeros", "full")

#: The ops of ``torch.ops.symm_mem`` that become ``torch.ops.symmem.all_reduce``. Each takes the
#: input, the reduction and the group, and then perhaps an output.
TORCHS_SUMS = (
    "multimem_all_reduce_",
    "multimem_one_shot_all_reduce_out",
    "one_shot_all_reduce_out",
    "two_shot_all_reduce_",
    "two_shot_all_reduce_out",
)


def finish(module: fx.GraphModule) -> None:
    parts = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    if any(_is_collective(node.target) for node in nodes):
        _check_inputs(module.graph)
    for part in parts:
        for node in list(part.graph.nodes):
            if part is module and _is_factory(node.target):
                _keep_symmetric(module.graph, node)
            elif getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                # torch cannot run an ordered operator again in backward.
                compat.never_recompute(getattr(part, node.args[0].target), _is_ours)
    module.recompile()


def _is_ours(target: object) -> bool:
    return getattr(target, "namespace", "") == "symmem"


def _is_factory(target: object) -> bool:
    return any(target is getattr(torch.ops.symmem, name).default for name in _FACTORIES)


def _is_collective(target: object) -> bool:
    """Or one of torch's sums that will become one."""
    return (_is_ours(target) and not _is_factory(target)) or (
        str(target).startswith("symm_mem.") and str(target).split(".")[1] in TORCHS_SUMS
    )


def _check_inputs(graph: fx.Graph) -> None:
    """At each run, since a graph is reused for any tensors of the same shapes."""
    placeholders = graph.find_nodes(op="placeholder")
    tensors = [
        node
        for node in placeholders
        if isinstance(value := node.meta.get("example_value"), compat.FakeTensor)
        and value.layout is torch.strided
        and not isinstance(value, torch.nn.Parameter)
    ]
    if tensors:
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            inputs = [graph.call_method("detach", (each,)) for each in tensors]
            graph.call_function(torch.ops.symmem.refuse_peer_views.default, (inputs,))


def refuse_peer_views(inputs: list[Tensor]) -> Tensor:
    heaps = context.heaps.matching()
    for address in (each.untyped_storage().data_ptr() for each in inputs):
        if any(_C.diagnostics.find_view(heap, address) for heap in heaps) and not _C.locate(
            address
        ):
            raise SymmemError(
                "a graph cannot have both a collective and a view of a peer's memory, since the "
                "compiler would not keep them in order; compile without fullgraph"
            )
    return torch.empty(0, device="cpu")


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
    whole = factory
    if not made.is_contiguous() or made.storage_offset():  # As after t_(); a clone would lose that.
        with graph.inserting_after(factory):
            whole = graph.call_method("view", (factory, -1))
    with graph.inserting_before(output):
        moved = graph.call_function(torch.ops.symmem.clone.default, (whole, factory.args[-1]))
        for node in leaving:
            same = whole is factory and node.meta["example_value"] is made
            replacement = moved if same else graph.call_function(_same_view, (moved, node))
            replacement.meta.update(node.meta)
            output.replace_input_with(node, replacement)


def _same_view(base: Tensor, view: Tensor) -> Tensor:
    if not view.requires_grad:
        base = base.detach()
    if base.dtype != view.dtype:
        base = base.view(-1).view(view.dtype)
    return base.as_strided(view.size(), view.stride(), view.storage_offset())
