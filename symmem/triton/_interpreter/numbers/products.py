"""``tl.dot`` and ``tl.dot_scaled``."""

from typing import Any

import numpy as np
import triton.language as tl

from ..compat import Method, Value
from .elementwise import rounded, values_of
from .formats import Array, is_narrow, refusal

#: One instruction of a tensor core takes this much of each row, and then rounds its accumulator.
_BITS_IN_A_STEP = 256
_E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = np.concatenate([_E2M1_SIZES, -_E2M1_SIZES])
_E8M0_BIAS, _E8M0_NAN = 127, 255


@np.errstate(all="ignore")
def _dot(usual: Method, left: Value, right: Value, total: Value, *options: Any) -> Value:
    if not is_narrow(left.dtype):
        return usual(left, right, total, *options)
    if not (total.dtype.is_fp32() or (total.dtype.is_fp16() and not left.dtype.is_bf16())):
        raise refusal(f"tl.dot of {left.dtype} into {total.dtype}", "accumulate in tl.float32")
    rows, columns = values_of(left), values_of(right)
    depth = rows.shape[-1]
    step = _BITS_IN_A_STEP // left.dtype.primitive_bitwidth if total.dtype.is_fp16() else depth
    for first in range(0, depth, step):
        part = rows[..., first : first + step] @ columns[..., first : first + step, :]
        total = rounded(values_of(total) + part, total.dtype)
    return total


def _scaled_rows(rows: Array, dtype: tl.dtype, scales: Value | None, packs_rows: bool) -> Array:
    """Each scale covers one stretch of a row. Bytes that are not floats hold two of E2M1."""
    if dtype.is_floating():
        values = values_of(Value(rows, dtype))
    else:
        axis = -1 if packs_rows else -2
        shape = list(rows.shape)
        shape[axis] *= 2
        values = _E2M1[np.stack([rows & 15, rows >> 4], axis).reshape(shape)]
    if scales is None:
        return values
    if scales.dtype.is_floating():
        factors = values_of(scales)
    else:
        exponents = scales.data.astype(np.uint8).astype(np.int32)
        factors = np.where(exponents == _E8M0_NAN, np.nan, np.ldexp(1.0, exponents - _E8M0_BIAS))
    return np.asarray(values * factors.repeat(values.shape[-1] // factors.shape[-1], -1))


@np.errstate(all="ignore")
def _dot_scaled(
    usual: Method,
    left: Value,
    left_scales: Value | None,
    left_format: Any,
    right: Value,
    right_scales: Value | None,
    right_format: Any,
    fast_math: bool,
    left_packs_k: bool,
    right_packs_k: bool,
    total: Value,
) -> Value:
    rows = _scaled_rows(left.data, left.dtype, left_scales, left_packs_k)
    columns = _scaled_rows(right.data.swapaxes(-1, -2), right.dtype, right_scales, right_packs_k)
    return rounded(values_of(total) + rows @ columns.swapaxes(-1, -2), total.dtype)


OVERRIDES: dict[str, Method] = {"create_dot": _dot, "create_dot_scaled": _dot_scaled}
