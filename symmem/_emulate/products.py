"""Matrix products on a GPU: they may have an ``out_dtype``, and take no integers."""

from typing import Any

import torch
from torch import Tensor

#: The name of each such overload, with that of the function which does the arithmetic.
OVERLOADS = {
    f"aten::{name}.{overload}": name
    for name in ("mm", "bmm", "addmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
}
#: These need cuBLAS. The last two arrive whole only in inference mode.
_ONLY_FOR_FLOATS = {
    *("mm", "bmm", "addmm", "addbmm", "baddbmm", "mv", "addmv", "dot", "vdot"),
    *("matmul", "linear"),
}


def refuse_integers(name: str, args: Any) -> None:
    if name.removesuffix("_") not in _ONLY_FOR_FLOATS:
        return
    operands = [each for each in args if isinstance(each, Tensor)]
    has_work = all(each.layout is torch.strided and each.numel() for each in operands)
    if has_work and not any(each.is_floating_point() or each.is_complex() for each in operands):
        raise NotImplementedError(f'"{name}" not implemented for {operands[0].dtype} on a GPU')


def multiply(name: str, *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """A GPU sums products of 16-bit floats in float32, so widening the operands gives the same."""
    *addend, first, second, out_dtype = args
    widens = first.dtype in (torch.float16, torch.bfloat16) and out_dtype == torch.float32
    if first.dtype != second.dtype:
        raise RuntimeError(f"{name}: input dtypes must be the same")
    if out_dtype != first.dtype and not widens:
        raise RuntimeError(
            f"{name}: out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
        )
    if any(each.dtype not in (first.dtype, out_dtype) for each in addend):
        raise RuntimeError(f"{name}: self dtype must match either out_dtype or mat1 dtype")
    operands = (each.to(out_dtype) for each in (*addend, first, second))
    result: Tensor = getattr(torch, name)(*operands, **scalars, out=out)
    return result
