"""A program's threads, which only inline PTX can tell apart.

On a GPU every thread has its own copy of each scalar. The copies are equal unless they come from
``%tid`` or the like. A scalar whose copies differ is *per thread*: its type is a scalar's, but its
array has an element for each thread, and arithmetic carries that along. A branch on one leaves only
some threads *active*.

Which thread holds which element of a block is the compiler's choice. The one layout that is relied
on here is the one that barriers rely on: if a block has one dimension and no more elements than
there are threads, thread ``t`` holds element ``t % size``. Whatever depends on another raises.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from ...._runtime.context import context
from .. import compat
from ..compat import Method, Value
from ..launch import Interpreter, current
from ..numbers.formats import Array, bits_of
from ..regions import invalid
from . import uneven
from .syntax import WARP_SIZE

Mask = NDArray[np.bool_]


def count() -> int:
    return current("the inline PTX").num_warps * WARP_SIZE


def only() -> Mask | None:
    """The running program's active threads, or ``None`` if all are."""
    running = context.service(Interpreter).running
    return running.active_threads.get(running.programs.program) if running else None


def activate(threads: Mask | None) -> None:
    running = current("a branch")
    running.active_threads[running.programs.program] = threads


def active() -> Mask:
    return np.ones(count(), np.bool_) if (some := only()) is None else some


def is_per_thread(value: object) -> bool:
    if not isinstance(value, tl.tensor) or value.shape:
        return False
    return np.size(getattr(value.handle, "data", 0)) > 1  # A block pointer has none.


def has_known_layout(shape: Sequence[int]) -> bool:
    return len(shape) <= 1 and math.prod(shape) <= count()


def refuse_layout(call: str, why: str, shape: Sequence[int]) -> NoReturn:
    raise invalid(
        call,
        f"{why}, but the compiler chooses which thread holds each element of a block of shape "
        f"{tuple(shape)}. That is known only for one dimension of at most {count()} elements, "
        "with pack=1",
    )


def require_all(call: str) -> None:
    """Raises in a branch that only some threads take."""
    if only() is not None:
        raise invalid(
            call,
            f"needs all {count()} threads of its program, but only {active().sum()} reach it; "
            "move it out of the branch that depends on the thread",
        )


def _all_equal(data: Array) -> bool:
    bits = bits_of(data)
    return bool((bits == bits[0]).all())


def scalar_of(values: Array, threads: NDArray[np.intp]) -> Array:
    """The array of a scalar that has those values in those threads, and any in the others."""
    if _all_equal(values):
        return values[:1]
    data = np.full(count(), values[0])
    data[threads] = values
    return data


def common(call: str, value: Any) -> Any:
    """The value itself, or the one that a per-thread scalar has in all active threads."""
    if not is_per_thread(value):
        return value
    data = compat.array_of(value)[active()]
    if not _all_equal(data):
        raise invalid(
            call,
            "needs one value for the whole program, but was given a scalar that differs between "
            "its threads. Arithmetic, tl.where, tl.load, if, while and inline PTX can take that",
        )
    return compat.tensor_of(data[:1], value.type)


def _splat(usual: Method, kind: tl.dtype, scalar: Value) -> Value:
    """Each element gets the value of the threads that hold it."""
    if scalar.data.size == 1:
        return usual(kind, scalar)
    threads, shape = np.flatnonzero(active()), compat.shape_of(kind)
    values = scalar.data[threads]
    if _all_equal(values):
        return usual(kind, Value(values[:1], scalar.dtype))
    why = "meets a scalar that differs between threads"
    if not has_known_layout(shape):
        refuse_layout("a block", why, shape)
    data = np.full(shape, values[0])
    data[threads % data.size] = values
    if (bits_of(data[threads % data.size]) != bits_of(values)).any():
        raise invalid("a block", f"{why}, and several of those hold each of its elements")
    return Value(data, scalar.dtype)


def _require_holders(call: str, pointers: tl.tensor) -> None:
    """Of the threads that hold an element, Triton lets only the first write it."""
    if only() is None:
        return
    shape = compat.shape_of(pointers.type)
    if not has_known_layout(shape):
        refuse_layout(call, "is in a branch that only some threads take", shape)
    if missing := np.flatnonzero(~active()[: math.prod(shape)]).tolist():
        raise invalid(
            call,
            f"is in a branch that thread {missing[0]} does not take, but on a GPU that thread "
            f"makes the access{f' to element {missing[0]}' if shape else ''}",
        )


def _load(usual: Method, pointers: tl.tensor, mask: Any, other: Any, *rest: Any) -> tl.tensor:
    """Every thread loads a scalar for itself."""
    if pointers.shape:
        _require_holders("tl.load", pointers)
    if pointers.shape or not any(map(is_per_thread, (pointers, mask, other))):
        return usual(pointers, mask, other, *rest)

    def as_block(data: Array, dtype: tl.dtype) -> tl.tensor:
        return compat.tensor_of(np.resize(data, count()), tl.block_type(dtype, [count()]))

    wanted = active() if mask is None else active() & compat.array_of(mask)
    loaded = usual(
        as_block(compat.array_of(pointers), pointers.dtype),
        as_block(wanted, tl.int1),
        None if other is None else as_block(compat.array_of(other), other.dtype),
        *rest,
    )
    return compat.tensor_of(compat.array_of(loaded), loaded.dtype)


class Unshared:
    """Stands for an atomic's result, which Triton hands to the other threads at a barrier."""

    def __init__(self, call: str) -> None:
        self._call = call

    def __getattr__(self, name: str) -> NoReturn:
        raise invalid(
            "the kernel",
            f"uses the result of {self._call} from a branch that only some threads take, but on "
            "a GPU all must wait for it at a barrier; use atom in inline PTX",
        )


def _write(call: str, usual: Method, pointers: tl.tensor, *rest: Any) -> Any:
    _require_holders(call, pointers)
    if not pointers.shape:
        pointers, *others = (common(call, each) for each in (pointers, *rest))
        rest = tuple(others)
    result = usual(pointers, *rest)
    if only() is None or call == "tl.store":
        return result
    return tl.tensor(Unshared(call), result.type)


def _atomic(call: str, usual: Method, *arguments: Any) -> Any:
    *_, sem, _ = arguments
    if compat.ORDERS_AT_A_BARRIER and sem != "relaxed":
        require_all(f'{call} without sem="relaxed"')
    return _write(call, usual, *arguments)


def _poll(usual: Method, *arguments: Any) -> Any:
    require_all("tl.atomic_poll")
    *operands, timeout = arguments
    return _write("tl.atomic_poll", usual, *operands, common("tl.atomic_poll", timeout))


def _by_all(call: str, usual: Method, *arguments: Any, **options: Any) -> Any:
    require_all(call)
    return uneven.passing_on(usual, *arguments, **options)


def _in_active_threads(usual: Method, condition: Value, *message: str) -> None:
    """An assertion or an assumption need not hold for the threads that do not reach it."""
    data = condition.data
    if (some := only()) is not None and has_known_layout(data.shape):
        condition = Value(data[np.flatnonzero(some) % data.size], condition.dtype)
    usual(condition, *message)


def _to_python(usual: Method, tensor: tl.tensor) -> Any:
    return usual(common("a range, an index or a conditional expression", tensor))


_ATOMICS = ("add", "and", "cas", "load", "max", "min", "or", "store", "xchg", "xor")


def install() -> None:
    compat.override_builder(
        {
            "create_splat": _splat,
            "create_barrier": functools.partial(_by_all, "tl.debug_barrier"),
            "create_assert": _in_active_threads,
            "create_assume": _in_active_threads,
        }
    )
    compat.override_semantic(
        {
            "load": functools.partial(uneven.passing_on, _load),
            **dict.fromkeys(("cast", "bitcast"), uneven.passing_on),
            "store": functools.partial(_write, "tl.store"),
            **{f"atomic_{op}": functools.partial(_atomic, f"tl.atomic_{op}") for op in _ATOMICS},
            "atomic_poll": _poll,
            "dot": functools.partial(_by_all, "tl.dot"),
            "descriptor_load": functools.partial(_by_all, "a descriptor's load"),
            "descriptor_store": functools.partial(_by_all, "a descriptor's store"),
        }
    )
    compat.override_folds(
        {"apply": functools.partial(_by_all, "a reduction")},
        {"apply": functools.partial(_by_all, "a scan")},
    )
    compat.override_in_kernels(
        tl.tensor, dict.fromkeys(("__bool__", "__index__", "__int__"), _to_python)
    )
