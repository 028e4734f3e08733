"""Bad calls, on two ranks. Each must raise symmem's own type, and leave the group usable."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory

import symmem
from symmem import AsymmetryError, InvalidArgumentError

from .support import numbers, raises, same, summed, symmetric, world

ops = torch.ops.symm_mem


def longs(*values):
    return symmetric(torch.tensor(values))


def case_arguments_that_torch_refuses(rank):
    g = world()
    x, y, plain = symmetric(numbers(4, 8)), symmetric(numbers(4, 8)), numbers(4, 8)
    flat, halves = x.view(-1), symm_mem.empty(8, dtype=torch.bfloat16)
    splits, table = longs(1, 1), longs([0, 0], [0, 0])
    words = torch.zeros(4, dtype=torch.uint32)
    pad = symm_mem.rendezvous(x, g).get_signal_pad(rank)
    before = x.clone(), y.clone()
    for pattern, op, *arguments in [
        ("input must be allocated with", ops.one_shot_all_reduce, plain, "sum", g),
        ("input must be contiguous", ops.one_shot_all_reduce, x.T, "sum", g),
        ("only sum", ops.two_shot_all_reduce_, x, "max", g),
        ("dtype is torch.int32", ops.multimem_all_reduce_, x.view(torch.int32), "sum", g),
        ("4-byte aligned", ops.one_shot_all_reduce, halves[:3], "sum", g),
        ("4-byte aligned", ops.two_shot_all_reduce_, halves[1:3], "sum", g),
        ("not the name of a process group", ops.one_shot_all_reduce, x, "sum", "nobody"),
        (r"out must be \[4, 8\]", ops.one_shot_all_reduce_out, x, "sum", g, plain[1:]),
        ("out must be torch.float32", ops.one_shot_all_reduce_out, x, "sum", g, plain.double()),
        ("no larger", ops.one_shot_all_reduce_copy_out, x[0], plain, "sum", g, plain[0]),
        ("same alignment", ops.one_shot_all_reduce_copy, x[0], flat[1:9], "sum", g),
        ("alignment of output", ops.two_shot_all_reduce_out, x[0], "sum", g, plain.view(-1)[1:9]),
        (r"root must be in \[0, 2\)", ops.multimem_one_shot_reduce_out, x, "sum", 2, g, plain),
        ("must be 1D", ops.reduce_scatter_out, x, g, False, plain[:2]),
        ("divisible by 8", ops.reduce_scatter_out, flat[:12], g, False, plain[0, :6]),
        (r"output must be \[4, 4\]", ops.reduce_scatter_out, x, g, True, plain[:2]),
        ("out must be allocated with", ops.multimem_all_gather_out, x[:2], g, plain),
        (r"out must be \[8, 8\]", ops.multimem_all_gather_out, plain, g, x),
        ("a dimension", ops._low_contention_all_gather, plain[0, 0], g),
        ("only sum or avg", ops._low_contention_reduce_scatter, plain, "min", g),
        ("divisible by 2", ops._low_contention_reduce_scatter, plain[:3], "sum", g),
        ("A must be a matrix", ops.fused_all_gather_matmul, plain[0], [plain.T], 0, g),
        ("gather_dim", ops.fused_all_gather_matmul, plain, [plain.T], -1, g),
        (r"B must be \[16, 4\]", ops.fused_all_gather_matmul, plain, [plain.T], 1, g),
        ("B must be a matrix", ops.fused_matmul_reduce_scatter, plain, plain[0], "sum", 0, g),
        ("scatter_dim", ops.fused_matmul_reduce_scatter, plain, plain.T, "sum", 2, g),
        ("divisible by 2", ops.fused_matmul_reduce_scatter, plain[:3], plain.T, "sum", 0, g),
        ("root must be in", ops.nvshmem_broadcast, x, -1, g),
        ("same number", ops.nvshmem_all_to_all, x, y[:2], g),
        ("only 2D", ops.tile_reduce, flat, flat, 0, g),
        ("strides differ", ops.tile_reduce, x[:, :4], y.view(8, 4)[:4], 0, g),
        ("root of its own", ops.multi_root_tile_reduce, [x, x], y, [1, 1], g),
        ("negative", ops.all_to_all_vdev, x, y, longs(1, -1), table, g),
        ("rows 3 to 5 of 4", ops.all_to_all_vdev, x, y, longs(3, 2), table, g),
        ("must be int64", ops.all_to_all_vdev, x, y, splits.view(torch.int32), table, g),
        ("must not overlap", ops.all_to_all_vdev, x, x[2:], splits, table, g),
        ("in_splits must be allocated", ops.all_to_all_vdev, x, y, splits.clone(), table, g),
        ("rows, of the same size", ops.all_to_all_vdev_2d, x, y.view(8, 4), splits, table, g),
        ("major_align", ops.all_to_all_vdev_2d, x, y, splits, table, g, 0),
        (r"must be \[2, 2\]", ops.all_to_all_vdev_2d, x, y, splits, table.view(-1), g),
        ("rows 4 to 5", ops.all_to_all_vdev_2d_offset, x, y, longs([1, 1], [0, 4]), table, g),
        ("rows -1 to 0", ops.all_to_all_vdev_2d_offset, x, y, longs([1, 1], [-1, 0]), table, g),
        ("x must be allocated with", ops.get_remote_tensors, plain, g),
        ("must be allocated with", ops.nvshmem_put, plain, 0),
        ("must be contiguous", ops.nvshmem_get, x.T, 0),
        ("peer is 2", ops.nvshmem_put, x, 2),
        ("peer is -1", ops.nvshmem_put_with_signal, x, pad, 1, -1),
        ("no rendezvous", ops.nvshmem_put_with_signal, symm_mem.empty(1), pad, 1, 0),
        ("8 aligned bytes", ops.nvshmem_put_with_signal, x, pad[1:], 1, 1 - rank),
        ("sigpad must", ops.nvshmem_wait_for_signal, words, 1, 0),
        ("flat, contiguous uint32", ops.memset32_, plain, 0, 1, 1),
        ("offset must be", ops.memset32_, words, -1, 1, 1),
        ("count must be", ops.memset32_, words, 0, 1, 0),
        ("exceeded", ops.memset32_, words, 2, 1, 3),
        ("val must be", ops.stream_write_value32_, words, 0, 2**32),
        ("exceeded", ops.stream_write_value32_, words, 4, 1),
    ]:
        with raises(InvalidArgumentError, pattern):
            op(*arguments)
    dist.barrier()
    same((x, y), before)
    same(ops.one_shot_all_reduce(x, "sum", g), summed(before[0]))


def case_one_ranks_mistake_is_every_ranks_verdict(rank):
    x, y = symmetric(numbers(4, 8)), symmetric(numbers(4, 8))
    before, table = y.clone(), longs([7, 7], [7, 7])
    kind = InvalidArgumentError if rank else AsymmetryError
    with raises(kind, r"rank 1: .*refusal_cases.py:\d+.*must be contiguous"):
        ops.one_shot_all_reduce(x.T if rank else x, "sum", world())
    with raises(kind, "out has 4 rows, but what it is sent needs 6"):
        ops.all_to_all_vdev(x, y, longs(1, 3), table, world())
    with raises(AsymmetryError, "rows of 32 bytes.*rows of 16 bytes"):
        shape = (8, 4) if rank else (4, 8)
        ops.all_to_all_vdev(x.view(shape), y.view(shape), longs(1, 1), table, world())
    with raises(AsymmetryError, "32 bytes.*64 bytes"):
        ops.two_shot_all_reduce_(y[: rank + 1], "sum", world())
    same(y, before)
    assert table.eq(7).all()
    same(ops.two_shot_all_reduce_(y, "sum", world()), summed(before))


def case_error_types_survive_the_trip_through_torch(rank):
    with raises(symmem.OutOfMemoryError, ""):
        symm_mem.empty(1 << 50, dtype=torch.uint8)
    with raises(InvalidArgumentError, "size is too large"):
        _SymmetricMemory.empty_strided_p2p((-1,), (1,), torch.uint8, torch.device("cpu"))
    with raises(AsymmetryError, r"400 bytes.*refusal_cases.py:\d+.*800 bytes"):
        symm_mem.rendezvous(symm_mem.empty(100 * (rank + 1)), world())
    with raises(InvalidArgumentError, "not the name of a process group"):
        ops._rendezvous(symm_mem.empty(1), "nobody")
    with raises(InvalidArgumentError, "group_name is missing"):
        _SymmetricMemory.rendezvous(symm_mem.empty(1))

    handle = symm_mem.rendezvous(symm_mem.empty(1), world())
    with raises(InvalidArgumentError, "dst_rank is 2"):
        handle.put_signal(2)
    with raises(InvalidArgumentError, "channel 1152 is outside"):
        handle.barrier(1152)
    handle.barrier(1151)
    with raises(symmem.PeerTimeoutError, r"refusal_cases.py:\d+"):
        handle.wait_signal(1 - rank, timeout_ms=20)
    dist.barrier()
    if rank == 0:
        with raises(symmem.StaleHandleError, "rank 1 has released"):
            handle.wait_signal(1)
        with raises(symmem.StaleHandleError, "rank 1 has released"):
            ops.nvshmem_wait_for_signal(handle.get_signal_pad(0), 1, 1)


def case_a_subgroups_barrier_checks_its_channel(rank):
    handle = symm_mem.rendezvous(symm_mem.empty(1), dist.new_group([0, 1]))
    for channel in (-1, 1152):
        with raises(InvalidArgumentError, f"channel {channel} is outside"):
            handle.barrier(channel)
    with raises(AsymmetryError, "channel 0.*channel 1"):
        handle.barrier(rank)
    handle.barrier(1151)


def case_a_pad_that_has_outgrown_its_allocation(rank):
    early = symm_mem.rendezvous(symm_mem.empty(1), world())
    usual = symm_mem.get_signal_pad_size()
    symm_mem.set_signal_pad_size(1 << 20)
    late = symm_mem.rendezvous(symm_mem.empty(1), world())
    assert late.get_signal_pad(1 - rank, [], torch.uint8).count_nonzero() == 0
    dist.barrier()
    late.barrier((1 << 17) - 1)
    with raises(InvalidArgumentError, "call set_signal_pad_size before allocating"):
        early.get_signal_pad(rank)
    early.barrier()
    symm_mem.set_signal_pad_size(usual)
