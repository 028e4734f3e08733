"""``tl.atomic_load``, ``tl.atomic_store`` and ``tl.atomic_poll``, which Triton has from 3.9.

Triton's interpreter makes plain or volatile accesses of them, with neither their order nor their
scope. Its poll also keeps every other program from running.
"""

import contextlib
import functools
import math
import time
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from ..._base import _C
from ..._runtime.context import context
from ..._runtime.observers import ANY_VALUE
from . import attempts, compat, elements, needs, polls, spinning
from .compat import Addresses, MemoryOp, Method, Value
from .elements import Mask
from .launch import Interpreter, RunningKernel
from .regions import invalid


def _read(running: RunningKernel, operation: MemoryOp, pointers: Value, mask: Mask) -> Value:
    dtype = pointers.get_element_ty()
    values = np.zeros(mask.shape, compat.numpy_type(dtype))

    def run(real: Addresses) -> NDArray[Any]:
        values[...] = elements.load(real, values.dtype, mask)
        _C.bridge.fence()
        return values

    running.perform(operation, pointers.data, mask, run)
    return Value(values, dtype)


def _load(running: RunningKernel, pointers: Value, mask: Value, sem: Any, scope: Any) -> Value:
    operation = compat.strong_operation("tl.atomic_load", "ld", pointers, sem, scope)
    return _read(running, operation, pointers, np.broadcast_to(mask.data, pointers.data.shape))


def _store(
    running: RunningKernel, pointers: Value, values: Value, mask: Value, sem: Any, scope: Any
) -> None:
    operation = compat.strong_operation("tl.atomic_store", "st", pointers, sem, scope)
    chosen = np.broadcast_to(mask.data, pointers.data.shape)
    written = values.data[chosen].view(f"u{operation.itemsize}")

    def run(real: Addresses) -> None:
        _C.bridge.fence()
        elements.store(real[chosen], written)

    with needs.setting("condition", None):
        running.perform(operation._replace(written=written), pointers.data, chosen, run)


def _poll(
    running: RunningKernel, pointers: Value, expected: Value, timeout: Any, sem: Any, scope: Any
) -> Value:
    operation = compat.strong_operation("tl.atomic_poll", "ld", pointers, sem, scope)
    is_timed = type(timeout) is Value
    deadline = time.monotonic_ns() + timeout.data.item() if is_timed else math.inf
    # A kernel that drops the result of a timed poll goes on whatever the words hold.
    is_ignored = is_timed and needs.thread.condition is ANY_VALUE
    matched = np.zeros(pointers.data.shape, np.bool_)

    def look(operation: MemoryOp, chosen: Mask) -> None:
        for number in dict.fromkeys(expected.data[chosen].tolist()):
            mask = chosen & (expected.data == number)
            condition = "==", number, expected.dtype.is_int_signed()
            with needs.setting("condition", ANY_VALUE if is_ignored else condition):
                matched[mask & (_read(running, operation, pointers, mask).data == number)] = True

    def wanted() -> str:
        numbers = dict.fromkeys(expected.data[~matched].tolist())
        return f"waiting for {' and '.join(map(str, numbers))}"

    # An element that times out acquires nothing, so a timed poll acquires only at its end.
    attempt = operation._replace(order="relaxed") if is_timed else operation
    with contextlib.nullcontext() if is_ignored else polls.polling(), attempts.waiting(None):
        is_late = time.monotonic_ns() >= deadline
        look(attempt, ~matched)  # A poll that succeeds at once is no spin, however often it runs.
        with spinning.history().loop(wanted, will_end=is_timed):
            while not (is_late or matched.all()):
                # Other programs may run at the end of a look, so one more follows the deadline.
                is_late = time.monotonic_ns() >= deadline
                look(attempt, ~matched)
        if attempt != operation:
            look(operation, matched)
    return Value(matched, tl.int1)


def _in_the_running_kernel(ours: Method, usual: Method, *arguments: Any) -> Any:
    """A kernel that is left to Triton's own launch is not checked."""
    running = context.service(Interpreter).running
    return ours(running, *arguments) if running else usual(*arguments)


def _refuse(name: str, /, *arguments: Any, **options: Any) -> NoReturn:
    raise invalid(
        f"tl.{name.removeprefix('create_')}",
        f"is newer than Triton {compat.NEWEST}, so symmem cannot check it; use another atomic",
    )


def install() -> None:
    """An atomic that a later Triton adds must not pass for a plain access, so it raises."""
    ours: dict[str, Method] = {
        "create_atomic_load": _load,
        "create_atomic_store": _store,
        "create_atomic_poll": _poll,
    }
    unknown = {name for name in compat.builder_methods() if "atomic" in name} - {*compat.VERBS}
    compat.override_builder(
        {name: functools.partial(_refuse, name) for name in unknown}
        | {name: functools.partial(_in_the_running_kernel, each) for name, each in ours.items()}
    )
