"""Asynchronous calls: overlap, order, futures, and what a Work holds."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._runtime import settling
from symmem.testing import run_ranks
from tests.support import kernel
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
def test_a_work_holds_no_symmetric_tensor_and_no_other_after_wait(hosts):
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
            assert [work.is_success() for work in works].count(False) == 1
            for work in works:
                with contextlib.suppress(symmem.AsymmetryError):
                    work.wait()
            assert not any(storage() is not None for storage in storages)

        kept = symmem.zeros(4)
        work = dist.all_reduce(kept, async_op=True)
        work.wait()
        symmem.free(kept)

        future = dist.all_reduce(kept := symmem.zeros(4), async_op=True).get_future()
        future.wait()
        del kept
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

    expected = {4: "allreduce_", 8: "allgather_", 12: "send"}
    assert run_ranks(body, 2, backend="symmem")[0] == expected


@pytest.mark.parametrize("new", [torch.full, symmem.full])
def test_a_result_outlives_its_tensor_whatever_the_timing(new):
    def body(rank):
        for finished_first in (False, True):
            for ask in (lambda work: work.get_future().wait(), lambda work: work.result()):
                work = dist.all_reduce(new((4, 30_000), 1.0)[1:, ::2].t(), async_op=True)
                if finished_first:
                    eventually(work.is_completed)
                (result,) = ask(work)
                assert (result.shape, result.unique().tolist()) == ((15_000, 3), [2])
                del work, result
        options = dist.AllreduceOptions()
        options.asyncOp = False
        future = dist.group.WORLD.allreduce([torch.ones(1)], options).get_future()
        assert future.wait()[0].item() == 2
        symmem.testing.assert_all_freed()

    run_ranks(body, 2, backend="symmem")


def test_a_report_names_the_work_that_pins_a_block_and_no_copy_is_made():
    def body(rank):
        before = kernel.private_bytes()
        work = dist.all_reduce(symmem.full((16 << 20,), 1.0), async_op=True)
        eventually(work.is_completed)
        stats = symmem.memory_stats()
        assert (stats.active_bytes, stats.pending_allocations) == (0, 1)
        assert kernel.private_bytes() - before < 16 << 20
        settling.SECONDS = 0
        with pytest.raises(symmem.testing.LeakError, match=r"the Work from .*test_work.py:\d+"):
            symmem.testing.assert_all_freed()
        work.wait()
        assert symmem.memory_stats().pending_bytes == 0

    run_ranks(body, 1, backend="symmem")


def test_a_call_goes_on_while_its_rank_holds_the_gil():
    def body(rank):
        tensor = torch.ones(1)
        dist.barrier()
        if rank == 1:
            time.sleep(0.1)
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            # Unlike CDLL, PyDLL keeps the GIL. This loop never gives it up.
            sys.setswitchinterval(100)
            sleep, value = ctypes.PyDLL(None).usleep, ctypes.c_float.from_address(tensor.data_ptr())
            assert any(sleep(1000) or value.value == 2 for _ in range(20_000))
        work.wait()

    run_ranks(body, 2, backend="symmem")


def test_a_blocked_receive_holds_up_no_other_message_and_no_callback():
    def body(rank):
        token = torch.zeros(1)
        if rank == 0:
            dist.irecv(torch.zeros(1), 1, tag=1).get_future().then(
                lambda _: dist.send(token, 1, tag=2)
            )
            dist.recv(token, 1, tag=3)
        else:
            time.sleep(0.1)
            dist.send(token, 0, tag=1)
            dist.recv(token, 0, tag=2)
            dist.send(token + 5, 0, tag=3)
        return token.item()

    assert run_ranks(body, 2, backend="symmem") == [5, 0]


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_future_has_its_calls_deadline(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        groups = [dist.new_group(), dist.new_group()]
        if rank == 0:
            for group in groups:
                group.set_timeout(timedelta(seconds=0.1))
            for work in (
                dist.irecv(torch.ones(1), group=groups[0]),
                dist.barrier(groups[1], async_op=True),
            ):
                future = work.get_future()
                for wait in (future.wait, future.wait, work.wait):
                    with pytest.raises(symmem.PeerTimeoutError, match=" timeout "):
                        wait()
                assert type(work.exception()) is symmem.PeerTimeoutError
        dist.barrier()

    run_ranks(body, 2, backend=None)


def test_an_inherited_work_fails_at_once_and_goes_on_in_the_parent():
    def body(rank):
        tensor, store = torch.ones(1), launcher_store()
        store.wait(["forked"] * rank)
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            if (child := os.fork()) == 0:
                try:
                    for wait in (work.wait, lambda: work.get_future().wait()):
                        with pytest.raises(symmem.InvalidArgumentError, match="parent"):
                            wait()
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
            store.set("forked", "")
        work.wait()
        return tensor.item()

    assert run_ranks(body, 2, backend="symmem") == [2, 2]


def test_a_call_and_its_future_end_when_no_thread_can_be_started():
    def body(rank):
        tensor, most = torch.ones(1), kernel.virtual_bytes() + (1 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, -1))
        value = dist.all_reduce(tensor, async_op=True).get_future().wait()[0].item()
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        return value

    assert run_ranks(body, 2, backend="symmem") == [2, 2]


@pytest.mark.parametrize("messages", [False, True])
def test_no_work_is_lost_to_an_interrupt(messages):
    def body(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        tensor, generator = torch.ones(1), random.Random(0)
        for _ in range(25):
            group, work = dist.new_group(backend="symmem", timeout=timedelta(seconds=5)), None
            with contextlib.suppress(KeyboardInterrupt, symmem.SymmemError):
                if rank == 0:
                    signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-4, 2e-3))
                for step in itertools.count(rank):
                    if messages:
                        work = (dist.irecv if step % 2 else dist.isend)(tensor, 1 - rank, group)
                    else:
                        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True)
                    work.wait()
            if work:
                eventually(work.is_completed)
            group.abort()
            dist.destroy_process_group(group)
            dist.barrier()

    run_ranks(body, 2)


def test_callbacks_may_wait_for_futures_in_any_number_and_for_their_own_work():
    def body(rank):
        everyone, alone = threading.Barrier(40), [dist.new_group([each]) for each in (0, 1)][rank]

        def again(_):
            everyone.wait()
            work.wait()
            return dist.all_reduce(torch.ones(1), group=alone, async_op=True).get_future().wait()

        launcher_store().wait(["ready"] * rank)
        work = dist.barrier(async_op=True)
        if rank == 0:
            futures = [work.get_future().then(again) for _ in range(40)]
            launcher_store().set("ready", "")
            assert [future.wait()[0].item() for future in futures] == [1] * 40
        work.wait()

    run_ranks(body, 2, backend="symmem")


def test_wait_includes_the_callbacks_and_its_timeout_holds_for_them():
    def body(rank):
        store, go_on, seen = launcher_store(), threading.Event(), []
        store.wait(["ready"] * rank)
        work = dist.barrier(async_op=True)
        if rank == 0:
            work.get_future().then(lambda _: seen.append(go_on.wait()))
            store.set("ready", "")
            eventually(work.is_completed)
            with pytest.raises(symmem.PeerTimeoutError, match="callbacks"):
                work.wait(timedelta(milliseconds=100))
            go_on.set()
        work.wait()
        return seen

    assert run_ranks(body, 2, backend="symmem") == [[True], []]


def test_an_interrupt_behind_a_queued_call_ends_the_group():
    def body(rank):
        group = dist.new_group()
        if rank == 0:
            dist.barrier(group, async_op=True)
            time.sleep(0.1)  # The background thread has it by then.
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(torch.ones(1), group=group)
            with pytest.raises(symmem.PeerTimeoutError, match="no more collectives"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()

    run_ranks(body, 2, backend="symmem")


def test_the_engines_threads_end_when_there_is_nothing_to_do():
    def body(rank):
        def use(group):
            for _ in range(200):
                dist.barrier(group, async_op=True).wait()

        for _ in range(5):
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(use, [dist.new_group()] * 2))
        assert "symmem-engine" in kernel.thread_names()
        eventually(lambda: "symmem-engine" not in kernel.thread_names())

    run_ranks(body, 2, backend="symmem")
