"""Carries an address's base through its low 32 bits, until they are joined with the upper ones.

A low half has no base of its own, since it is often just an offset or a misalignment.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import bases
from .compat import Addresses, Method, Value

_ATTRIBUTE = "symmem.low_half_of"
_HALF, _NONE = np.uint64(32), np.uint64(0)


def joined(result: NDArray[Any], base_of_low: Addresses) -> Addresses:
    """The low half's base, wherever the result has that base's upper half. Elsewhere it is 0."""
    return np.where(result.astype(np.uint64) >> _HALF == base_of_low >> _HALF, base_of_low, _NONE)


def _mark(result: Value, value: Value) -> Value:
    """Notes that the result has the low bits of the value, if that is an address or a low half."""
    known = value.attr.get(_ATTRIBUTE)
    if known is None and value.dtype.is_int() and value.data.itemsize == 8:
        known = bases.own(bases.of(value))
    if known is not None and known.any():
        result.attr[_ATTRIBUTE] = known
    return result


def _cast(usual: Method, value: Value, *arguments: Any) -> Value:
    result = usual(value, *arguments)
    has_low_half = result.data.itemsize == 4 or _ATTRIBUTE in value.attr
    return _mark(result, value) if has_low_half else result


def _masked(usual: Method, left: Value, right: Value) -> Value:
    result = usual(left, right)
    if result.data.itemsize < 4 or bases.own(result.data).any():
        return result
    return _mark(_mark(result, right), left)


def _combined(usual: Method, left: Value, right: Value, *, commutes: bool = True) -> Value:
    result = usual(left, right)
    if commutes and _ATTRIBUTE in right.attr:
        left, right = right, left
    if (known := left.attr.get(_ATTRIBUTE)) is None or _ATTRIBUTE in right.attr:
        return result
    if not bases.own(result.data).any():
        return _mark(result, left)
    is_upper_half = bases.of(right).astype(np.uint32) == 0
    whole = np.where(is_upper_half, joined(result.data, known), _NONE)
    return bases.attach(result, np.where(whole, whole, bases.of(result)))


def _spread(usual: Method, *arguments: Any) -> Value:
    result = usual(*arguments)
    value = next(each for each in arguments if type(each) is Value)
    if (known := value.attr.get(_ATTRIBUTE)) is not None:
        shape, is_reshaped = result.data.shape, known.size == result.data.size
        spread = known.reshape(shape) if is_reshaped else np.broadcast_to(known, shape)
        result.attr[_ATTRIBUTE] = spread
    return result


#: These go around those of ``bases``.
OVERRIDES: dict[str, Method] = {
    **{f"create_{name}": _cast for name in ("int_cast", "bitcast")},
    **{f"create_{name}": _combined for name in ("add", "or")},
    **{f"create_{name}": _spread for name in ("splat", "broadcast", "expand_dims", "reshape")},
    "create_and": _masked,
    "create_sub": functools.partial(_combined, commutes=False),
}
