"""Tells the engine which callback or thread each call comes from, so that it can pair calls.

torch runs a future's callback at once if the future is complete, and otherwise later on another
thread. Ranks differ in which happens, and torch tells a backend neither. So this wraps the two
methods that attach a callback. csrc/engine/order.hpp says what the engine does with that.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..._base import _C, compat

#: What stands for the name of a thread that Python did not start.
_NATIVE = "a native thread"
#: The packages of the standard library that have thread pools.
_POOLS = {"concurrent", "multiprocessing"}


@functools.cache
def watch() -> None:
    """From its first call until the process ends."""
    _C.engine.set_thread_directory(_own_name, _is_busy)
    for name in ("then", "add_done_callback"):
        setattr(compat.Future, name, _announcing(getattr(compat.Future, name)))


def _announcing(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(usual)
    def attach(future: Any, callback: Any) -> Any:
        __tracebackhide__ = True
        if callable(callback):  # torch refuses anything else.
            callback = _C.engine.Callback(callback, _name_of(callback))
        return usual(future, callback)

    compat.hide_from_compiler(attach)
    return attach


def _name_of(callback: object) -> str:
    """It is the same on every rank, so it has no address or path."""
    while isinstance(callback, functools.partial):
        callback = callback.func
    if code := getattr(callback, "__code__", None):
        return f"{code.co_name}:{code.co_firstlineno}"
    return type(callback).__name__


def _name_for_peers(thread: threading.Thread) -> str:
    return "" if thread is threading.main_thread() else thread.name or repr(thread.name)


def _own_name() -> str:
    own = [each for each in threading.enumerate() if each.ident == threading.get_ident()]
    return _name_for_peers(own[0]) if own else _NATIVE


def _is_busy(name: str) -> bool:
    frames = compat.frames_by_thread()
    return name == _NATIVE or any(
        not _is_idle_worker(frames.get(thread.ident or 0))
        for thread in threading.enumerate()
        if _name_for_peers(thread) == name
    )


def _is_idle_worker(innermost: FrameType | None) -> bool:
    """Whether a stack is that of a pool's worker, and has nothing but the standard library."""
    stack = traceback.walk_stack(innermost) if innermost else ()
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack}
    return bool(packages & _POOLS) and packages <= sys.stdlib_module_names


compat.hide_from_compiler(_own_name, _is_busy)
