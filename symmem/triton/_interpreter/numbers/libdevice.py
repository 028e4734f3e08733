"""The functions of CUDA's libdevice, for which Triton's interpreter has nothing.

Those on floats are computed in float64 and then rounded, so their last bits may differ from a
GPU's. One that is not here raises.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from ..compat import Method, Value

Function = Callable[..., NDArray[Any]]


def _special(name: str) -> Function:
    return lambda x: getattr(torch.special, name)(torch.from_numpy(x)).numpy()


def _round_half_away(x: NDArray[Any]) -> NDArray[Any]:
    whole = np.trunc(x)
    return np.asarray(np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole))


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):
        return math.nan if x < 0 else math.copysign(math.inf, x)


_AS_IN_NUMPY = (
    *("floor", "ceil", "trunc", "rint", "sqrt", "cbrt", "hypot", "fabs", "copysign", "fmod"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "ldexp"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "isnan", "isinf", "signbit"),
)
_AS_IN_TORCH = {
    **{name: name for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{"lgamma": "gammaln", "normcdf": "ndtr", "normcdfinv": "ndtri"},
    **{"cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"},
}
#: The names lack the "f" that marks a function's form for float32.
_OF_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{name: _special(theirs) for name, theirs in _AS_IN_TORCH.items()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "scalbn": np.ldexp,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "exp10": lambda x: np.power(10.0, x),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "tgamma": np.vectorize(_gamma, otypes=[np.float64]),
}
#: These take an integer's bits, and its width.
_OF_BITS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda bits, width: bits.bit_count(),
    "clz": lambda bits, width: width - bits.bit_length(),
    "ffs": lambda bits, width: (bits & -bits).bit_length(),
    "brev": lambda bits, width: int(f"{bits:0{width}b}"[::-1], 2),
}
_ROUNDINGS: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _saturated(whole: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    limits = np.iinfo(dtype)
    inside: NDArray[Any] = np.nan_to_num(np.maximum(whole, limits.min)).astype(dtype)
    return np.where(whole >= float(limits.max), dtype.type(limits.max), inside)


def _compute(name: str, operands: list[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    first = operands[0]
    if "_as_" in name:
        return first.view(dtype)
    if name in ("abs", "llabs"):
        return np.asarray(np.abs(first))
    if name in ("nextafter", "nextafterf"):
        return np.asarray(np.nextafter(*operands))
    if of_bits := _OF_BITS.get(name.removesuffix("ll")):
        width = 8 * first.itemsize
        results = [of_bits(each % (1 << width), width) for each in first.ravel().tolist()]
        return np.array(results, np.uint64).astype(dtype).reshape(first.shape)
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return first.astype(dtype)
    wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in operands]
    if cast := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r.)", name):
        return _saturated(_ROUNDINGS[cast[1]](wide[0]), dtype)
    # Of the roundings, only that to the nearest is here. "fadd_rn" and "dadd_rn" are both "add".
    name = re.sub(r"^[fd](add|sub|mul|div|rcp|r?sqrt)_rn$", r"\1", name).removesuffix("_rn")
    function = _OF_FLOATS.get(name) or _OF_FLOATS.get(re.sub("[fd]$", "", name))
    if function is None:
        return None
    result: NDArray[Any] = function(*wide)
    to_integers = result.dtype.kind == "f" and dtype.kind != "f"
    return _saturated(result, dtype) if to_integers else result.astype(dtype)


@np.errstate(all="ignore")
def _extern_elementwise(
    usual: Method,
    library: str,
    path: str,
    symbol: str,
    values: list[Value],
    kind: tl.dtype,
    _: bool,
) -> Value:
    result = None
    if symbol.startswith("__nv_"):
        name = symbol.removeprefix("__nv_").removeprefix("fast_")
        dtype = np.dtype(kind.scalar.name.replace("fp", "float"))
        result = _compute(name, [each.data for each in values], dtype)
    if result is None:
        raise NotImplementedError(f"the external function {symbol} cannot be interpreted")
    return Value(result, kind.scalar)


OVERRIDES: dict[str, Method] = {"create_extern_elementwise": _extern_elementwise}
