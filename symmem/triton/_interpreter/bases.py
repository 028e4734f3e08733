"""Remembers which address each of a kernel's 64-bit integers was computed from: its *base*.

``(address + 4 * i).to(pointer)`` may land in the next allocation, where it looks valid. Its base
tells which allocation was meant. Bases add and subtract as their integers do, and that of a plain
offset is 0. So the base of ``own - own_start + peer_start`` is the peer's start.
An address also keeps its base when it is aligned, clamped, given low bits, or counted in larger
units.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .compat import Addresses, Method, Value

#: The operating system maps memory between these. An offset within an allocation is smaller.
_LOWEST, _HIGHEST = np.uint64(1 << 36), np.uint64(1 << 48)
#: An address that is counted in elements or pages is still above this.
_LOWEST_SCALED = 1 << 32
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


def masked(result: NDArray[Any], left: Addresses, right: Addresses) -> Addresses:
    """``&`` keeps its operands' base if it aligns an address, but not if it takes the low bits."""
    return np.where(own(result), np.where(left, left, right), np.uint64(0))


def with_bits(result: NDArray[Any], left: Addresses, right: Addresses) -> Addresses:
    """``|`` and ``^`` keep the base of one operand. An address's upper half alone is no base."""
    known = np.where(left == 0, right, np.where(right == 0, left, np.uint64(0)))
    return np.where(known.astype(np.uint32) != 0, known, own(result))


def is_scalable(known: Addresses) -> NDArray[np.bool_]:
    """Whether each is the base of an address, in whatever unit."""
    return known.view(np.int64) >= _LOWEST_SCALED


def _is_wide(argument: Any) -> bool:
    return type(argument) is Value and argument.data.itemsize == 8


def _combined(combine: np.ufunc, usual: Method, left: Value, right: Value) -> Value:
    result = usual(left, right)
    return attach(result, combine(of(left), of(right))) if result.data.itemsize == 8 else result


def _bitwise(choose: Method, usual: Method, left: Value, right: Value) -> Value:
    result = usual(left, right)
    return attach(result, choose(result.data, of(left), of(right))) if _is_wide(result) else result


def _extreme(usual: Method, left: Value, right: Value) -> Value:
    result = usual(left, right)
    if not _is_wide(result):
        return result
    return attach(result, np.where(result.data == left.data, of(left), of(right)))


def _scaled(usual: Method, left: Value, right: Value) -> Value:
    """The base of ``address // 16 * 16`` is divided and multiplied alike."""
    result, known = usual(left, right), left.attr.get(_ATTRIBUTE)
    if known is None or not (is_address := is_scalable(known)).any():
        return result
    scaled = usual(Value(known.view(left.data.dtype), left.dtype), right).data.astype(np.uint64)
    return attach(result, np.where(is_address, scaled, own(result.data)))


def _multiplied(usual: Method, left: Value, right: Value) -> Value:
    if _ATTRIBUTE in right.attr and is_scalable(of(right)).any():
        left, right = right, left
    return _scaled(usual, left, right)


def _rearranged(usual: Method, *arguments: Any) -> Any:
    """The method only moves elements, so applying it to the bases moves them alike."""
    result = usual(*arguments)
    if not any(_is_wide(each) and _ATTRIBUTE in each.attr for each in arguments):
        return result
    shadows = (
        Value(of(each).view(each.data.dtype), each.dtype) if _is_wide(each) else each
        for each in arguments
    )
    moved = usual(*shadows)
    pairs = zip(result, moved, strict=True) if isinstance(result, tuple) else [(result, moved)]
    for each, bases in pairs:
        attach(each, bases.data.astype(np.uint64))
    return result


def _cast(usual: Method, value: Value, *arguments: Any) -> Value:
    result = usual(value, *arguments)
    return attach(result, of(value)) if _ATTRIBUTE in value.attr else result


_REARRANGING = ("splat", "broadcast", "expand_dims", "reshape", "trans", "select", "join", "split")
_SCALING = ("sdiv", "udiv", "shl", "lshr", "ashr")
OVERRIDES: dict[str, Method] = {
    "create_add": functools.partial(_combined, np.add),
    "create_sub": functools.partial(_combined, np.subtract),
    "create_and": functools.partial(_bitwise, masked),
    **{f"create_{name}": functools.partial(_bitwise, with_bits) for name in ("or", "xor")},
    **{f"create_{name}": _extreme for name in ("minsi", "minui", "maxsi", "maxui")},
    **{f"create_{name}": _scaled for name in _SCALING},
    "create_mul": _multiplied,
    "create_int_cast": _cast,
    "create_bitcast": _cast,
    **{f"create_{name}": _rearranged for name in _REARRANGING},
}
