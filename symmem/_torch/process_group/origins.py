"""Tells the engine which callback or thread each call comes from, so that it can pair calls.

torch runs a future's callback at once if the future is complete, and otherwise later on another
thread. Ranks differ in which happens, and torch tells a backend neither. So this wraps the two
methods that attach a callback. csrc/engine/order.hpp says what the engine does with that.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..._base import _C, compat
from . import threads


@functools.cache
def watch() -> None:
    """Installs the wrappers, which stay until the process ends."""
    threads.watch()
    for name in ("then", "add_done_callback"):
        setattr(compat.Future, name, _announcing(getattr(compat.Future, name)))


def _announcing(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(usual)
    def attach(future: Any, callback: Any) -> Any:
        __tracebackhide__ = True
        if callable(callback):  # torch refuses anything else.
            callback = _C.engine.Callback(callback, threads.name_of(callback))
        return usual(future, callback)

    compat.hide_from_compiler(attach)
    return attach
