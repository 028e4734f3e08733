"""The one way in which a native call is watched.

A public function calls what ``_C.unless_watched(native, watched)`` has made. That stays in native
code unless a tracer, the profiler, autograd or an observer of the context must see the call. Then
it passes the same arguments to ``watched``, which makes the call through ``Context.call``.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .._base import _C
from .._runtime.context import context
from . import tracing

F = TypeVar("F", bound=Callable[..., object])


def run(native: Callable[..., object], *arguments: object, hdl: Any = None) -> object:
    """Makes a watched call that no operator stands for. ``hdl`` is any ``Handle`` that it takes."""
    with tracing.untraced(native.__name__):
        result = context.call(native, *arguments)
    given = (*arguments, hdl and hdl._native)
    context.note_use(
        *(each for each in given if isinstance(each, Tensor)),
        *(each.id for each in given if isinstance(each, _C.Handle)),
    )
    return result


def watchable(native: F) -> F:
    """Wraps a native call that needs nothing but ``run`` when it is watched."""
    return _C.unless_watched(native, functools.partial(run, native))
