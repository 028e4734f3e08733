"""The fused products of 8-bit floats. The products themselves are torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._base import compat
from .gathers import gather_rows
from .op_call import OpCall
from .reductions import scatter_sum


def _product(call: OpCall, a: Tensor, b: Tensor, *more: object) -> Tensor:
    """Multiplies with torch's kernel. If that fails on one rank, all raise at their next round."""
    try:
        product = compat.scaled_mm(a.flatten(0, -2).contiguous(), b, *more)
    except RuntimeError as error:
        call.refuse(str(error))
    return product.view(*a.shape[:-1], product.shape[1])


def fused_all_gather_scaled_matmul(
    shard: Tensor,
    bs: list[Tensor],
    a_scale: Tensor,
    b_scales: list[Tensor],
    gather_dim: int,
    group_name: str,
    biases: list[Tensor | None],
    result_scales: list[Tensor | None],
    out_dtypes: list[int | torch.dtype | None],
    use_fast_accum: list[bool],
) -> tuple[Tensor, list[Tensor]]:
    call = OpCall("fused_all_gather_scaled_matmul", group_name)
    call.index("gather_dim", gather_dim, shard.dim() - 1)
    lists = b_scales, biases, result_scales, out_dtypes, use_fast_accum
    if any(len(each) != len(bs) for each in lists):
        call.refuse("each list must have an entry for every B")
    whole = [
        size * call.size if dim == gather_dim else size for dim, size in enumerate(shard.shape)
    ]
    sharded = a_scale.shape == (*shard.shape[:-1], 1)
    if not sharded and a_scale.numel() != 1 and list(a_scale.shape[:-1]) != whole[:-1]:
        call.refuse("A_scale must have one element, or one for each row of the shard or of all A")

    a = gather_rows(call, shard.movedim(gather_dim, 0))
    if sharded or a_scale.numel() != 1:
        rows = a_scale.movedim(gather_dim, 0)
        a_scale = (gather_rows(call, rows) if sharded else rows).flatten(0, -2).contiguous()
    dtypes = compat.to_dtypes(out_dtypes)
    products = [
        _product(call, a, b, a_scale, *more)
        for b, *more in zip(
            bs, b_scales, biases, result_scales, dtypes, use_fast_accum, strict=True
        )
    ]
    call.agree()
    return a.movedim(0, gather_dim), [each.movedim(0, gather_dim) for each in products]


def fused_scaled_matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    reduce_op: str,
    scatter_dim: int,
    _scatter_dim_of_a: int,
    group_name: str,
    output_shape: Sequence[int],
    *more: object,
) -> Tensor:
    """``output_shape`` is that of the product, which A's need not show."""
    call = OpCall("fused_scaled_matmul_reduce_scatter", group_name)
    call.one_of("reduce_op", reduce_op, "sum", "avg")
    if a.dim() < 2 or b.dim() != 2 or torch.Size(output_shape[:-1]).numel() != a.shape[:-1].numel():
        call.refuse("A, B and output_shape must be those of a product of matrices")
    if a_scale.numel() != 1:
        call.shaped((*a.shape[:-1], 1), A_scale=a_scale)
        a_scale = a_scale.flatten(0, -2).contiguous()
    shape = (*output_shape[:-1], b.shape[1])
    call.index("orig_scatter_dim", scatter_dim, len(shape))
    call.divisible("the scattered dimension", shape[scatter_dim])
    partial = _product(call, a, b, a_scale, b_scale, *more).view(shape)
    if partial.itemsize == 1:
        call.refuse("8-bit floats cannot be reduced; give an out_dtype")
    return scatter_sum(call, partial, scatter_dim, reduce_op)


KERNELS = (fused_all_gather_scaled_matmul, fused_scaled_matmul_reduce_scatter)
