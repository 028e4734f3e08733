"""Each op against the same thing done with plain torch.distributed calls."""

import itertools
import warnings

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory

import symmem

from .support import eights, gathered, numbers, same, summed, symmetric, world

ops = torch.ops.symm_mem
FLOATS = (torch.float32, torch.bfloat16)


def case_all_reduces(rank):
    # The last shape is several times what one round can stage.
    for dtype, shape in [*itertools.product(FLOATS, [(0,), (3, 10)]), (torch.float32, (300_002,))]:
        own = numbers(*shape, dtype=dtype)
        total = summed(own)
        for op in (ops.one_shot_all_reduce, ops.multimem_one_shot_all_reduce):
            input = symmetric(own)
            result = op(input, "sum", world())
            same(result, total)
            same(input, own)
            assert not symmem.is_symm_mem_tensor(result)
        for op in (
            ops.one_shot_all_reduce_out,
            ops.multimem_one_shot_all_reduce_out,
            ops.two_shot_all_reduce_out,
        ):
            out = torch.empty_like(own)
            assert op(symmetric(own), "sum", world(), out) is out
            same(out, total)
        for op in (ops.two_shot_all_reduce_, ops.multimem_all_reduce_):
            input = symmetric(own)
            assert op(input, "sum", world()) is input
            same(input, total)

        buffer, out = symmetric(own + 1), torch.empty_like(own)
        same(ops.one_shot_all_reduce_copy(buffer, own, "sum", world()), total)
        same(buffer, own)
        assert ops.one_shot_all_reduce_copy_out(buffer, -own, "sum", world(), out) is out
        same(out, -total)


def case_sums_of_bfloat16_round_once(rank):
    input = symmetric(torch.full((2,), 1.0 if rank else 256.0, dtype=torch.bfloat16))
    same(ops.one_shot_all_reduce(input, "sum", world()), summed(input.float()).bfloat16())


def case_reduce_to_a_root(rank):
    own = numbers(4, 6)
    total = summed(own)
    for root in range(dist.get_world_size()):
        input, out = symmetric(own), torch.zeros(4, 6)
        assert ops.multimem_one_shot_reduce_out(input, "sum", root, world(), out) is out
        same(out, total if rank == root else torch.zeros(4, 6))
        same(input, own)


def case_tile_reduces(rank):
    size = dist.get_world_size()
    for dtype in (*FLOATS, torch.float16):
        own = numbers(8, 8, dtype=dtype)
        input, out = symmetric(own), symmetric(torch.zeros_like(own))
        ops.tile_reduce(input[2:6, 4:], out[2:6, 4:], 1, world())
        total, expected = summed(own), torch.zeros_like(own)
        if rank == 1:
            expected[2:6, 4:] = total[2:6, 4:]
        same(out, expected)
        same(input, own)

    roots = list(range(1, size))[::-1]
    tiles = [input[2 * root : 2 * root + 2, :3] for root in roots]
    ops.multi_root_tile_reduce(tiles, out.zero_()[:2, :3], roots, world())
    expected.zero_()
    if rank:
        expected[:2, :3] = total[2 * rank : 2 * rank + 2, :3]
    same(out, expected)


def case_reduce_scatters(rank):
    size = dist.get_world_size()
    for dtype, (shape, split) in itertools.product(
        FLOATS, [((64,), False), ((64,), True), ((2, 3, 32), True), ((0,), False)]
    ):
        own = numbers(*shape, dtype=dtype)
        out = own.new_empty(*shape[:-1], shape[-1] // size)
        assert ops.reduce_scatter_out(symmetric(own), world(), split, out) is out
        same(out, summed(own).tensor_split(size, dim=-1)[rank])

    own = numbers(8, 3)
    mine = summed(own).chunk(size)[rank]
    for input in (own, symmetric(own), own.T.contiguous().T):
        result = ops._low_contention_reduce_scatter(input, "sum", world())
        same(torch.ops._c10d_functional.wait_tensor(result), mine)
        same(ops._low_contention_reduce_scatter(input, "avg", world()), mine / size)
    same(ops._low_contention_reduce_scatter(own.int(), "sum", world()), mine.long())


def case_all_gathers(rank):
    for dtype in (*FLOATS, torch.int64):
        own = numbers(3, 4, dtype=dtype)
        whole = torch.cat(gathered(own))
        out = symm_mem.empty(whole.shape, dtype=dtype)
        assert ops.multimem_all_gather_out(own, world(), out) is out
        same(out, whole)
        out.zero_().chunk(dist.get_world_size())[rank].copy_(own)
        ops.multimem_all_gather_out(out.chunk(dist.get_world_size())[rank], world(), out)
        same(out, whole)
        for input in (own, symmetric(own), own.T.contiguous().T):
            same(ops._low_contention_all_gather(input, world()), whole)


def case_fused_all_gather_matmul(rank):
    shard = numbers(2, 3, 4)
    for dim in range(3):
        a = torch.cat(gathered(shard), dim=dim)
        bs = [torch.nn.Parameter(numbers(a.shape[-1], width, seed=width)) for width in (5, 1)]
        whole, products = ops.fused_all_gather_matmul(shard, bs, dim, world())
        same(whole, a)
        same(products, [a @ b for b in bs])
        whole, products = ops.fused_all_gather_matmul(shard, bs[:1], dim, world(), return_A=False)
        assert whole is None
        same(products, [a @ bs[0]])


def case_fused_matmul_reduce_scatter(rank):
    size = dist.get_world_size()
    a, b = numbers(4, 8, 3), numbers(3, 12, seed=1)
    total = summed(a @ b)
    for dim in range(3):
        mine = total.chunk(size, dim=dim)[rank]
        result = ops.fused_matmul_reduce_scatter(a, torch.nn.Parameter(b), "sum", dim, world())
        same(result, mine)
        assert result.is_contiguous()
        same(ops.fused_matmul_reduce_scatter(a, b, "avg", dim, world()), mine / size)


def case_broadcast_and_all_to_all(rank):
    own = numbers(8, 3, dtype=torch.int32)
    for root in range(dist.get_world_size()):
        input, expected = symmetric(own), own.clone()
        dist.broadcast(expected, root)
        assert ops.nvshmem_broadcast(input, root, world()) is input
        same(input, expected)
    out = symmetric(torch.zeros_like(own))
    dist.all_to_all_single(expected, own)
    assert ops.nvshmem_all_to_all(symmetric(own), out, world()) is out
    same(out, expected)


def exchanged(rows, splits):
    """The splits that arrive, and their rows, both by sender and then by expert."""
    size = dist.get_world_size()
    theirs = torch.empty_like(splits)
    dist.all_to_all_single(theirs, splits)
    sent, received = (each.view(size, -1).sum(1).tolist() for each in (splits, theirs))
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows[: sum(sent)], received, sent)
    return theirs, arrived


def case_all_to_all_vdev(rank):
    size = dist.get_world_size()
    for seed, row in enumerate([(), (3,), (2, 5)]):
        splits = numbers(size, dtype=torch.int64, seed=seed).clamp(min=0)
        own = numbers(8 * size, *row, dtype=torch.bfloat16)
        theirs, arrived = exchanged(own, splits)
        out = symmetric(torch.full_like(own, 99))
        table = symm_mem.empty(2, size, dtype=torch.int64)
        ops.all_to_all_vdev(symmetric(own), out, symmetric(splits), table, world())
        same(table, torch.stack([theirs, theirs.cumsum(0) - theirs]))
        same(out[: len(arrived)], arrived)
        assert out[len(arrived) :].eq(99).all()


def case_all_to_all_vdev_2d_and_back(rank):
    size, experts = dist.get_world_size(), 3
    for seed, align in enumerate([None, 1, 8]):
        splits = numbers(size, experts, dtype=torch.int64, seed=seed).clamp(min=0)
        splits[:, 1] = 0  # An expert that gets nothing still takes room.
        splits = splits.flatten()
        own = numbers(8 * size * experts, 2)
        theirs, arrived = exchanged(own, splits)
        runs = arrived.split(theirs.tolist())

        expected = torch.full((len(own) + 8 * experts, 2), 99.0)
        out, lengths, offsets, at = symmetric(expected), [], [], 0
        for expert in range(experts):
            first = at
            for run in runs[expert::experts]:
                expected[at : at + len(run)] = run
                lengths.append(len(run))
                offsets.append(at)
                at += len(run)
            while at == first or at % (align or 1):
                at += 1
        table, home = (symm_mem.empty(2, size * experts, dtype=torch.int64) for _ in range(2))
        ops.all_to_all_vdev_2d(symmetric(own), out, symmetric(splits), table, world(), align)
        same(table, torch.tensor([lengths, offsets]))
        same(out, expected)

        back = symmetric(torch.zeros_like(own))
        ops.all_to_all_vdev_2d_offset(out, back, table, home, world())
        same(home, torch.stack([splits, splits.cumsum(0) - splits]))
        same(back[: splits.sum()], own[: splits.sum()])
        assert not back[splits.sum() :].any()


def case_get_remote_tensors(rank):
    own = numbers(4, 6)
    expected = gathered(own)
    input = symmetric(own)
    views = ops.get_remote_tensors(input, world())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        corners = ops.get_remote_tensors(input[1:, 2:], world())
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, __file__)]
    del input  # These views own what they show.
    dist.barrier()
    same(views, expected)
    same(corners, [each[1:, 2:] for each in expected])


def case_put_and_get(rank):
    size = dist.get_world_size()
    own = numbers(10, dtype=torch.int8)
    first = gathered(own)[0]
    tensor = symmetric(own)
    handle = symm_mem.rendezvous(tensor, world())
    if rank == 0:
        ops.nvshmem_put(tensor[:6], size - 1)
    handle.barrier()
    same(tensor, torch.cat([first[:6], own[6:]]) if rank == size - 1 else own)
    if rank:
        ops.nvshmem_get(tensor, 0)
    handle.barrier()
    same(tensor, first)


def case_put_with_signal_passes_data_down_a_chain(rank):
    size = dist.get_world_size()
    own = numbers(1000)
    first = gathered(own)[0]
    tensor, flags = symmetric(own), symmetric(torch.zeros(4, dtype=torch.int64))
    handle = symm_mem.rendezvous(tensor, world())
    symm_mem.rendezvous(flags, world())
    pads = [handle.get_signal_pad(rank), handle.get_signal_pad(rank, [1], torch.int64, 1151)]
    for signal, sigpad in enumerate([*pads, flags[3:]], 1 << 40):
        if rank:
            ops.nvshmem_wait_for_signal(sigpad, signal, rank - 1)
            assert sigpad.view(torch.int64)[0] == signal
        same(tensor, first + rank)
        if rank + 1 < size:
            ops.nvshmem_put_with_signal(tensor.add_(1), sigpad, signal, rank + 1)
        tensor.copy_(own)
        dist.barrier()


def case_writes_of_32_bits(rank):
    words = torch.zeros(6, dtype=torch.uint32)
    assert ops.memset32_(words, 1, 2**32 - 1, 2) is words
    assert ops.stream_write_value32_(words, 5, 7) is words
    assert words.tolist() == [0, 2**32 - 1, 2**32 - 1, 0, 0, 7]

    # A word written into a peer's pad is a signal from this rank.
    size = dist.get_world_size()
    handle = symm_mem.rendezvous(symm_mem.empty(1), world())
    pad = handle.get_signal_pad((rank + 1) % size)
    _SymmetricMemory.stream_write_value32(pad, rank, 1)
    _SymmetricMemory.memset32(pad, offset=size + rank, val=1, count=1)
    for channel in (0, 1):
        handle.wait_signal((rank - 1) % size, channel)
    dist.barrier()


def case_scaled_products(rank):
    size = dist.get_world_size()
    a, b = eights(rank, 4, 8, 16), eights(9, 32, 16).T
    one, rows = torch.tensor(0.5), torch.arange(1.0, 33).view(4, 8, 1) + rank
    scales = [(one, one)]
    if torch.__version__ >= "2.13":  # On the CPU, torch 2.11 takes one scale for each tensor.
        scales.append((rows, torch.ones(1, 32)))
    for dim, (a_scale, b_scale) in itertools.product((0, 1), scales):
        products = [torch.empty(4, 8, 32) for _ in range(size)]
        dist.all_gather(products, (a.float() * a_scale) @ (b.float() * b_scale))
        whole, (product,) = ops.fused_all_gather_scaled_matmul(
            a, [b], a_scale, [b_scale], dim, world(), [None], [None], [torch.float32], [False]
        )
        shards = [eights(each, 4, 8, 16).float() for each in range(size)]
        assert torch.equal(whole.float(), torch.cat(shards, dim))
        assert torch.equal(product, torch.cat(products, dim))
        scattered = ops.fused_scaled_matmul_reduce_scatter(
            a, b, a_scale, b_scale, "sum", dim, dim, world(), [4, 8, 32], out_dtype=torch.float32
        )
        assert torch.equal(scattered, sum(products).chunk(size, dim)[rank])
