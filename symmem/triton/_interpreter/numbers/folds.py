"""Reductions and scans of narrow floats.

A GPU rounds after every step, so the order matters: 1,024 ones in bfloat16 add up to 256 one after
another, and to 1,024 in a tree. Its order depends on how a block is laid out over the threads. The
orders here are those of one warp with an element in each thread.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from .. import compat
from ..compat import FoldOp, Method, Value
from .elementwise import check_computable, compute
from .formats import Array, is_narrow

#: A combiner takes two lists, each with one array for each input, and returns such a list.
Combine = Callable[[list[Array], list[Array]], list[Array]]


def _by_operator(function: np.ufunc, dtype: tl.dtype) -> Combine:
    return lambda left, right: [
        compute(function, Value(left[0], dtype), Value(right[0], dtype)).data
    ]


def _by_function(fold: FoldOp, inputs: Sequence[tl.tensor]) -> Combine:
    """The kernel's own function takes scalars, and may branch on them."""
    function, dtypes = compat.function_of(fold.combine_fn)[0], [each.dtype for each in inputs]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        results = [np.empty_like(each) for each in left]
        for at in np.ndindex(left[0].shape):
            operands = zip(left + right, dtypes * 2, strict=True)
            returned = function(*(_tensor(array[at], dtype) for array, dtype in operands))
            outputs = returned if isinstance(returned, tuple | tl.tuple) else [returned]
            for result, dtype, output in zip(results, dtypes, outputs, strict=True):
                result[at] = compat.array_of(compat.cast(output, dtype)).item()
        return results

    return combine


def _tensor(array: Array, dtype: tl.dtype) -> tl.tensor:
    kind = tl.block_type(dtype, list(array.shape)) if array.shape else dtype
    return compat.tensor_of(np.array(array, ndmin=1), kind)


def _lines(tensor: tl.tensor, axis: int | None) -> Array:
    """Copies the tensor's array, with the axis to fold first."""
    array = compat.array_of(tensor)
    return array.flatten() if axis is None else np.moveaxis(array, axis, 0).copy()


def _reduce(fold: FoldOp, inputs: Sequence[tl.tensor], combine: Combine) -> list[tl.tensor]:
    arrays = [_lines(each, fold.axis) for each in inputs]
    while half := len(arrays[0]) // 2:  # Every size in Triton is a power of two.
        arrays = combine([each[:half] for each in arrays], [each[half:] for each in arrays])
    arrays = [each[0] for each in arrays]
    if fold.keep_dims:
        axes = tuple(range(len(inputs[0].shape))) if fold.axis is None else fold.axis
        arrays = [np.expand_dims(each, axes) for each in arrays]
    return [_tensor(array, each.dtype) for array, each in zip(arrays, inputs, strict=True)]


def _scan(fold: FoldOp, inputs: Sequence[tl.tensor], combine: Combine) -> list[tl.tensor]:
    arrays, distance = [_lines(each, fold.axis) for each in inputs], 1
    while distance < len(arrays[0]):
        earlier, later = [each[:-distance] for each in arrays], [each[distance:] for each in arrays]
        for array, combined in zip(later, combine(earlier, later), strict=True):
            array[...] = combined
        distance *= 2
    return [
        _tensor(np.moveaxis(array, 0, fold.axis), each.dtype)
        for array, each in zip(arrays, inputs, strict=True)
    ]


def _built_in(run: Method, ufunc: np.ufunc, usual: Method, fold: FoldOp, tensor: tl.tensor) -> Any:
    if not is_narrow(tensor.dtype):
        return usual(fold, tensor)
    return run(fold, [tensor], _by_operator(ufunc, tensor.dtype))


def _custom(run: Method, usual: Method, fold: FoldOp, inputs: Sequence[tl.tensor]) -> Any:
    if not any(is_narrow(each.dtype) for each in inputs):
        return usual(fold, inputs)
    return run(fold, inputs, _by_function(fold, inputs))


def _min_max(usual: Method, fold: FoldOp, tensor: tl.tensor, **options: Any) -> Any:
    """NumPy knows float16. From Triton 3.9, bfloat16 comes here too, for its value and index."""
    check_computable("a comparison", tensor.dtype)
    if not tensor.dtype.is_bf16():
        return usual(fold, tensor, **options)
    value, index = usual(fold, compat.cast(tensor, tl.float32), **options)
    return compat.cast(value, tl.bfloat16), index


REDUCTIONS: dict[str, Method] = {
    "sum": functools.partial(_built_in, _reduce, np.add),
    "min_max": _min_max,
    "generic_reduce": functools.partial(_custom, _reduce),
}
SCANS: dict[str, Method] = {
    "cumsum": functools.partial(_built_in, _scan, np.add),
    "cumprod": functools.partial(_built_in, _scan, np.multiply),
    "generic_scan": functools.partial(_custom, _scan),
}
