"""Remembers which address each of a kernel's 64-bit integers was computed from: its *base*.

``(address + 4 * i).to(pointer)`` may land in the next allocation, where it looks valid. Its base
tells which allocation was meant. Bases add and subtract as their integers do, and that of a plain
offset is 0. So the base of ``own - own_start + peer_start`` is the peer's start.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .compat import Addresses, Method, Value

#: The operating system maps memory between these. An offset within an allocation is smaller.
_LOWEST, _HIGHEST = np.uint64(1 << 36), np.uint64(1 << 48)
_ATTRIBUTE = "symmem.base"


def own(integers: NDArray[Any]) -> Addresses:
    """An integer with no history is its own base, if it can be an address."""
    numbers = integers.astype(np.uint64)
    return np.where((numbers >= _LOWEST) & (numbers < _HIGHEST), numbers, np.uint64(0))


def of(value: Value) -> Addresses:
    known: Addresses | None = value.attr.get(_ATTRIBUTE)
    return own(value.data) if known is None else known


def attach(value: Value, bases: Addresses) -> Value:
    if value.data.itemsize == 8:
        value.attr[_ATTRIBUTE] = bases
    return value


def _is_wide(argument: Any) -> bool:
    return type(argument) is Value and argument.data.itemsize == 8


def _combined(combine: np.ufunc, usual: Method, left: Value, right: Value) -> Value:
    result = usual(left, right)
    return attach(result, combine(of(left), of(right))) if result.data.itemsize == 8 else result


def _rearranged(usual: Method, *arguments: Any) -> Value:
    """The method only moves elements, so applying it to the bases moves them alike."""
    result = usual(*arguments)
    if not any(_is_wide(each) and _ATTRIBUTE in each.attr for each in arguments):
        return result
    shadows = (
        Value(of(each).view(each.data.dtype), each.dtype) if _is_wide(each) else each
        for each in arguments
    )
    return attach(result, usual(*shadows).data.astype(np.uint64))


def _cast(usual: Method, value: Value, *arguments: Any) -> Value:
    result = usual(value, *arguments)
    return attach(result, of(value)) if _ATTRIBUTE in value.attr else result


_REARRANGING = ("splat", "broadcast", "expand_dims", "reshape", "trans", "select")
OVERRIDES: dict[str, Method] = {
    "create_add": functools.partial(_combined, np.add),
    "create_sub": functools.partial(_combined, np.subtract),
    "create_int_cast": _cast,
    "create_bitcast": _cast,
    **{f"create_{name}": _rearranged for name in _REARRANGING},
}
