"""Arithmetic, comparisons, casts, constants, padding, atomics and printing.

Each override is given Triton's own method, and then that method's arguments. The math functions
need none, since Triton refuses to give them a narrow float.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from .. import compat
from ..compat import Method, Value
from . import formats
from .formats import Array, bits_of, is_narrow, refusal

#: Of the additions to one address only one succeeds in a round, and the others are tried again.
_ATOMICS_AT_ONCE = 512


def values_of(value: Value) -> Array:
    return formats.decode(value.data, value.dtype)


def rounded(values: Array, dtype: tl.dtype) -> Value:
    return Value(formats.encode(values, dtype), dtype)


def check_computable(what: str, dtype: tl.dtype) -> None:
    if dtype.is_fp8():
        raise refusal(f"{what} in {dtype}")


@np.errstate(all="ignore")
def compute(function: Callable[..., Array], *operands: Value) -> Value:
    """Computes in float64, which has enough bits that a second rounding does no harm."""
    check_computable("arithmetic", operands[0].dtype)
    return rounded(function(*map(values_of, operands)), operands[0].dtype)


def _arithmetic(function: Callable[..., Array], usual: Method, *operands: Value) -> Value:
    return compute(function, *operands) if is_narrow(operands[0].dtype) else usual(*operands)


@np.errstate(all="ignore")
def _divide(usual: Method, *operands: Value) -> Value:
    """Triton widens narrow floats before they get here, but before 3.9 not for ``tl.fdiv``."""
    for each in operands:
        if is_narrow(each.dtype):
            raise refusal(f"a division in {each.dtype}")
    return usual(*operands)


def _fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """The product is exact. An inexact sum is made odd, so that it cannot pass for a tie."""
    product = x * y
    total = product + z
    taken_from_z = total - product
    error = (product - (total - taken_from_z)) + (z - taken_from_z)
    moves = (np.abs(error) > 0) & (bits_of(total) & 1 == 0)
    return np.asarray(np.where(moves, np.nextafter(total, error * np.inf), total))


def _negate(usual: Method, operand: Value) -> Value:
    check_computable("arithmetic", operand.dtype)
    if operand.dtype.is_bf16():
        return Value(operand.data ^ np.uint16(0x8000), operand.dtype)
    return usual(operand)


def extreme_of(function: np.ufunc, x: Array, y: Array) -> Array:
    """The lesser or the greater of floats. On a GPU, -0 is below 0."""
    signs = function(np.copysign(1, x), np.copysign(1, y))
    return np.asarray(np.where(x == y, np.copysign(x, signs), function(x, y)))


def _extreme(function: np.ufunc, usual: Method, left: Value, right: Value) -> Value:
    """Serves floats of every width, since NumPy leaves the order of the zeros open."""
    return compute(functools.partial(extreme_of, function), left, right)


def _clamp(usual: Method, operand: Value, low: Value, high: Value, propagate_nan: Any) -> Value:
    keeps_nan = propagate_nan == tl.PropagateNan.ALL
    raised = _extreme(np.maximum if keeps_nan else np.fmax, usual, operand, low)
    return _extreme(np.minimum if keeps_nan else np.fmin, usual, raised, high)


def _compare(usual: Method, left: Value, right: Value) -> Value:
    """Triton labels a comparison's result with its operands' type, which misleads later steps."""
    if is_narrow(left.dtype):
        check_computable("a comparison", left.dtype)
        left, right = (Value(values_of(each), tl.float64) for each in (left, right))
    return Value(usual(left, right).data, tl.int1)


def _integer_to_float(usual: Method, source: Value, target: tl.dtype) -> Value:
    return rounded(source.data, target.scalar)


def _float_to_integer(usual: Method, source: Value, target: tl.dtype) -> Value:
    """Serves floats of every width, since Triton widens the narrow ones first."""
    return Value(formats.to_integers(values_of(source), source.dtype, target.scalar), target.scalar)


def _truncate(usual: Method, source: Value, target: tl.dtype) -> Value:
    """Only a constant comes this way to 8 bits, and the compiler takes only one that is exact."""
    if not (dtype := target.scalar).is_fp8():
        return _convert(usual, source, target)
    constant = Value(formats.encode(source.data, dtype, toward_zero=True), dtype)
    is_exact = np.array_equal(values_of(constant), source.data, equal_nan=dtype.is_fp8e5())
    if not is_exact or dtype.is_fp8e4b15():
        raise refusal(f"this constant of {dtype}", "make it in tl.float32, and convert that")
    return constant


def _is_convertible(source: tl.dtype, target: tl.dtype, toward_zero: bool) -> bool:
    names = {source.name, target.name}
    if "fp8e4b15" in names:
        return bool(names & {"fp16", "fp32"})
    if toward_zero:
        return source.is_fp32() and target.name in ("fp16", "bf16", "fp8e5")
    return not (source.is_fp8() or target.is_fp8()) or bool(names & {"fp16", "bf16", "fp32"})


def _convert(usual: Method, source: Value, target: tl.dtype, rounding: Any = None) -> Value:
    target, toward_zero = target.scalar, rounding is not None and rounding.name == "RTZ"
    if not _is_convertible(source.dtype, target, toward_zero):
        what = f"a cast from {source.dtype} to {target}"
        if toward_zero:
            raise refusal(f"{what} with rtz", "rtz goes from fp32 to fp16, bf16 or fp8e5")
        raise refusal(what)
    return Value(formats.encode(values_of(source), target, toward_zero=toward_zero), target)


@np.errstate(over="ignore")
def _half_constant(usual: Method, number: float) -> Value:
    return rounded(np.array([number], np.float32), tl.float16)


@np.errstate(over="ignore")
def _bfloat_constant(usual: Method, number: float) -> Value:
    """Triton's compiler prints the number with six decimals and parses that, so 1e-7 is 0."""
    return rounded(np.array([float(f"{np.float32(number):f}")]), tl.bfloat16)


@np.errstate(invalid="ignore")
def _padded_load(
    usual: Method, pointers: Value, mask: Array, padding: Any, *arguments: Any, **options: Any
) -> Value:
    """Pads with NaN again, since Triton's NaN is lost in an array of integers."""
    loaded, dtype = usual(*arguments, **options), pointers.get_element_ty()
    if not is_narrow(dtype) or padding is None or padding.name != "PAD_NAN":
        return loaded
    return Value(np.where(mask, loaded.data, rounded(np.array([np.nan]), dtype).data), dtype)


def _descriptor_load(usual: Method, descriptor: Any, at: Any, *rest: Any, **options: Any) -> Value:
    where = compat.pointers_and_mask(descriptor, at)
    return _padded_load(usual, *where, descriptor.padding, descriptor, at, *rest, **options)


def _block_pointer_load(usual: Method, block: Any, axes: Any, padding: Any, *rest: Any) -> Value:
    where = compat.pointers_and_mask(block, axes)
    return _padded_load(usual, *where, padding, block, axes, padding, *rest)


def _compare_and_swap(
    usual: Method, ptr: Value, cmp: Value, val: Value, sem: Any, scope: Any
) -> Value:
    """Triton does not convert the operands, and would swap as many bytes as they have."""
    dtype = ptr.get_element_ty()
    for each in (cmp, val):
        if each.dtype != dtype and (is_narrow(dtype) or is_narrow(each.dtype)):
            raise refusal(f"tl.atomic_cas of {each.dtype} on {dtype}", f"convert it to {dtype}")
    return usual(ptr, cmp, val, sem, scope)


def _atomic(
    usual: Method, rmwOp: Any, ptr: Value, val: Value, mask: Value, sem: Any, scope: Any
) -> Value:
    """Triton cannot add bfloat16, and adds float16 under a lock that no other process takes."""
    dtype = val.dtype
    if rmwOp.name != "FADD" or not is_narrow(dtype):
        return usual(rmwOp, ptr, val, mask, sem, scope)
    words, addends = ptr.data.ravel(), val.data.ravel()
    olds, active = np.zeros_like(addends), np.flatnonzero(mask.data)
    for first in range(0, len(active), _ATOMICS_AT_ONCE):
        left = active[first : first + _ATOMICS_AT_ONCE]
        while len(left):
            expected = olds[left]
            totals = compute(np.add, Value(expected, dtype), Value(addends[left], dtype)).data
            found = compat.compare_and_swap(words[left], bits_of(expected), bits_of(totals))
            olds[left] = found.view(olds.dtype)
            left = left[found != bits_of(expected)]
    return Value(olds.reshape(ptr.data.shape), dtype)


def _print(usual: Method, prefix: str, as_hex: bool, values: list[Value], signs: Any) -> None:
    def shown(value: Value) -> Value:
        if not is_narrow(value.dtype):
            return value
        return Value(bits_of(value.data) if as_hex else values_of(value), tl.float64)

    usual(prefix, as_hex, [shown(each) for each in values], signs)


def _of_values(usual: Method, tensor: tl.tensor) -> Any:
    """Gives Python a tensor's truth or its text, from its values rather than its bits."""
    if is_narrow(tensor.dtype):
        values = formats.decode(compat.array_of(tensor), tensor.dtype)
        tensor = compat.tensor_of(values.astype(np.float32), tl.float32)
    return usual(tensor)


def _number(tensor: tl.tensor) -> Any:
    return formats.decode(compat.array_of(tensor), tensor.dtype).item()


def _format(usual: Method, tensor: tl.tensor, spec: str) -> Any:
    return format(_number(tensor), spec) if spec else str(tensor)


_ORDERS = ("LT", "LE", "GT", "GE")

#: The keys are the names of the builder's methods.
OVERRIDES: dict[str, Method] = {
    "create_fadd": functools.partial(_arithmetic, np.add),
    "create_fsub": functools.partial(_arithmetic, np.subtract),
    "create_fmul": functools.partial(_arithmetic, np.multiply),
    "create_fma": functools.partial(_arithmetic, _fused_multiply_add),
    "create_fneg": _negate,
    **{f"create_{name}": _divide for name in ("fdiv", "precise_divf", "approx_divf", "frem")},
    "create_minnumf": functools.partial(_extreme, np.fmin),
    "create_maxnumf": functools.partial(_extreme, np.fmax),
    "create_minimumf": functools.partial(_extreme, np.minimum),
    "create_maximumf": functools.partial(_extreme, np.maximum),
    "create_clampf": _clamp,
    **{f"create_fcmp{nan}{name}": _compare for nan in "OU" for name in (*_ORDERS, "EQ", "NE")},
    **{f"create_icmp{sign}{name}": _compare for sign in "SU" for name in _ORDERS},
    **dict.fromkeys(("create_icmpEQ", "create_icmpNE"), _compare),
    **dict.fromkeys(("create_si_to_fp", "create_ui_to_fp"), _integer_to_float),
    **dict.fromkeys(("create_fp_to_si", "create_fp_to_ui"), _float_to_integer),
    **dict.fromkeys(("create_fp_ext", "create_fp_to_fp"), _convert),
    "create_fp_trunc": _truncate,
    "get_fp16": _half_constant,
    "get_bf16": _bfloat_constant,
    "create_descriptor_load": _descriptor_load,
    "create_tensor_pointer_load": _block_pointer_load,
    "create_atomic_cas": _compare_and_swap,
    "create_atomic_rmw": _atomic,
    "create_print": _print,
}

TENSOR_OVERRIDES: dict[str, Method] = {
    **dict.fromkeys(("__bool__", "__str__", "__repr__"), _of_values),
    # Triton has only __index__, through which float() and math.sqrt() would drop the fraction.
    "__index__": lambda usual, tensor: int(operator.index(_number(tensor))),
    "__int__": lambda usual, tensor: int(_number(tensor)),
    "__float__": lambda usual, tensor: float(_number(tensor)),
    "__format__": _format,
}
