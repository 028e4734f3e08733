"""The ops that sum. One-shot, two-shot and multimem differ on a GPU only, so they share code."""

import torch
from torch import Tensor

from ...._api.tensors import is_symm_mem_tensor
from .op_call import OpCall, dense_copy

_SUMMED = (torch.float32, torch.bfloat16)


def _check_sum(
    call: OpCall, input: Tensor, reduce_op: str = "sum", out: Tensor | None = None
) -> int:
    """Checks the arguments of a sum, and returns the input's alignment."""
    call.contiguous(input=input)
    call.one_of("reduce_op", reduce_op, "sum")
    call.one_of("the dtype", input.dtype, *_SUMMED)
    if out is not None:
        call.contiguous(out=out)
        call.shaped(input.shape, out=out)
        call.same_dtype(input, out=out)
    return call.alignment("input", input)


def _sum_of(call: OpCall, input: Tensor) -> Tensor:
    """Sums over the ranks into a new tensor, so that the input stays as it is."""
    total = dense_copy(input)
    call.run("all_reduce", total, "sum")
    return total


def _all_reduce(call: OpCall, input: Tensor, reduce_op: str, out: Tensor | None = None) -> Tensor:
    _check_sum(call, input, reduce_op, out)
    if input.numel():
        call.join(input=input)
    total = _sum_of(call, input)
    return total if out is None else out.copy_(total)


def _all_reduce_in_place(call: OpCall, input: Tensor, reduce_op: str) -> Tensor:
    _check_sum(call, input, reduce_op)
    call.join(input=input)
    call.run("all_reduce", input, "sum")
    return input


def _copy_and_reduce(call: OpCall, buffer: Tensor, local: Tensor, op: str, out: Tensor) -> Tensor:
    alignment = _check_sum(call, buffer, op, out)
    call.contiguous(local_input=local)
    call.same_dtype(buffer, local_input=local)
    if local.numel() > buffer.numel():
        call.refuse("local_input must be no larger than symm_buffer")
    if buffer.numel():
        if call.alignment("local_input", local) != alignment:
            call.refuse("local_input and symm_buffer must have the same alignment")
        call.join(symm_buffer=buffer)
    # A symmetric local_input could overlap the buffer.
    source = dense_copy(local) if is_symm_mem_tensor(local) else local
    buffer.view(-1)[: local.numel()].copy_(source.view(-1))
    return out.copy_(_sum_of(call, buffer))


def one_shot_all_reduce(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    return _all_reduce(OpCall("one_shot_all_reduce", group_name), input, reduce_op)


def one_shot_all_reduce_out(input: Tensor, reduce_op: str, group_name: str, out: Tensor) -> Tensor:
    return _all_reduce(OpCall("one_shot_all_reduce_out", group_name), input, reduce_op, out)


def one_shot_all_reduce_copy(buffer: Tensor, local: Tensor, op: str, group_name: str) -> Tensor:
    call = OpCall("one_shot_all_reduce_copy", group_name)
    return _copy_and_reduce(call, buffer, local, op, local.new_empty(local.shape))


def one_shot_all_reduce_copy_out(
    buffer: Tensor, local: Tensor, op: str, group_name: str, out: Tensor
) -> Tensor:
    return _copy_and_reduce(
        OpCall("one_shot_all_reduce_copy_out", group_name), buffer, local, op, out
    )


def two_shot_all_reduce_(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    return _all_reduce_in_place(OpCall("two_shot_all_reduce_", group_name), input, reduce_op)


def two_shot_all_reduce_out(input: Tensor, reduce_op: str, group_name: str, out: Tensor) -> Tensor:
    call = OpCall("two_shot_all_reduce_out", group_name)
    if _check_sum(call, input, reduce_op, out) > call.alignment("output", out):
        call.refuse("the alignment of output must be at least that of input")
    call.join(input=input)
    return out.copy_(_sum_of(call, input))


def multimem_all_reduce_(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    return _all_reduce_in_place(OpCall("multimem_all_reduce_", group_name), input, reduce_op)


def multimem_one_shot_all_reduce(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    return _all_reduce(OpCall("multimem_one_shot_all_reduce", group_name), input, reduce_op)


def multimem_one_shot_all_reduce_out(
    input: Tensor, reduce_op: str, group_name: str, out: Tensor
) -> Tensor:
    return _all_reduce(
        OpCall("multimem_one_shot_all_reduce_out", group_name), input, reduce_op, out
    )


def _reduce_to(call: OpCall, root: int, input: Tensor) -> Tensor:
    """Returns the sum on the root, and a tensor of no use on other ranks."""
    total = dense_copy(input)
    call.run("reduce", total, root, "sum")
    return total


def multimem_one_shot_reduce_out(
    input: Tensor, reduce_op: str, root: int, group_name: str, out: Tensor
) -> Tensor:
    call = OpCall("multimem_one_shot_reduce_out", group_name)
    call.index("root", root, call.size)
    _check_sum(call, input, reduce_op, out if call.rank == root else None)
    call.join(input=input)
    total = _reduce_to(call, root, input)
    return out.copy_(total) if call.rank == root else out


def _check_tiles(call: OpCall, in_tile: Tensor, out_tile: Tensor, reduce_op: str) -> None:
    call.one_of("reduce_op", reduce_op, "sum")
    if in_tile.dim() != 2:
        call.refuse("only 2D tiles are supported")
    call.one_of("the dtype", in_tile.dtype, *_SUMMED, torch.float16)
    call.same_dtype(in_tile, out_tile=out_tile)
    call.shaped(in_tile.shape, out_tile=out_tile)
    if in_tile.stride() != out_tile.stride():
        call.refuse(f"the tiles' strides differ: {in_tile.stride()} and {out_tile.stride()}")


def tile_reduce(
    in_tile: Tensor, out_tile: Tensor, root: int, group_name: str, reduce_op: str = "sum"
) -> None:
    call = OpCall("tile_reduce", group_name)
    _check_tiles(call, in_tile, out_tile, reduce_op)
    call.index("root", root, call.size)
    call.join(in_tile=in_tile, out_tile=out_tile)
    total = _reduce_to(call, root, in_tile)
    if call.rank == root:
        out_tile.copy_(total)


def multi_root_tile_reduce(
    tiles: list[Tensor], out_tile: Tensor, roots: list[int], group_name: str, reduce_op: str = "sum"
) -> None:
    call = OpCall("multi_root_tile_reduce", group_name)
    if len(roots) != len(tiles) or len(set(roots)) != len(roots):
        call.refuse(f"each of the {len(tiles)} tiles needs a root of its own, but roots is {roots}")
    for tile, root in zip(tiles, roots, strict=True):
        call.index("each root", root, call.size)
        _check_tiles(call, tile, out_tile if root == call.rank else tile, reduce_op)
    call.join(out_tile=out_tile, **{f"in_tiles[{at}]": tile for at, tile in enumerate(tiles)})
    call.group.gather(f"{call.name} to {roots}", b"", call.timeout)
    totals = {root: _reduce_to(call, root, tile) for tile, root in zip(tiles, roots, strict=True)}
    if call.rank in totals:
        out_tile.copy_(totals[call.rank])


def reduce_scatter_out(input: Tensor, group_name: str, split_last_dim: bool, out: Tensor) -> Tensor:
    call = OpCall("reduce_scatter_out", group_name)
    vector = _check_sum(call, input) // input.itemsize
    call.contiguous(output=out)
    call.same_dtype(input, output=out)
    if input.dim() != 1 and not (split_last_dim and input.dim()):
        call.refuse(f"input has {input.dim()} dimensions; it must be 1D unless split_last_dim")
    call.divisible("the last dimension", input.shape[-1], vector)
    call.shaped((*input.shape[:-1], input.shape[-1] // call.size), output=out)
    call.join(input=input)
    pieces = input.unflatten(-1, (call.size, out.shape[-1])).movedim(-2, 0).contiguous()
    call.run("reduce_scatter", out, pieces, "sum")
    return out


def _reduce_scatter(call: OpCall, tensor: Tensor, reduce_op: str) -> Tensor:
    """Reduces and scatters along the first dimension. As in ``torch.sum``, integers give int64."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        call.one_of("reduce_op, for integers,", reduce_op, "sum")
        tensor = tensor.long()
    out = tensor.new_empty(tensor.shape[0] // call.size, *tensor.shape[1:])
    call.run("reduce_scatter", out, tensor, reduce_op)
    return out


def _low_contention_reduce_scatter(tensor: Tensor, reduce_op: str, group_name: str) -> Tensor:
    call = OpCall("_low_contention_reduce_scatter", group_name)
    call.one_of("reduce_op", reduce_op, "sum", "avg")
    if tensor.dim() == 0:
        call.refuse("tensor must have a dimension to scatter")
    call.divisible("the first dimension", tensor.shape[0])
    if is_symm_mem_tensor(tensor):
        call.join(tensor=tensor)
    return _reduce_scatter(call, tensor, reduce_op)


def fused_matmul_reduce_scatter(
    a: Tensor, b: Tensor, reduce_op: str, scatter_dim: int, group_name: str
) -> Tensor:
    call = OpCall("fused_matmul_reduce_scatter", group_name)
    call.one_of("reduce_op", reduce_op, "sum", "avg")
    call.multipliable(a, [b])
    call.index("scatter_dim", scatter_dim, a.dim())
    call.divisible("the scattered dimension", (*a.shape[:-1], b.shape[1])[scatter_dim])
    return scatter_sum(call, a @ b, scatter_dim, reduce_op)


def scatter_sum(call: OpCall, partial: Tensor, dim: int, reduce_op: str) -> Tensor:
    pieces = partial.movedim(dim, 0).contiguous()
    return _reduce_scatter(call, pieces, reduce_op).movedim(0, dim).contiguous()


KERNELS = (
    _low_contention_reduce_scatter,
    fused_matmul_reduce_scatter,
    multi_root_tile_reduce,
    multimem_all_reduce_,
    multimem_one_shot_all_reduce,
    multimem_one_shot_all_reduce_out,
    multimem_one_shot_reduce_out,
    one_shot_all_reduce,
    one_shot_all_reduce_copy,
    one_shot_all_reduce_copy_out,
    one_shot_all_reduce_out,
    reduce_scatter_out,
    tile_reduce,
    two_shot_all_reduce_,
    two_shot_all_reduce_out,
)
