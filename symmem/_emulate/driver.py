"""NVIDIA's ``cuda.bindings``. A stream can wait for a word or write one, and the rest raises."""

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from .._base import _C, imports
from .._runtime import streams as checked
from .._runtime.context import context
from . import card, deadlocks, patches, streams

_DRIVER, _RUNTIME = "cuda.bindings.driver", "cuda.bindings.runtime"
_POLL_SECONDS = 0.001


def _condition(flags: int, wanted: int, bits: int) -> Callable[[int], bool]:
    """The low bits of ``flags`` are a ``CUstreamWaitValue_flags``: GEQ, EQ, AND or NOR."""
    mask = (1 << bits) - 1
    return [
        lambda value: (value - wanted) & mask <= mask >> 1,
        lambda value: value == wanted,
        lambda value: bool(value & wanted),
        lambda value: bool(~(value | wanted) & mask),
    ][flags & 3]


def _on(stream: Any) -> contextlib.AbstractContextManager[None]:
    return checked.on(streams.name_of(int(stream), card.current()))


def _wait_value(kind: Any, stream: Any, addr: Any, value: Any, flags: int) -> tuple[object]:
    word, size = kind.from_address(int(addr)), ctypes.sizeof(kind)
    holds = _condition(int(flags), int(value), 8 * size)

    def poll() -> bool:
        if not (is_met := holds(word.value)):
            time.sleep(_POLL_SECONDS)
        return is_met

    what = f"cuStreamWaitValue at {_C.find_site()} waited for {int(value)}"
    deadlocks.wait_until(
        poll,
        lambda: f"{what}, but the word was still {word.value}",
        is_shared=_C.is_in_a_cpu_heap(int(addr)),
    )
    # The race check knows no tests of bits, so those follow the value that they have found.
    symbol, number = {0: (">=", int(value)), 1: ("==", int(value))}.get(
        int(flags) & 3, ("==", word.value)
    )
    with _on(stream):
        for observer in context.observers:
            observer.stream_waited("cuStreamWaitValue", int(addr), size, (symbol, number, False))
    return (sys.modules[_DRIVER].CUresult.CUDA_SUCCESS,)


def _write_value(kind: Any, stream: Any, addr: Any, value: Any, flags: int) -> tuple[object]:
    with _on(stream), contextlib.ExitStack() as observed:
        for observer in context.observers:
            write = observer.stream_write("cuStreamWriteValue", int(addr), ctypes.sizeof(kind))
            observed.enter_context(write)
        _C.bridge.fence()
        kind.from_address(int(addr)).value = int(value)
    return (sys.modules[_DRIVER].CUresult.CUDA_SUCCESS,)


def _patch(name: str) -> None:
    members = vars(sys.modules[name])
    for each, value in list(members.items()):
        if each.startswith("cu") and callable(value) and not isinstance(value, type):
            members[each] = patches.refusal(f"{name}.{each}")
    if name == _DRIVER:
        for bits, kind in ((32, ctypes.c_uint32), (64, ctypes.c_uint64)):
            members[f"cuStreamWaitValue{bits}"] = functools.partial(_wait_value, kind)
            members[f"cuStreamWriteValue{bits}"] = functools.partial(_write_value, kind)


def install() -> None:
    for name in (_DRIVER, _RUNTIME):
        imports.after_import(name, functools.partial(_patch, name))
