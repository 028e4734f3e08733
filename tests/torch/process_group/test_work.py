"""Asynchronous calls: overlap, order, futures, and what a Work holds."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.support.ranks import eventually, launcher_store, pretend_host
from tests.torch.process_group.programs import all_gather_single

pytestmark = pytest.mark.every_torch


def test_an_async_call_runs_while_its_caller_does_something_else():
    def body(rank):
        store, tensor = launcher_store(), torch.ones(1 << 18)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            with pytest.raises(symmem.PeerTimeoutError, match="all_reduce did not finish"):
                work.wait(timedelta(milliseconds=10))
            store.set("returned", "")
            store.wait(["finished"])  # Rank 1 gets there only if the call goes on by itself.
            eventually(work.is_completed)
        else:
            store.wait(["returned"])
            dist.all_reduce(tensor)
            store.set("finished", "")
        return tensor.unique().tolist()

    assert run_ranks(body, 2, backend="symmem") == [[2], [2]]


def test_calls_keep_their_order_and_synchronous_ones_need_no_thread():
    def body(rank):
        tensor = torch.tensor([rank + 1.0], dtype=torch.float64)
        before = set(threading.enumerate())
        dist.all_reduce(tensor)
        dist.barrier()
        assert set(threading.enumerate()) <= before
        works = []
        for step in range(30):
            op = dist.ReduceOp.MAX if step % 2 else dist.ReduceOp.SUM
            works.append(dist.all_reduce(tensor, op, async_op=step % 7 != rank))
        for work in reversed(works):
            assert work is None or work.wait()
        return tensor.item()

    assert run_ranks(body, 3, backend="symmem") == [6 * 3**15] * 3


def test_futures_give_results_and_their_callbacks_may_communicate():
    def body(rank):
        def again(future):
            (tensor,) = future.value()
            return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

        tensor = torch.ones(3)
        assert dist.all_reduce(tensor, async_op=True).get_future().then(again).wait() is tensor
        assert tensor.tolist() == [4, 4, 4]

        outs = [torch.zeros(1), torch.zeros(1)]
        work = dist.all_gather(outs, torch.tensor([rank + 1.0]), async_op=True)
        work.wait()
        assert [out.item() for out in work.get_future().value()] == [1, 2]

        # Nobody keeps these tensors, and the calls finish before their futures are asked for.
        orphan = dist.all_reduce(torch.ones(2), async_op=True)
        view = dist.all_reduce(tensor[1:], async_op=True)
        dist.barrier()
        assert orphan.get_future().wait()[0].tolist() == [2, 2]
        assert view.result()[0].data_ptr() == tensor[1:].data_ptr()

        work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        work.wait()
        del tensor
        with pytest.raises(symmem.SymmemError, match="result has been freed"):
            work.get_future()

        failing = dist.all_reduce(torch.ones(rank + 1), async_op=True)
        with pytest.raises(symmem.AsymmetryError, match=r"rank 1: .* at .*test_work.py:\d+"):
            failing.get_future().wait()
        assert failing.is_completed()
        assert not failing.is_success()

    run_ranks(body, 2, backend="symmem")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_finished_work_holds_no_tensor(hosts):
    def calls(rank, new):
        yield dist.all_reduce(new(4), async_op=True)
        yield dist.broadcast(new(4), 0, async_op=True)
        yield all_gather_single(new(8), new(4), async_op=True)
        yield dist.reduce_scatter(new(4), [new(4), new(4)], async_op=True)
        yield dist.all_to_all_single(new(4), new(4), async_op=True)
        yield dist.all_reduce(new(4 + rank), async_op=True)  # This one fails.
        for size in (4, 1 << 18):
            yield dist.isend(new(size), 1) if rank == 0 else dist.irecv(new(size), 0)

    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        gc.disable()
        storages = []

        def watched(size):
            tensor = torch.ones(size)
            storages.append(weakref.ref(tensor.untyped_storage()))
            return tensor

        for new in (symmem.zeros, watched):
            works = list(calls(rank, new))
            eventually(lambda works=works: all(work.is_completed() for work in works))
            assert symmem.num_active_allocations() == 0
            assert not any(storage() is not None for storage in storages)
            assert [work.is_success() for work in works].count(False) == 1

        kept = symmem.zeros(4)
        work = dist.all_reduce(kept, async_op=True)
        work.wait()
        symmem.free(kept)

        future = dist.all_reduce(symmem.zeros(4), async_op=True).get_future()
        future.wait()
        assert symmem.num_active_allocations() == 1  # A future is the user's own reference.
        del future
        symmem.testing.assert_all_freed()

    run_ranks(body, 2, backend=None)


def test_a_pending_call_keeps_its_tensors_from_being_freed():
    def body(rank):
        store, tensors = launcher_store(), [symmem.full((100_000,), 1.0) for _ in range(3)]
        store.wait(["refused"] * rank)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]]
        works.append((dist.irecv if rank else dist.isend)(tensors[2], 1 - rank))
        if rank == 0:
            for queued in tensors[1:]:
                with pytest.raises(symmem.InUseError):
                    symmem.free(queued)
            store.set("refused", "")
        assert all(work.wait() for work in works)
        return [tensor[-1].item() for tensor in tensors]

    assert run_ranks(body, 2, backend="symmem") == [[2, 2, 1]] * 2


def test_a_recording_sees_the_backend_use_a_tensor():
    def body(rank):
        with symmem.record() as trace:
            reduced, gathered, sent = (symmem.zeros(size) for size in (1, 2, 3))
            dist.all_reduce(reduced)
            dist.all_gather(list(gathered.chunk(2)), torch.ones(1), async_op=True).wait()
            (dist.recv if rank else dist.send)(sent, 1 - rank)
            torch.ones(1)
        return {record.nbytes: record.last_operation for record in trace.held_after_last_use()}

    expected = dict.fromkeys((4, 8, 12), "a symmem operation")
    assert run_ranks(body, 2, backend="symmem") == [expected] * 2
