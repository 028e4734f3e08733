"""The ops that give every rank the same data."""

import torch
from torch import Tensor

from .... import ops
from ...._api.tensors import is_symm_mem_tensor
from .op_call import OpCall


def _gathered_shape(call: OpCall, tensor: Tensor) -> tuple[int, ...]:
    if tensor.dim() == 0:
        call.refuse("the input must have a dimension to gather along")
    return (tensor.shape[0] * call.size, *tensor.shape[1:])


def gather_rows(call: OpCall, tensor: Tensor) -> Tensor:
    """Gathers a tensor, which need not be symmetric, along its first dimension."""
    out = tensor.new_empty(_gathered_shape(call, tensor))
    call.run("all_gather", out, tensor)
    return out


def multimem_all_gather_out(input: Tensor, group_name: str, out: Tensor) -> Tensor:
    call = OpCall("multimem_all_gather_out", group_name)
    call.contiguous(input=input, out=out)
    call.shaped(_gathered_shape(call, input), out=out)
    call.same_dtype(input, out=out)
    call.alignment("out", out)
    call.join(out=out)
    return ops.all_gather(out, input, group_name)


def _low_contention_all_gather(tensor: Tensor, group_name: str) -> Tensor:
    call = OpCall("_low_contention_all_gather", group_name)
    if is_symm_mem_tensor(tensor):
        call.join(tensor=tensor)
    return gather_rows(call, tensor)


def fused_all_gather_matmul(
    shard: Tensor, bs: list[Tensor], gather_dim: int, group_name: str, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    """The results have the strides that torch's meta kernel promises to a compiler."""
    call = OpCall("fused_all_gather_matmul", group_name)
    contracted = gather_dim == shard.dim() - 1
    call.multipliable(shard, bs, call.size if contracted else 1)
    call.index("gather_dim", gather_dim, shard.dim())
    if contracted:
        a = torch.cat(list(gather_rows(call, shard.unsqueeze(0))), dim=-1)
        return a if return_A else None, [a @ b for b in bs]
    a = gather_rows(call, shard.movedim(gather_dim, 0))
    products = [(a @ b).movedim(0, gather_dim) for b in bs]
    return a.movedim(0, gather_dim) if return_A else None, products


def nvshmem_broadcast(input: Tensor, root: int, group_name: str) -> Tensor:
    call = OpCall("nvshmem_broadcast", group_name)
    call.contiguous(input=input)
    call.index("root", root, call.size)
    call.join(input=input)
    return ops.broadcast(input, root, group_name)


KERNELS = (
    _low_contention_all_gather,
    fused_all_gather_matmul,
    multimem_all_gather_out,
    nvshmem_broadcast,
)
