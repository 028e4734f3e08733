"""Ranks that die, fork, exit, or are interrupted."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import die, eventually, launcher_store


def survivors(body, world, dead, **options):
    with pytest.raises(RankError) as caught:
        run_ranks(body, world, **options)
    assert caught.value.failures == dict.fromkeys(dead, "was killed by SIGKILL"), caught.value
    return caught.value.results


WAITS = {
    "barrier": lambda handle, group: handle.barrier(),
    "wait_signal": lambda handle, group: handle.wait_signal(2),
    "rendezvous": lambda handle, group: symmem.rendezvous(symmem.empty(1)),
    "all_reduce": lambda handle, group: symmem.ops.all_reduce(symmem.empty(1)),
    "collect": lambda handle, group: symmem.collect(),
    "group set-up": lambda handle, group: symmem.rendezvous(symmem.empty(1), group),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_killed_rank_is_named_to_those_that_wait(wait):
    def body(rank):
        symmem.init(timeout=30)  # So a PeerLostError cannot be the deadline's doing.
        group = dist.new_group([0, 1, 2])
        tensor = symmem.full((10,), rank)
        handle = symmem.rendezvous(tensor)
        if rank == 2:
            time.sleep(0.2)
            die()
        with pytest.raises(symmem.PeerLostError, match="rank 2 exited or was killed"):
            WAITS[wait](handle, group)
        with pytest.raises(symmem.PeerLostError):
            symmem.collect()
        assert handle.get_buffer(2, [10], tensor.dtype).eq(2).all()
        del tensor
        symmem.finalize()
        symmem.finalize()
        with pytest.raises(symmem.PeerLostError):
            symmem.rendezvous(symmem.empty(1))
        symmem.finalize()
        return kernel.mappings()

    before = set(os.listdir("/dev/shm"))
    assert survivors(body, 3, [2]) == {0: 0, 1: 0}
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "symmem" in name]


def test_the_symmem_backend_lets_even_a_first_rendezvous_notice_a_death():
    def body(rank):
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(symmem.PeerLostError, match="rank 1 exited"):
            symmem.rendezvous(symmem.empty(1))

    assert survivors(body, 2, [1], backend="symmem") == {0: None}


def test_survivors_return_a_dead_ranks_pages_but_not_those_in_view():
    def body(rank):
        store = launcher_store()
        tensor = symmem.full((16 * MIB,), rank + 1, dtype=torch.uint8)
        view = symmem.rendezvous(tensor).get_buffer(2, tensor.shape, tensor.dtype)
        if rank == 2:
            _never_shared = symmem.zeros(8 * MIB)
            die()
        if rank == 0:
            del tensor, view
        with pytest.raises(symmem.PeerLostError):
            symmem.collect()
        symmem.memory_stats()
        store.set(f"noticed {rank}", "")
        store.wait(["noticed 0", "noticed 1"])
        if rank == 1:
            assert 48 * MIB <= kernel.heap_pages() < 49 * MIB
            assert view.eq(3).all()
            del tensor, view
        eventually(lambda: symmem.memory_stats().pending_allocations == 0)
        store.set(f"done {rank}", "")
        store.wait(["done 0", "done 1"])
        return kernel.heap_pages() < MIB

    assert survivors(body, 3, [2]) == {0: True, 1: True}


def test_a_forked_child_does_not_hide_its_parents_death():
    def body(rank):
        symmem.init(timeout=30)
        handle = symmem.rendezvous(tensor := symmem.empty(1))
        if rank == 1:
            if (child := os.fork()) == 0:
                os.setsid()  # Out of the reach of run_ranks, for the moment.
                time.sleep(30)
                os._exit(0)
            eventually(lambda: os.getsid(child) == child)
            tensor.view(torch.int32).fill_(child)
            die()
        with pytest.raises(symmem.PeerLostError):
            handle.barrier(timeout_ms=20_000)
        os.kill(handle.get_buffer(1, [1], torch.int32).item(), signal.SIGKILL)  # It still lives.
        return True

    assert survivors(body, 2, [1]) == {0: True}


@pytest.mark.parametrize("strict", [False, True])
def test_a_forked_child_leaves_its_parent_unharmed(strict):
    def child(tensors, handle, pool):
        assert tensors[0].eq(7).all()
        assert (symmem.num_active_allocations(), handle.is_valid) == (0, False)
        with pytest.raises(symmem.StaleHandleError, match="forked"):
            handle.barrier()
        with pytest.raises(symmem.InvalidArgumentError, match="forked"):
            symmem.collect()
        tensors.clear()
        pool.empty_cache()
        if not strict:
            assert symmem.full((1000,), 9).sum() == 9000

    def body(rank):
        pool = symmem.MemPool()
        with symmem.use_mem_pool(pool):
            tensors = [symmem.full((1000,), 7), symmem.full((1000,), 7)]
        handle = symmem.rendezvous(tensors[0])
        if (pid := os.fork()) == 0:
            status = 1
            try:
                child(tensors, handle, pool)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        handle.barrier()
        assert all(symmem.ops.all_reduce(tensor).eq(14).all() for tensor in tensors)
        del tensors, pool
        assert_all_freed()

    run_ranks(body, 2, strict=strict)


@pytest.mark.parametrize("wait", ["barrier", "rendezvous", "collect", "group set-up"])
def test_ctrl_c_ends_a_wait_during_which_other_threads_ran(wait):
    def body(rank):
        group = dist.new_group([0, 1])
        handle = symmem.rendezvous(tensor := symmem.empty(1))
        if rank == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait](handle, group)
            with pytest.raises(symmem.PeerTimeoutError, match=r"no more collectives.*interrupted"):
                WAITS[wait](handle, group)
        dist.barrier()
        if rank == 1 and wait != "group set-up":
            with pytest.raises(
                symmem.PeerTimeoutError, match="rank 0 timed out or was interrupted"
            ):
                WAITS[wait](handle, group)
        dist.barrier()
        return tensor.fill_(1).item()

    assert run_ranks(body, 2) == [1, 1]


def test_a_fork_during_another_threads_first_release_leaves_the_child_able_to_release():
    def body(rank):
        symmem.init()
        threading.Thread(target=lambda: [symmem.empty(0).numel() for _ in range(2000)]).start()
        if (child := os.fork()) == 0:
            symmem.empty(10)
            os._exit(0)
        return os.waitpid(child, 0)[1]

    for _ in range(8):  # Only a process's first release is in question.
        assert run_ranks(body, 2, backend=None, timeout=30) == [0, 0]


def test_a_latecomer_does_not_write_into_an_interrupted_ranks_tensor():
    def body(rank):
        tensor = symmem.ops.all_reduce(symmem.full((64,), 1))
        if rank == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        for turn, error in enumerate([KeyboardInterrupt, symmem.PeerTimeoutError]):
            if rank == turn:
                with pytest.raises(error):
                    symmem.ops.all_reduce(tensor)
            dist.barrier()
        assert tensor.eq(2).all()

    run_ranks(body, 2)


def test_a_collective_inside_a_signal_handler_is_an_error_not_a_deadlock():
    def body(rank):
        symmem.collect()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: symmem.collect())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(symmem.SymmemError, match="inside another collective"):
                symmem.collect()

    run_ranks(body, 2)


def test_exit_is_clean_with_tensors_alive_and_a_daemon_thread_waiting():
    program = """
import threading, time, symmem
pool = symmem.MemPool()
with symmem.use_mem_pool(pool):
    tensor = symmem.zeros(10)
handle = symmem.rendezvous(tensor)
threading.Thread(target=handle.wait_signal, args=[0], daemon=True).start()
class Slow:
    def __del__(self, sleep=time.sleep): sleep(0.2)
slow = Slow()
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
