"""Shows symmem every graph that torch traces, since any of them may be given a peer view.

Dynamo hands its graphs to a compiler in one place. All other tracing that can lead to a rewritten
graph goes through ``make_fx``: ``torch.export``, ``run_decompositions`` and AOTInductor.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx
from torch.nn import Module

from .._base import compat
from .._base.errors import BackendUnavailableError
from . import graph_order, whole_graphs


@dataclasses.dataclass
class _GraphTrace:
    made: list[whole_graphs.FactoryTensor] = dataclasses.field(default_factory=list)
    functionalized: bool = False


class _Current(threading.local):
    #: The outermost trace on this thread. Those inside it are its subgraphs, or a compiler's own.
    trace: _GraphTrace | None = None


_current = _Current()


@contextlib.contextmanager
def _tracing() -> Iterator[_GraphTrace]:
    outer, _current.trace = _current.trace, _GraphTrace()
    try:
        yield _current.trace
    finally:
        _current.trace = outer


def note_made(tensor: Tensor, site: str) -> None:
    if _current.trace:
        _current.trace.made.append(whole_graphs.FactoryTensor(tensor, site))


@contextlib.contextmanager
def _sparing_other_programs(module: Module, graph: fx.Graph) -> Iterator[None]:
    """If torch has lost a name that the body needs, only a program that uses symmem is refused."""
    try:
        yield
    except BackendUnavailableError as error:
        compat.note_unseen_graph(str(error), graph_order.targets_in(module, graph))


def _compile(usual: Callable[..., Any], output: object, module: fx.GraphModule, *rest: Any) -> Any:
    with _sparing_other_programs(module, module.graph):
        whole_graphs.finish(module)
        if not compat.is_saved_for_later(output):
            with _tracing():
                return graph_order.in_order(module, lambda: usual(output, module, *rest))
    return usual(output, module, *rest)


def _make_graph(
    usual: Callable[..., Any], function: Any, tensors: Any, tracer: Any, *rest: Any, **named: Any
) -> Any:
    if _current.trace:
        return usual(function, tensors, tracer, *rest, **named)

    @functools.wraps(function)
    def finished(*arguments: Any) -> Any:
        with _tracing() as trace:
            results = whole_graphs.kept_symmetric(function(*arguments), trace.made)
        with _sparing_other_programs(tracer.root, tracer.graph):
            if trace.functionalized or compat.is_functionalizing():
                graph_order.check_inputs(tracer.root, tracer.graph)
        return results

    return usual(finished, tensors, tracer, *rest, **named)


def _end_functionalize(usual: Callable[..., Any], results: Any, *rest: Any, **named: Any) -> Any:
    if trace := _current.trace:
        results = whole_graphs.kept_symmetric(results, trace.made)
        trace.made.clear()
        trace.functionalized = True
    return usual(results, *rest, **named)


def _hook_into_dynamo() -> None:
    compat.check_marks()
    compat.wrap("compile_graph", _compile)


def _hook_into_make_fx() -> None:
    compat.wrap("prepare_to_trace", _make_graph)
    compat.wrap("end_functionalize", _end_functionalize)


compat.once_loaded("dynamo", "dynamo", _hook_into_dynamo)
compat.once_loaded("make_fx", "make_fx", _hook_into_make_fx)
