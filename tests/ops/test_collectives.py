"""symmem.ops on the CPU, against results that each rank works out for itself."""

import itertools

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import _C, ops
from symmem._runtime.context import context
from symmem.testing import assert_all_freed, run_ranks

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
OPS = ["sum", "avg", "prod", "min", "max"]
WORKSPACE = 512 * 1024


def data_of(rank, count, dtype):
    generator = torch.Generator().manual_seed(rank * 1000 + count)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(count, generator=generator).to(dtype)
    return torch.randint(-100, 100, (count,), generator=generator).to(dtype)


def reduced(world, count, dtype, op):
    """In rank order, with 16-bit floats in float32: the very bits that symmem promises."""
    wide = torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype
    total, *others = (data_of(rank, count, dtype).to(wide) for rank in range(world))
    step = {"prod": torch.mul, "min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    for other in others:
        total = step(total, other)
    if op == "avg":
        total = total.div(world, rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)


def symmetric(tensor):
    return symmem.empty_like(tensor).copy_(tensor)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_reductions_give_the_exact_bits(world):
    def body(rank):
        for dtype, op, count in itertools.product(FLOATS + INTEGERS, OPS, [0, 1, 67, 1000]):
            tensor = symmetric(data_of(rank, count, dtype))
            assert ops.all_reduce(tensor, op) is tensor
            assert torch.equal(tensor, reduced(world, count, dtype, op)), (dtype, op, count)

            tensor = data_of(rank, count * world, dtype)
            expected = reduced(world, count * world, dtype, op).view(world, count)[rank]
            for out, source in [
                (torch.empty(count, dtype=dtype), symmetric(tensor)),
                (symmem.empty(count, dtype=dtype), tensor),
            ]:
                assert torch.equal(ops.reduce_scatter(out, source, op), expected), (dtype, op)
        del tensor, out, source
        assert_all_freed()

    run_ranks(body, world)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_movements_with_either_side_symmetric(world):
    def body(rank):
        dtypes = [torch.float32, torch.uint8, torch.complex64, torch.bool]
        for dtype, count in itertools.product(dtypes, [0, 1, 33, 100_000]):
            everyone = [data_of(peer, count * world, dtype) for peer in range(world)]
            own = everyone[rank]
            assert torch.equal(ops.broadcast(symmetric(own), world - 1), everyone[-1])
            # The third pair has a different side symmetric on rank 0, so it must be staged.
            for make_out, make_in in [
                (symmetric, torch.clone),
                (torch.clone, symmetric),
                (symmetric, torch.clone) if rank == 0 else (torch.clone, symmetric),
            ]:
                gathered = ops.all_gather(make_out(own.repeat(world)), make_in(own))
                assert torch.equal(gathered, torch.cat(everyone))
                swapped = ops.all_to_all(make_out(own), make_in(own))
                pieces = [theirs.view(world, count)[rank] for theirs in everyone]
                assert torch.equal(swapped, torch.cat(pieces))

    run_ranks(body, world)


def on_any_tensors(call, *arguments):
    rules = _C.collectives.OperandRules.ANY_CPU_TENSOR
    _C.collectives.run(call, context.groups.resolve(None), arguments, rules, 30.0)


@pytest.mark.parametrize("world", [2, 3])
def test_ordinary_tensors_three_and_a_half_times_the_workspace(world):
    def body(rank):
        context.groups.resolve(None)  # That makes the workspace.
        assert WORKSPACE <= symmem.memory_stats().internal_bytes < 1.01 * WORKSPACE
        count = WORKSPACE * 7 // 2 // 4 + 1
        everyone = [data_of(peer, count * world, torch.float32) for peer in range(world)]
        total = reduced(world, count * world, torch.float32, "sum")

        # Symmetric on rank 0 alone, then nowhere, then strided.
        for tensor in [
            symmetric(everyone[rank]) if rank == 0 else everyone[rank].clone(),
            everyone[rank].clone(),
            everyone[rank].repeat_interleave(2)[::2],
        ]:
            on_any_tensors("all_reduce", tensor, "sum")
            assert torch.equal(tensor, total)
        tensor = everyone[rank].clone()
        on_any_tensors("reduce", tensor, 1, "sum")
        assert torch.equal(tensor, total if rank == 1 else everyone[rank])
        on_any_tensors("broadcast", tensor, 1)
        assert torch.equal(tensor, total)
        out = torch.empty(count)
        on_any_tensors("reduce_scatter", out, everyone[rank], "sum")
        assert torch.equal(out, total.view(world, count)[rank])
        assert symmem.memory_stats().internal_bytes < 1.01 * WORKSPACE

    run_ranks(body, world)


def test_tensors_that_are_not_what_their_memory_says():
    def body(rank):
        with torch.inference_mode():
            frozen = torch.ones(4)[::2]
        for tensor, total in [
            (frozen, [2, 2]),
            (torch.tensor([1j, 2j]).conj(), [-2j, -4j]),
            (torch.tensor([3j]).conj().imag, [-6]),
            (torch.ones(4, requires_grad=True)[::2], [2, 2]),
        ]:
            operand = tensor if rank == 0 else tensor.detach().clone()
            on_any_tensors("all_reduce", operand, "sum")
            assert operand.tolist() == total

    run_ranks(body, 2)


def test_views_overlaps_and_changing_partners():
    def body(rank):
        buffer = symmem.zeros(4, 100)
        buffer[rank + 1] = rank + 1  # A different offset on each rank.
        assert ops.all_reduce(buffer[rank + 1]).eq(3).all()
        assert buffer.sum() == 300

        buffer[rank] = rank + 5
        assert ops.all_gather(buffer[:2], buffer[rank])[:, 0].tolist() == [5, 6]
        assert ops.reduce_scatter(buffer[rank], buffer[:2]).eq(2 * (rank + 5)).all()

        line = symmetric(torch.arange(4.0) + 10 * rank)
        assert ops.all_to_all(line, line).tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
        line.copy_(torch.arange(4.0) + 10 * rank)
        assert ops.all_gather(line, line[1:3]).tolist() == [1, 2, 11, 12]

        a, b = symmem.full((8,), 1.0), symmem.full((8,), 10.0)
        ops.all_reduce(a), ops.all_reduce(b)
        assert ops.all_reduce(a if rank == 0 else b).eq(22).all()

        assert not symmem.rendezvous(buffer).get_signal_pad(rank).view(torch.int32).any()

    run_ranks(body, 2)


def test_an_empty_tensor_has_the_configured_timeout_too():
    def body(rank):
        symmem.collect()
        symmem.init(timeout=0.1)
        if rank == 0:
            with pytest.raises(symmem.PeerTimeoutError, match=r"within 0\.1 s"):
                ops.all_reduce(symmem.empty(0))

    run_ranks(body, 2)


def test_special_values_and_dtypes():
    def body(rank):
        for dtype, op in itertools.product(FLOATS, ["min", "max", "sum"]):
            values = [float("nan") if rank == 0 else 1, float("nan") if rank == 1 else 1]
            assert ops.all_reduce(symmetric(torch.tensor(values, dtype=dtype)), op).isnan().all()
        # Every 16-bit pattern, subnormals and infinities included, meets another.
        for dtype in (torch.float16, torch.bfloat16):
            bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
            both = [bits.view(dtype), bits.roll(1001).view(dtype)]
            torch.testing.assert_close(
                ops.all_reduce(symmetric(both[rank]), " Avg "),
                ((both[0].float() + both[1].float()) / 2).to(dtype),
                rtol=0, atol=0, equal_nan=True,
            )  # fmt: skip
        flags = ops.all_reduce(symmetric(torch.tensor([True, rank == 0, False])))
        assert flags.view(torch.uint8).tolist() == [1, 1, 0]
        assert ops.all_reduce(symmem.full((3,), 1 + 2j)).eq(2 + 4j).all()
        for dtype in (torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.bits8):
            tensor = symmem.empty(5, dtype=dtype)
            tensor.view(torch.uint8).fill_(rank + 1)
            assert ops.broadcast(tensor, 1).view(torch.uint8).eq(2).all()
            with pytest.raises(symmem.InvalidArgumentError, match="cannot reduce"):
                ops.all_reduce(tensor)

    run_ranks(body, 2)


def test_a_subgroup_numbers_its_own_ranks():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return None
        return ops.broadcast(symmem.full((2,), rank), 1, group.group_name).tolist()

    assert run_ranks(body, 3) == [None, [2, 2], [2, 2]]


def test_put_and_get_count_elements_from_the_handles_offset():
    def body(rank):
        buffer = symmem.zeros(2, 8, dtype=torch.int32)
        handle = symmem.rendezvous(buffer[1])
        ops.put(torch.full((3,), rank + 1, dtype=torch.int32), handle, 1 - rank, 5)
        handle.barrier()
        assert buffer.tolist() == [[0] * 8, [0] * 5 + [2 - rank] * 3]
        fetched = torch.empty(4, dtype=torch.int32)
        symmem.get(fetched, handle, 1 - rank, offset=4)
        assert fetched.tolist() == [0] + [rank + 1] * 3
        for offset in (5, -1):
            with pytest.raises(symmem.InvalidArgumentError, match="offset"):
                ops.get(fetched, handle, 0, offset)
        with pytest.raises(symmem.InvalidArgumentError, match="peer is 2"):
            ops.put(fetched, handle, 2)
        handle.barrier()

    run_ranks(body, 2)


def test_disagreements_and_mistakes_raise_everywhere_and_spoil_nothing():
    def body(rank):
        tensor = symmem.full((100,), 1.0)
        for call, names in [
            (lambda: ops.all_reduce(tensor[: 50 + 50 * rank]), "200 bytes(?s:.*)400 bytes"),
            (lambda: ops.all_reduce(tensor, ["sum", "max"][rank]), "sum(?s:.*)max"),
            (lambda: ops.broadcast(tensor, rank), "root 0(?s:.*)root 1"),
            (
                lambda: ops.all_reduce(tensor.view([torch.float32, torch.int32][rank])),
                "float32(?s:.*)int32",
            ),
            (
                lambda: ops.broadcast(tensor, 0) if rank else symmem.collect(),
                "rank 0: collect(?s:.*)rank 1: broadcast",
            ),
        ]:
            with pytest.raises(symmem.AsymmetryError, match=names):
                call()
        for call, message in [
            (lambda: ops.all_reduce(torch.ones(3)), "not in this rank's symmetric memory"),
            (lambda: ops.all_reduce(tensor[::2]), "contiguous"),
            (lambda: ops.all_reduce(tensor, "mean"), "op is 'mean'"),
            (lambda: ops.broadcast(tensor, 2), "root is 2"),
            (lambda: ops.all_gather(tensor, tensor), "out has 100 elements"),
            (lambda: ops.all_to_all(tensor[:3], tensor[3:6]), "multiple of the 2 ranks"),
            (lambda: ops.all_gather(tensor, torch.ones(50).int()), "float32, but tensor is int32"),
            (lambda: ops.all_gather(tensor, torch.ones(50, device="meta")), "dense"),
            (lambda: ops.all_gather(tensor, torch.ones(50).to_sparse()), "dense"),
        ]:
            with pytest.raises(symmem.InvalidArgumentError, match=message):
                call()
        with pytest.raises([TypeError, symmem.AsymmetryError][rank], match="failed on rank 0"):
            ops.all_reduce(tensor if rank else "tensor")
        assert ops.all_reduce(tensor).eq(2).all()

    run_ranks(body, 2)
