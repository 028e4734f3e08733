"""Converts between values and the bits of the narrow floats. torch supplies the formats."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from ...._base.errors import InvalidArgumentError
from ..regions import invalid

Array = NDArray[Any]

_IN_TORCH = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
#: Triton's own fp8e4b15 is a float16 without the top bit of its exponent and its last 7 bits.
_E4B15_SHIFT, _E4B15_LARGEST = 7, 1.75


def is_narrow(dtype: tl.dtype) -> bool:
    return bool(dtype.is_floating() and dtype.primitive_bitwidth < 32)


def refusal(what: str, remedy: str = "convert to tl.float32 first") -> InvalidArgumentError:
    return invalid(what, f"does not compile for an NVIDIA GPU; {remedy}")


def _torch_dtype(dtype: tl.dtype) -> torch.dtype:
    if dtype.name not in _IN_TORCH:
        raise refusal(f"the type {dtype}", "use tl.float8e4nv or tl.float8e5")
    return _IN_TORCH[dtype.name]


def bits_of(data: Array) -> Array:
    return data.view(f"u{data.itemsize}")


@functools.cache
def _all_values(dtype: tl.dtype) -> Array:
    """The value of each pattern of bits."""
    width = dtype.primitive_bitwidth
    if dtype.is_fp8e4b15():
        positive = _all_values(tl.float16)[np.arange(128) << _E4B15_SHIFT]
        return np.concatenate([positive, -positive])
    patterns = torch.from_numpy(np.arange(1 << width).astype(f"i{width // 8}"))
    return patterns.view(_torch_dtype(dtype)).double().numpy()


def decode(data: Array, dtype: tl.dtype) -> Array:
    """The values of an array as the interpreter keeps it. Narrow floats become float64."""
    return np.asarray(_all_values(dtype)[bits_of(data)]) if is_narrow(dtype) else data


def _round_to_odd(values: Array) -> Array:
    """A float32 that rounds to any narrow float as the value itself does.

    torch converts by way of float32, and to round to the nearest twice can give the wrong answer.
    """
    exact = values if values.dtype.kind == "f" else values.astype(np.longdouble)
    nearest = exact.astype(np.float32)
    toward_zero = bits_of(nearest) - (np.abs(nearest) > np.abs(exact))
    return np.asarray(toward_zero | (nearest != exact)).view(np.float32)


@np.errstate(all="ignore")
def encode(values: Array, dtype: tl.dtype, *, toward_zero: bool = False) -> Array:
    """Rounds once, by default to the nearest with ties to even, to what the interpreter keeps."""
    if not is_narrow(dtype):
        return values.astype(f"f{dtype.primitive_bitwidth // 8}")
    if dtype.is_fp8e4b15():
        return _encode_e4b15(values)
    target, single = _torch_dtype(dtype), _round_to_odd(np.ravel(values))
    if dtype.is_fp8() and not toward_zero:  # The GPU saturates, even infinities.
        single = single.clip(torch.finfo(target).min, torch.finfo(target).max)
    rounded = torch.from_numpy(single).to(target)
    bits = bits_of(rounded.view(torch.int8 if dtype.is_fp8() else torch.int16).numpy())
    if toward_zero:
        bits = bits - (np.abs(decode(bits, dtype)) > np.abs(single))
    bits[np.isnan(single)] = np.iinfo(bits.dtype).max >> 1  # The one NaN that a GPU produces.
    return (bits.view(np.float16) if dtype.is_fp16() else bits).reshape(np.shape(values))


def _encode_e4b15(values: Array) -> Array:
    """Triton truncates to float16, saturates even a NaN, and rounds ties away from zero."""
    halves = encode(values, tl.float16, toward_zero=True)
    sizes = bits_of(np.fmin(np.abs(halves), np.float16(_E4B15_LARGEST)))
    rounded = (sizes + (1 << _E4B15_SHIFT - 1)) >> _E4B15_SHIFT
    return np.asarray(rounded | np.signbit(halves) << 7, np.uint8)


@np.errstate(all="ignore")
def to_integers(values: Array, source: tl.dtype, target: tl.dtype) -> Array:
    """Converts as PTX's saturating ``cvt.rzi``. Triton makes 8 bits by dropping the top of 16."""
    kind, width = "i" if target.is_int_signed() else "u", target.primitive_bitwidth
    limits = np.iinfo(f"{kind}{max(width, 16) // 8}")
    integers = values.astype(np.longdouble).clip(limits.min, limits.max).astype(limits.dtype)
    for_nan = np.uint64(1 << limits.bits - 1 if width == 64 or source.is_fp64() else 0)
    integers = np.where(np.isnan(values), for_nan.astype(limits.dtype), integers)
    return integers.astype(f"{kind}{width // 8}")
