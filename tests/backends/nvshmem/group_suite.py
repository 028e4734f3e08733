"""The "cuda:symmem" process group, on a GPU and over the double."""

import contextlib
import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_all_freed
from tests.backends.contract.suite import run
from tests.torch.process_group.programs import all_gather_single, reduce_scatter_single

from .faults import expect_a_stop, run_to_a_fault

BOTH = "cpu:symmem,cuda:symmem"
Op = dist.ReduceOp


def five_collectives(make, group, rank, ranks, async_op):
    def finish(work):
        assert not async_op or work.wait()

    ramp = torch.arange(ranks * 6_001.0)
    rows = torch.stack([ramp + 10 * peer for peer in range(ranks)]).view(ranks, ranks, -1)
    tensor, out = make(ramp + 10 * rank), make(ramp)
    piece, options = tensor[:6_001], {"group": group, "async_op": async_op}

    def same(result, expected):
        assert torch.equal(result.cpu(), expected.reshape(-1))

    finish(all_gather_single(out, piece, **options))
    same(out, rows[:, 0])
    finish(dist.all_gather(list(out.chunk(ranks))[::-1], piece, **options))
    same(out, rows[:, 0].flip(0))
    finish(dist.all_to_all_single(out, tensor, **options))
    same(out, rows[:, rank])
    finish(reduce_scatter_single(out[:6_001], tensor, Op.MAX, **options))
    same(out[:6_001], rows[-1, rank])
    finish(dist.broadcast(out.copy_(tensor), group_src=1, **options))
    same(out, rows[1])
    finish(dist.all_reduce(tensor, **options))
    same(tensor, rows.sum(0))


class GroupContract:
    @pytest.mark.parametrize("async_op", [False, True])
    def test_the_five_collectives_on_any_cuda_tensor(self, backend, async_op):
        def body(rank):
            group = backend.new_group(BOTH)
            for make in (
                lambda values: values.to(backend.plain_device, copy=True),
                lambda values: symmem.empty_like(values, device="cuda").copy_(values),
            ):
                five_collectives(make, group, rank, 2, async_op)
            dist.destroy_process_group(group)
            assert_all_freed()

        run(backend, body, 2)

    def test_a_work_orders_streams_and_does_not_block(self, backend):
        def body(rank):
            group = backend.new_group(BOTH)
            tensor, other = (symmem.zeros(64, dtype=torch.uint8, device="cuda") for _ in range(2))
            dist.all_reduce(tensor, group=group)
            # CUDA loads a kernel at its first launch, and that may wait for one that is spinning.
            assert other.sum() == 0
            backend.delay(0)
            backend.fill(other, 0)
            if rank == 1:
                dist.barrier()
            with backend.new_stream():
                backend.delay(0.1)
                backend.fill(tensor, 1 + rank)
                work = dist.all_reduce(tensor, group=group, async_op=True)
                if rank == 0:
                    assert other.sum() == 0  # Its stream goes on.
            work.synchronize()
            if rank == 0:
                assert not work.is_completed()
                dist.barrier()
            assert tensor.eq(3).all()
            assert work.wait()
            assert work.is_completed()
            assert work.get_future().value()[0].data_ptr() == tensor.data_ptr()
            del tensor, other
            assert_all_freed()
            symmem.finalize()
            assert work.wait()

        run(backend, body, 2)

    def test_asynchronous_calls_are_captured(self, backend):
        def body(rank):
            group = backend.new_group(BOTH)
            tensor = symmem.full((8,), 1.0, device="cuda")
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            backend.synchronize()

            def work():
                first = dist.all_reduce(tensor, group=group, async_op=True)
                dist.all_reduce(tensor, group=group)
                first.wait()

            replay = backend.capture(work)
            replay()
            replay()
            assert tensor.eq(32).all()

        run(backend, body, 2)

    def test_calls_that_differ_stop_the_device(self, backend):
        def body(rank):
            group = backend.new_group(BOTH)
            tensor = symmem.full((8,), 1.0, device="cuda")
            with contextlib.suppress(symmem.SymmemError):  # Its kernel may find the fault at once.
                dist.all_reduce(tensor, Op.MAX if rank else Op.SUM, group)
            again = functools.partial(dist.all_reduce, tensor, group=group)
            expect_a_stop(backend, symmem.AsymmetryError, r"\.py:\d+.*sum.*max", again)

        run_to_a_fault(backend, body, 2)

    def test_a_work_that_timed_out_does_not_say_that_it_succeeded(self, backend):
        def body(rank):
            group = backend.new_group(BOTH)
            dist.all_reduce(tensor := symmem.full((8,), 1.0, device="cuda"), group=group)
            backend.synchronize()
            group.set_timeout(timedelta(seconds=0.2))
            if rank == 0:
                work = dist.all_reduce(tensor, group=group, async_op=True)
                telltale = r"all_reduce\(32 .*\.py:\d+.*rank 1 did not join"
                with pytest.raises(symmem.PeerTimeoutError, match=telltale):
                    work.wait(timedelta(seconds=60))
                calls = work.wait, work.is_completed
                expect_a_stop(backend, symmem.PeerTimeoutError, telltale, *calls)

        run_to_a_fault(backend, body, 2)
