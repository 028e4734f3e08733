"""Whether torch is tracing a call, and what it must then become.

``torch.compile`` has Dynamo trace the functions here; ``torch.export``, ``make_fx`` and
``torch.jit.trace`` run them as they are. The operators are in ``_torch/operators.py``.
"""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch.compiler import is_dynamo_compiling

from .._base import compat
from .._base.errors import SymmemError
from .._base.extension import PACKAGE
from . import gradients, tracer_hooks

_LIBRARIES = (PACKAGE, os.path.dirname(torch.__file__) + os.sep)


def traced_site() -> str | None:
    """Returns the user's line if this call must become an operator, or ``None`` if it must run.

    Where Dynamo may break its graph, the call runs. That keeps it in place, and in order with the
    accesses to peers' memory around it.
    """
    if is_dynamo_compiling():
        return _site_in_a_whole_graph()
    return gradients.user_site() if _is_traced() else None


def _is_traced() -> bool:
    return torch.jit.is_tracing() or compat.a_mode_traces()


@compat.run_while_compiling
def _site_in_a_whole_graph() -> str | None:
    if compat.graph_may_break():
        return None
    frames = [each for each in compat.traced_stack() if not each.filename.startswith(_LIBRARIES)]
    return gradients.as_text(f"{frames[-1].filename}:{frames[-1].lineno}") if frames else ""


def note_made(tensor: torch.Tensor, site: str) -> None:
    """Records a traced factory's tensor. Dynamo's graphs show such tensors by themselves."""
    if not is_dynamo_compiling():
        tracer_hooks.note_made(tensor, site)


def refuse_tracing(call: str) -> None:
    """Raises if a call with no operator is traced. Dynamo never gets here: it breaks its graph."""
    if _is_traced():
        raise SymmemError(
            f"{call} cannot be traced, since it orders accesses to memory that a compiler cannot "
            "see. Call it outside the traced code, or use torch.compile without fullgraph"
        )


@contextlib.contextmanager
def untraced(call: str) -> Iterator[None]:
    """Encloses a call that has no operator: refuses a tracer, and tells the profiler."""
    refuse_tracing(call)
    with profiled(call):
        yield


def profiled(call: str) -> contextlib.AbstractContextManager[None]:
    return compat.RecordFunction(f"symmem::{call}")  # type: ignore[no-any-return]


#: The reason that ``compat.keep_out_of_graphs`` gives for a call that orders accesses.
ORDERS_ACCESSES = (
    "symmem's barriers, signals, atomics, put and get order accesses that a compiler cannot see"
)
