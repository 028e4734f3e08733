"""symmem's own calls in a group of its backend: one set-up and one life, but two sequences."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._bootstrap.bootstrap import Bootstrap
from symmem.testing import assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.ranks import launcher_store, pretend_host, run_on

pytestmark = pytest.mark.every_torch

STAGED = 200_000  # Elements enough to pass through the workspace in several rounds.


def counting_bootstraps():
    return mock.patch.object(Bootstrap, "connect", autospec=True, side_effect=Bootstrap.connect)


def backend_sum(value=1.0, group=None):
    dist.all_reduce(total := torch.full((STAGED,), value), group=group)
    return total.unique().item()


def own_sum(value=1.0, group=None):
    gathered = symmem.empty(dist.get_world_size(group), STAGED)
    symmem.ops.all_gather(gathered, torch.full((STAGED,), value), group=group)
    return gathered.sum(0).unique().item()


def meet(name):
    """A barrier that uses neither sequence."""
    launcher_store().set(f"{name}/{dist.get_rank()}", "")
    launcher_store().wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


@pytest.mark.parametrize(
    ("backend", "debug"), [("symmem", "OFF"), ("cpu:symmem,cuda:gloo", "OFF"), ("symmem", "DETAIL")]
)
def test_one_bootstrap_and_one_workspace_serve_both(backend, debug):
    def body(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        with counting_bootstraps() as bootstraps:
            dist.init_process_group(backend)
            workspace = symmem.memory_stats().internal_bytes
            assert own_sum() == backend_sum() == 2
            assert symmem.memory_stats().internal_bytes == workspace
        return bootstraps.call_count

    assert run_ranks(body, 2, backend=None) == [1, 1]


def test_across_hosts_one_bootstrap_serves_both_too():
    def body(rank):
        pretend_host("aaba"[rank])
        with counting_bootstraps() as bootstraps:
            dist.init_process_group("symmem")
            tensor = symmem.empty(1)
            for call in (symmem.rendezvous, symmem.ops.all_reduce):
                with pytest.raises(symmem.BackendUnavailableError, match="different hosts"):
                    call(tensor)
            with pytest.raises(symmem.AsymmetryError, match=r"rank 3: empty\(8 "):
                symmem.empty(1 + (rank == 3))
            assert backend_sum() == 4
            del tensor
            assert_all_freed()
            symmem.finalize()
        return bootstraps.call_count

    assert run_ranks(body, 4, backend=None, strict=True) == [1] * 4


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_an_unfinished_call_and_its_callback_do_not_hold_up_symmems_calls(hosts):
    """Rank 0 starts before each of symmem's calls, and the others only after it."""

    def start():
        future = dist.all_reduce(torch.ones(STAGED), async_op=True).get_future()
        return future.then(lambda done: backend_sum(done.value()[0].unique().item()))

    def body(rank):
        calls = [lambda: symmem.empty(1), symmem.collect, assert_all_freed]
        if hosts == "aa":
            calls += [own_sum, lambda: symmem.rendezvous(symmem.empty(1))]
        for call in calls:
            early = start() if rank == 0 else None
            call()
            assert (early or start()).wait() == len(hosts) ** 2

    run_on(hosts, body, strict=True)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_one_thread_uses_the_backend_while_another_calls_symmem(hosts):
    def own_calls():
        for step in range(30):
            if hosts == "aa":
                assert own_sum(-1.0 * step) == -2 * step
            else:
                symmem.empty(step)

    def body(rank):
        for _ in range(2):  # The second time, both threads find the group disconnected.
            with ThreadPoolExecutor(1) as pool:
                other = pool.submit(own_calls)
                assert [backend_sum(1.0 * step) for step in range(30)] == list(range(0, 60, 2))
                other.result()
            symmem.finalize()

    run_on(hosts, body, strict=True)


@pytest.mark.with_dynamo
def test_strict_allocations_by_ddp_and_between_its_buckets():
    def body(rank):
        os.environ["DDP_DISABLE_COMM_MEM"] = "0"
        layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(3)))
        model = torch.nn.parallel.DistributedDataParallel(
            layers, bucket_cap_mb=1, gradient_as_bucket_view=True
        )
        sums = []
        for layer in layers:
            layer.weight.register_hook(lambda _: sums.append(own_sum()))
        for _ in range(3):
            model(torch.full((600,), rank + 1.0)).sum().backward()
        assert sums == [2] * 9
        assert all(symmem.is_symm_mem_tensor(layer.weight.grad) for layer in layers)
        return [layer.weight.grad.sum().item() for layer in layers]

    first, second = run_ranks(body, 2, backend="symmem", strict=True)
    assert first == second


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("failure", ["timeout", "interrupt"])
@pytest.mark.parametrize("side", ["symmem", "backend"])
def test_a_failure_on_one_side_leaves_the_other_with_its_own_timeout(hosts, failure, side):
    def body(rank):
        short = 0.2 if failure == "timeout" else 60
        if side == "symmem":
            symmem.init(timeout=short)
            failing, other = symmem.collect, dist.barrier
        else:
            dist.group.WORLD.set_timeout(timedelta(seconds=short))
            failing, other = dist.barrier, symmem.collect
        if rank == 0:
            if failure == "interrupt":
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt if short == 60 else symmem.PeerTimeoutError):
                failing()
        meet("failed")
        with pytest.raises(symmem.PeerTimeoutError):
            failing()
        time.sleep(0.8 * rank)
        other()

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_after_finalize_either_side_connects_both(hosts):
    def body(rank):
        symmem.finalize()
        with counting_bootstraps() as bootstraps:
            early = dist.barrier(async_op=True) if rank == 0 else None
            symmem.collect()
            (early or dist.barrier(async_op=True)).wait()
        return bootstraps.call_count

    assert run_on(hosts, body) == [1, 1]


@pytest.mark.parametrize("first", [dist.barrier, symmem.collect])
def test_a_rank_that_gave_up_connecting_does_not_try_again_until_finalize(first):
    """Its next call would pair with the one that the late rank has yet to make."""

    def body(rank):
        symmem.finalize()
        if rank == 0:
            symmem.init(timeout=0.2)
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not join"):
                first()
            for call in (dist.barrier, symmem.collect):
                with pytest.raises(symmem.PeerTimeoutError, match="no more collectives"):
                    call()
            dist.group.WORLD.set_timeout(timedelta(seconds=60))
            symmem.finalize()
        meet("given up")
        return backend_sum(), own_sum()

    assert run_on("aa", body) == [(2, 2)] * 2


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_aborting_a_group_ends_symmems_calls_in_it_and_finalize_is_then_local(hosts):
    def body(rank):
        if rank == 0:
            threading.Timer(0.3, dist.group.WORLD.abort).start()
            with pytest.raises(symmem.InvalidArgumentError, match=r"aborted|destroyed"):
                symmem.collect()
            with pytest.raises(symmem.InvalidArgumentError, match="aborted"):
                symmem.collect()
            symmem.finalize()
        meet("aborted")
        if rank == 1:
            with pytest.raises(
                symmem.SymmemError, match=r"rank 0 (has left|gave up|.*interrupted)"
            ):
                symmem.collect()
            symmem.finalize()
        return kernel.mappings()

    assert run_on(hosts, body) == [0, 0]


def test_allocations_outlive_the_group_and_its_workspace():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.full((1,), rank))
        world = dist.group.WORLD
        dist.destroy_process_group()
        assert symmem.memory_stats().internal_bytes == 0
        with pytest.raises(symmem.InvalidArgumentError, match="destroyed"):
            symmem.rendezvous(tensor, world)
        handle.barrier()
        seen = handle.get_buffer(1 - rank, [1], tensor.dtype).item()
        dist.init_process_group("gloo")  # It has the old one's name.
        return seen, own_sum()

    assert run_on("aa", body) == [(1, 2), (0, 2)]


def test_a_forked_child_can_neither_use_nor_end_either_side():
    def body(rank):
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(symmem.InvalidArgumentError, match="parent"):
                    symmem.collect()
                dist.group.WORLD.abort()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], own_sum(), backend_sum()

    assert run_on("aa", body) == [(0, 2, 2)] * 2
