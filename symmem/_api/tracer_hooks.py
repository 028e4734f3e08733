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

from .._base import compat, imports
from . import graph_order, whole_graphs


@dataclasses.dataclass
class _Trace:
    made: list[whole_graphs.Made] = dataclasses.field(default_factory=list)
    functionalized: bool = False


class _Current(threading.local):
    #: The outermost trace on this thread. Those inside it are its subgraphs, or a compiler's own.
    trace: _Trace | None = None


_current = _Current()


@contextlib.contextmanager
def _tracing() -> Iterator[_Trace]:
    outer, _current.trace = _current.trace, _Trace()
    try:
        yield _current.trace
    finally:
        _current.trace = outer


def note_made(tensor: Tensor, site: str) -> None:
    if _current.trace:
        _current.trace.made.append(whole_graphs.Made(tensor, site))


def _compile(usual: Callable[..., Any], output: object, module: fx.GraphModule, *rest: Any) -> Any:
    whole_graphs.finish(module)
    if compat.is_saved_for_later(output):
        return usual(output, module, *rest)
    with _tracing():
        return graph_order.in_order(module, lambda: usual(output, module, *rest))


def _make_graph(
    usual: Callable[..., Any], function: Any, tensors: Any, tracer: Any, *rest: Any, **named: Any
) -> Any:
    if _current.trace:
        return usual(function, tensors, tracer, *rest, **named)

    @functools.wraps(function)
    def finished(*arguments: Any) -> Any:
        with _tracing() as trace:
            results = whole_graphs.kept_symmetric(function(*arguments), trace.made)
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


for _place, _wrapper in (
    (compat.COMPILE_GRAPH, _compile),
    (compat.PREPARE_TO_TRACE, _make_graph),
    (compat.END_FUNCTIONALIZE, _end_functionalize),
):
    imports.after_import(_place[0], functools.partial(compat.wrap, _place, _wrapper))
