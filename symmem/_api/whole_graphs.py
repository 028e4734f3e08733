"""Repairs what symmem's operators lose in a whole graph.

A compiler gives a tensor that is written new memory, which is ordinary. So if a factory's tensor
leaves the graph, its last contents move to symmetric memory.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._base import _C, compat
from .._base.errors import SymmemError

_FACTORIES = ("symmem::empty", "symmem::zeros", "symmem::full")
COLLECTIVES = (*(call for call, spec in _C.collectives.TABLE.items() if spec.in_ops), "reverse")


class FactoryTensor(NamedTuple):
    """A factory's tensor, as a tracer has it."""

    tensor: Tensor
    site: str


def parts_of(module: torch.nn.Module) -> list[fx.GraphModule]:
    """Lists a module's graph, and those of its checkpoints, autograd functions and the like."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def share_storage(one: object, other: Tensor) -> bool:
    return (
        isinstance(one, Tensor)
        and one.layout is other.layout is torch.strided
        and compat.is_alias_of(one, other)
    )


def finish(module: fx.GraphModule) -> None:
    """Repairs one of Dynamo's graphs before a compiler gets it."""
    nodes = [(part, node) for part in parts_of(module) for node in part.graph.nodes]
    if not any(_is_ours(node.target) for _, node in nodes):
        return
    for part, node in nodes:
        if is_checkpoint(node):
            # torch cannot run an ordered operator again in backward.
            compat.never_recompute(getattr(part, node.args[0].target), _is_ours)
    for node, site in list(_made_in(module)):
        _keep_symmetric(module.graph, node, site)
    module.recompile()


def is_checkpoint(node: fx.Node) -> bool:
    return compat.operator_name(node.target) == "higher_order::tag_activation_checkpoint"


def _is_ours(target: object) -> bool:
    return getattr(target, "namespace", "") == "symmem"


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _made_in(module: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    """Yields the nodes that give a factory's tensor, or the part of one that a subgraph returns."""
    for node in module.graph.nodes:
        if compat.operator_name(node.target) in _FACTORIES:
            yield node, node.args[-1]
        elif node.target is operator.getitem and (body := _body_of(module, node.args[0])):
            for inner, site in _made_in(body):
                results: Any = body.graph.output_node().args[0]
                if results and isinstance(results[0], Sequence):
                    results = results[0]  # An autograd function also returns what it saves.
                if share_storage(_value(results[node.args[1]]), _value(inner)):
                    yield node, site
                    break


def _body_of(module: fx.GraphModule, call: fx.Node) -> fx.GraphModule | None:
    """The subgraph whose results a higher-order operator returns."""
    if not (compat.operator_name(call.target) or "").startswith("higher_order::"):
        return None
    given = (getattr(module, each.target) for each in call.all_input_nodes if each.op == "get_attr")  # type: ignore[arg-type]
    return next((each for each in given if isinstance(each, fx.GraphModule)), None)


def _keep_symmetric(graph: fx.Graph, source: fx.Node, site: str) -> None:
    made, output = _value(source), graph.output_node()
    leaving = [node for node in output.all_input_nodes if share_storage(_value(node), made)]
    if not leaving:
        return
    if source.target is operator.getitem:
        if not compat.known_to_hold(made.nbytes == made.untyped_storage().nbytes()):
            raise SymmemError(
                f"a part of the symmetric tensor made at {site} leaves a checkpoint or an autograd "
                "function and then the graph, which would make it ordinary; return the whole "
                "tensor, or allocate it outside"
            )
    elif not made.is_inference() and compat.version_of(made) == 0:
        return
    whole = source
    if not made.is_contiguous() or made.storage_offset():  # As after t_(); a clone would lose that.
        with graph.inserting_after(source):
            whole = graph.call_function(_flat, (source,))
    with graph.inserting_before(output):
        moved = graph.call_function(torch.ops.symmem.clone.default, (whole, site))
        for node in leaving:
            same = whole is source and _value(node) is made
            replacement = moved if same else graph.call_function(_same_view, (moved, node))
            replacement.meta.update(node.meta)
            output.replace_input_with(node, replacement)


def kept_symmetric(results: Any, made: list[FactoryTensor]) -> Any:
    """Moves a factory's tensor among the results to symmetric memory, outside Dynamo."""
    for tensor, site in made:
        if any(share_storage(each, tensor) for each in compat.tree_leaves(results)):
            whole = tensor if tensor.is_contiguous() else _flat(tensor)
            moved = torch.ops.symmem.clone.default(whole, site)

            def replaced(
                each: Any, old: Tensor = tensor, whole: Tensor = whole, new: Tensor = moved
            ) -> Any:
                if each is whole:
                    return new
                return _same_view(new, each) if share_storage(each, old) else each

            results = compat.tree_map(replaced, results)
    return results


def _flat(tensor: Tensor) -> Tensor:
    """Flattens a tensor that fills its storage, in the order of that storage."""
    return tensor.as_strided([tensor.numel()], [1])


def _same_view(base: Tensor, view: Tensor) -> Tensor:
    if not view.requires_grad:
        base = base.detach()
    if base.dtype != view.dtype:
        base = base.view(-1).view(view.dtype)
    return base.as_strided(view.size(), view.stride(), view.storage_offset())
