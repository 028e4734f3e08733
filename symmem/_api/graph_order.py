"""Keeps a graph's accesses to shared memory in eager's order.

A compiler takes a graph's inputs to be its own. It moves reads past collectives, delays writes to
the graph's end, writes a whole tensor back to change a part of it, and reads an input again in
backward. All of that is wrong for memory that peers reach. A graph is reused for any tensors of the
same shapes, so each run looks at its own inputs: one from ``torch.compile`` then runs as it was
traced, and one that exists only in its rewritten form raises.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .._base import compat
from .._base.errors import SymmemError
from . import shared_memory, uncompiled, whole_graphs

_OF_TORCHS_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_dtensor")
_NEVER_COMMUNICATE = ("aten", "prims", "profiler", "quantized", "inductor")
#: Operators whose names contain one of these write only the elements that they select.
_SELECTING = ("setitem", "index", "scatter", "put_", "masked_", "fill_diagonal_")

#: The names of the operators that compilers get wrong with any inputs. ``install`` adds them.
miscompiled: set[str] = set()


def targets_in(module: torch.nn.Module, graph: fx.Graph) -> Iterator[object]:
    """Yields what a graph may call, also through a higher-order operator or in a subgraph."""
    graphs = [graph, *(part.graph for part in whole_graphs.parts_of(module))]
    return (each for g in graphs for node in g.nodes for each in (node.target, *node.args[:2]))


def _operators(module: torch.nn.Module, graph: fx.Graph) -> set[str]:
    """Names each operator that a graph may call, as ``namespace::name``."""
    return set(filter(None, map(compat.operator_name, targets_in(module, graph))))


def _is_our_collective(name: str) -> bool:
    space, _, rest = name.partition("::")
    return space == "symm_mem" or (space == "symmem" and rest in whole_graphs.COLLECTIVES)


def _is_collective(name: str) -> bool:
    return _is_our_collective(name) or name.split("::")[0].startswith(_OF_TORCHS_COLLECTIVES)


def _is_opaque(name: str) -> bool:
    """Whether an operator runs somebody's own code, which could contain a barrier."""
    space = name.split("::")[0]
    if space == "higher_order":
        return "triton_kernel" in name or "leaf_function" in name
    return space != "symmem" and space not in _NEVER_COMMUNICATE


def _examples(nodes: Any) -> Iterator[Tensor]:
    for node in nodes:
        if isinstance(value := node.meta.get("example_value"), Tensor):
            yield value


def _storage_id(tensor: Tensor) -> int | None:
    try:
        return id(tensor.untyped_storage())
    except RuntimeError:  # The tensor has no storage, as when it is sparse.
        return None


def _writes(module: fx.GraphModule, inputs: dict[int, Tensor]) -> tuple[list[int], list[int]]:
    """Returns the positions of the inputs that may be written, and of those written in part."""
    sizes = {_storage_id(each): each.numel() for each in inputs.values()}
    through_data, parted = set(), set()
    for node in (node for part in whole_graphs.parts_of(module) for node in part.graph.nodes):
        name = getattr(node.target, "__name__", str(node.target))
        selects = node.op != "placeholder" and any(word in name for word in _SELECTING)
        for value in _examples([node, *node.all_input_nodes[:1]]):
            if (storage := _storage_id(value)) is None or storage not in sizes:
                continue
            if node.target is compat.data_attribute:  # A write through it changes no version.
                through_data.add(storage)
            if selects or not compat.known_to_hold(value.numel() >= sizes[storage]):
                parted.add(storage)
    written = [
        at
        for at, each in inputs.items()
        if each.is_inference() or compat.version_of(each) or _storage_id(each) in through_data
    ]
    return written, [at for at in written if _storage_id(inputs[at]) in parted]


class _Hazards:
    """The inputs of one of Dynamo's graphs for which its compiled code is wrong if they are shared.

    Each list has positions among the graph's arguments.
    """

    def __init__(self, module: fx.GraphModule, operators: set[str]) -> None:
        values = [
            each.meta.get("example_value") for each in module.graph.find_nodes(op="placeholder")
        ]
        inputs = {at: each for at, each in enumerate(values) if isinstance(each, Tensor | list)}
        tensors = {at: each for at, each in inputs.items() if isinstance(each, Tensor)}
        self._written, partly_written = _writes(module, tensors)
        # A subclass, such as DTensor, adds its collectives later.
        wrapped = any(hasattr(each, "__tensor_flatten__") for each in tensors.values())
        results = _examples(module.graph.output_node().all_input_nodes)
        if wrapped or any(map(_is_collective, operators)):
            self._ordered = list(inputs)
        elif any(map(_is_opaque, operators)) or any(each.requires_grad for each in results):
            weights = {at for at, each in inputs.items() if isinstance(each, torch.nn.Parameter)}
            self._ordered = sorted(inputs.keys() - weights | {*self._written})
        else:
            self._ordered = partly_written

    def __bool__(self) -> bool:
        return bool(self._ordered or self._written)

    def arise(self, arguments: tuple[object, ...]) -> bool:
        if not shared_memory.process_has_tensors():
            return False
        return shared_memory.any_is_shared([arguments[at] for at in self._ordered]) or (
            shared_memory.any_is_shared([arguments[at] for at in self._written])
            and shared_memory.any_overlap(arguments)
        )


def in_order(
    module: fx.GraphModule, compile_it: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """Returns what is to run in place of one of Dynamo's graphs, given a way to compile it."""
    operators = _operators(module, module.graph)
    if wrong := sorted(operators & miscompiled):
        return uncompiled.prepare(module, f"compilers get {wrong[0]} wrong")
    if not (hazards := _Hazards(module, operators)):
        return compile_it()
    as_traced = uncompiled.prepare(
        module,
        "a compiler would reorder its accesses to memory that peers share. To have the rest "
        "compiled, put graph breaks around those accesses",
    )
    compiled = compile_it()

    def run(*arguments: object) -> object:
        return (as_traced if hazards.arise(arguments) else compiled)(*arguments)

    return run


def check_inputs(module: torch.nn.Module, graph: fx.Graph) -> None:
    """Has a graph that was functionalized as it was traced refuse shared memory."""
    operators = _operators(module, graph)
    if wrong := sorted(operators & miscompiled):
        raise SymmemError(
            f"torch.ops.{wrong[0].replace('::', '.')} cannot be in a functionalized graph, which "
            "would give it copies of its symmetric arguments; use torch.compile, or an exported "
            "program that has not been decomposed"
        )
    # A program that has nothing to do with symmem must not come to need it.
    is_ours = any(map(_is_our_collective, operators))
    communicates = any(map(_is_collective, operators))
    at_risk = is_ours or (communicates and shared_memory.process_shares_memory())
    if not at_risk or "symmem::refuse_shared" in operators:
        return
    inputs = [
        node
        for node in graph.find_nodes(op="placeholder")
        # The tokens that order operators are empty tensors, which nothing else may use.
        if isinstance(value := node.meta.get("val"), Tensor)
        and not compat.known_to_hold(value.numel() == 0)
    ]
    constants = [getattr(module, node.target, None) for node in graph.find_nodes(op="get_attr")]
    refuse_shared([each for each in constants if not compat.is_fake(each)])
    if inputs:
        steps = [node for node in graph.nodes if node.op != "placeholder"]
        with graph.inserting_before(steps[0]):
            check = graph.call_function(torch.ops.symmem.refuse_shared.default, (inputs,))
        # Export wants to know the module and the function that each node comes from.
        for key in ("nn_module_stack", "torch_fn"):
            if known := [node.meta[key] for node in steps if key in node.meta]:
                check.meta[key] = known[0]
        check.meta["val"] = None


def refuse_shared(inputs: list[Any]) -> None:
    weights = [each for each in inputs if isinstance(each, torch.nn.Parameter)]
    others = [each for each in inputs if not isinstance(each, torch.nn.Parameter)]
    if shared_memory.any_is_shared(others) or shared_memory.any_is_peer_view(weights):
        raise SymmemError(
            "a functionalized graph with a collective was given a view of a peer's memory, or a "
            "tensor that has had a rendezvous, and would not keep their accesses in order; use "
            "torch.compile, or an exported program that has not been decomposed"
        )


def refuse_peer_views(inputs: list[Tensor]) -> Tensor:
    """This operator is part of the programs that symmem 0.1 exported with ``strict=True``."""
    if shared_memory.any_is_peer_view(inputs):
        raise SymmemError(
            "this exported program cannot keep its collectives in order with a view of a peer's "
            "memory; export it again"
        )
    return torch.empty(0, device="cpu")
