"""Operands that overlap, are strided, or have flags that torch applies lazily."""

import pytest
import torch
import torch.distributed as dist

import symmem
from tests.support import kernel
from tests.support.ranks import run_on
from tests.torch.process_group.programs import all_gather_single, reduce_scatter_single


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_inputs_are_read_as_they_were_however_the_output_overlaps_them(hosts):
    def body(rank):
        for count, new in [(10, torch.empty), (1_300_000, torch.empty), (50_000, symmem.empty)]:
            for step, shift in [(1, 3), (2, 4), (1, count)]:
                start = [torch.arange(8 * count, dtype=torch.int32) * (each + 1) for each in (0, 1)]

                def part(base, at, length, step=step):
                    return base[at : at + length * step : step]

                def fresh(start=start, new=new):
                    return new(len(start[rank]), dtype=torch.int32).copy_(start[rank])

                small = [part(each, shift, count) for each in start]
                large = [part(each, 0, 2 * count).chunk(2)[rank] for each in start]

                base = fresh()
                all_gather_single(out := part(base, 0, 2 * count), part(base, shift, count))
                assert torch.equal(out, torch.cat(small))
                base = fresh()
                reduce_scatter_single(out := part(base, shift, count), part(base, 0, 2 * count))
                assert torch.equal(out, sum(large))
                base = fresh()
                dist.reduce_scatter(
                    out := part(base, shift, count), list(part(base, 0, 2 * count).chunk(2))
                )
                assert torch.equal(out, sum(large))
                base = fresh()
                dist.all_to_all_single(
                    out := part(base, shift, 2 * count), part(base, 0, 2 * count)
                )
                assert torch.equal(out, torch.cat(large))

        dist.all_reduce((base := torch.ones(200_000)).unfold(0, 3, 1))
        assert base.unique().tolist() == [2]
        twice = torch.ones(1)
        dist.group.WORLD.allreduce_coalesced([twice, twice]).wait()
        assert twice.item() == 2

    run_on(hosts, body, timeout=120)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_negated_and_conjugated_views_on_one_rank(hosts):
    def body(rank):
        for values, view in [
            (torch.tensor([1.0, -2.0, 3.0]), torch._neg_view),
            (torch.tensor([1, -2, 3]), torch._neg_view),
            (torch.tensor([1 + 2j, -3j]), torch.conj),
            (torch.tensor([1 + 2j, -3j]), lambda tensor: torch._neg_view(tensor.conj())),
        ]:

            def like(source, view=view):
                return view(torch.empty_like(source)).copy_(source) if rank else source.clone()

            dist.group.WORLD.allreduce([tensor := like(values)]).wait()
            assert torch.equal(tensor, 2 * values)
            reduce_scatter_single(out := like(values * 0), like(values.repeat(2)))
            assert torch.equal(out, 2 * values)
            for sender in (0, 1):
                tensor = like(values * (rank == sender))
                world = dist.group.WORLD
                (world.send if rank == sender else world.recv)([tensor], 1 - rank, 0).wait()
                assert torch.equal(tensor, values)

    run_on(hosts, body, timeout=120)


def test_symmem_ops_refuses_a_negated_view_on_all_ranks():
    def body(rank):
        tensor = symmem.full((4,), 1.0)
        with pytest.raises((symmem.AsymmetryError, symmem.InvalidArgumentError), match="negated"):
            symmem.ops.all_reduce(torch._neg_view(tensor) if rank else tensor)
        assert tensor.tolist() == [1] * 4

    run_on("aa", body, timeout=120)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_an_average_does_not_overflow_and_premul_sum_scales_each_rank(hosts):
    def body(rank):
        dist.all_reduce(half := torch.full((3,), 60_000.0, dtype=torch.float16), dist.ReduceOp.AVG)
        assert half.tolist() == [60_000] * 3
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            for factor in (rank + 0.5, torch.tensor([rank + 0.5], dtype=dtype)):
                op, tensor = dist._make_nccl_premul_sum(factor), torch.full((3,), 2.0, dtype=dtype)
                reduce_scatter_single(out := tensor.new_zeros(1), tensor, op)
                assert (out.tolist(), tensor.tolist()) == ([9], [2] * 3)
                dist.reduce(tensor, 1, op)
                assert tensor.tolist() == [9 if rank == 1 else 2] * 3

    run_on(hosts, body, timeout=120)


@pytest.mark.parametrize("hosts", ["aa", "aaa"])
@pytest.mark.parametrize("hindrance", [None, "forbidden", "strided", "one sends little"])
def test_large_pieces_are_pulled_or_else_staged(hosts, hindrance):
    def body(rank):
        size, last = len(hosts), rank == len(hosts) - 1
        if hindrance == "forbidden" and last:
            kernel.forbid_reading_other_processes()

        def piece(sender, receiver):
            little = hindrance == "one sends little" and sender == 0
            values = torch.arange(5 if little else 70_001 + 50_000 * sender) + 7 * sender + receiver
            return values.repeat_interleave(2)[::2] if hindrance == "strided" and last else values

        for _ in range(25):  # Enough for the tuners to try pulling.
            outputs = [torch.zeros_like(piece(sender, rank)) for sender in range(size)]
            dist.all_to_all(outputs, [piece(rank, receiver) for receiver in range(size)])
            assert all(torch.equal(out, piece(sender, rank)) for sender, out in enumerate(outputs))
            dist.all_gather(outputs, piece(rank, 9))
            assert all(torch.equal(out, piece(sender, 9)) for sender, out in enumerate(outputs))

    run_on(hosts, body)
