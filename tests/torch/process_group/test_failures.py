"""Ranks that disagree, come late, are interrupted or die."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, run_ranks
from tests.support.ranks import die, launcher_store, pretend_host
from tests.torch.process_group.programs import all_gather_single


def join(hosts, rank):
    pretend_host(hosts[rank])
    dist.init_process_group("symmem")


def ones(count, size=1):
    return [torch.ones(size) for _ in range(count)]


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
def test_ranks_that_disagree_all_hear_each_call_and_go_on(hosts):
    def body(rank):
        join(hosts, rank)
        size, last = len(hosts), len(hosts) - 1
        large = 2 << 20

        def all_reduce():
            dist.all_reduce(torch.ones(100))

        def all_to_all(rows):
            return lambda: dist.all_to_all_single(torch.ones(size), torch.ones(rows * size))

        usual = "all_reduce(400 bytes, float32, sum)"
        for common, common_text, odd, odd_text in [
            (all_reduce, usual, lambda: dist.all_reduce(torch.ones(200)), "all_reduce(800 bytes"),
            (all_reduce, usual, lambda: dist.all_reduce(torch.ones(100).int()), "int32"),
            (all_reduce, usual, lambda: dist.all_reduce(torch.ones(100), dist.ReduceOp.MAX), "max"),
            (all_reduce, usual, lambda: dist.all_reduce(torch.ones(large)), f"{4 * large} bytes"),
            (all_reduce, usual, dist.barrier, "barrier()"),
            (all_reduce, usual, lambda: dist.broadcast(torch.ones(100), 1), "root 1"),
            (all_reduce, usual, lambda: dist.gather(torch.ones(1), dst=0), "gather(4 bytes"),
            (all_reduce, usual, lambda: dist.all_reduce_coalesced(ones(2, 100)), "2 tensors"),
            (all_reduce, usual, lambda: dist.all_reduce(torch.ones(1).expand(9)), "expanded"),
            (all_reduce, usual, lambda: dist.broadcast(torch.ones(1), size), f"root is {size}"),
            (all_reduce, usual, lambda: all_gather_single(*ones(2)), "elements"),
            (all_reduce, usual, lambda: dist.all_gather(ones(1), *ones(1)), "list has 1 tensors"),
            (
                lambda: dist.all_gather(ones(size), torch.ones(1)),
                f"all_gather({size} x 4 bytes",
                lambda: dist.all_gather(ones(size, 2), torch.ones(2)),
                f"all_gather({size} x 8 bytes",
            ),
            (all_to_all(1), "all_to_all(float32)", all_to_all(2), f"rank {last} sends 8 bytes"),
        ]:
            with pytest.raises((symmem.AsymmetryError, symmem.InvalidArgumentError)) as raised:
                (odd if rank == last else common)()
            assert common_text in str(raised.value)
            assert odd_text in str(raised.value)
            assert "test_failures.py" in str(raised.value)
            assert rank == last or raised.type is symmem.AsymmetryError
            dist.all_reduce(count := torch.ones(1))
            assert count.item() == size

        for dtype, op in [
            (torch.float32, dist.ReduceOp.BAND),
            (torch.int32, dist._make_nccl_premul_sum(2.0)),
            (torch.float8_e5m2, dist.ReduceOp.SUM),
        ]:
            with pytest.raises(symmem.InvalidArgumentError):
                dist.all_reduce(torch.ones(1).to(dtype), op)
        with pytest.raises(symmem.InvalidArgumentError, match="add up to"):
            dist.all_to_all_single(torch.ones(size), torch.ones(size), None, [2] * size)

    run_ranks(body, len(hosts), backend=None)


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
def test_a_timeout_ends_the_group_and_no_other(hosts):
    def body(rank):
        join(hosts, rank)
        group, last = dist.new_group(), len(hosts) - 1
        group.set_timeout(timedelta(seconds=0.3))
        if rank != last:
            with pytest.raises((symmem.PeerTimeoutError, symmem.PeerLostError)) as raised:
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()
        group.set_timeout(timedelta(hours=1))
        with pytest.raises((symmem.PeerTimeoutError, symmem.PeerLostError)):
            dist.barrier(group)
        dist.destroy_process_group(group)
        return None if rank == last else (raised.type, str(raised.value))

    reports = run_ranks(body, len(hosts), backend=None)[:-1]
    assert {kind for kind, _ in reports} == {symmem.PeerTimeoutError}
    assert f"rank {len(hosts) - 1}" in reports[-1][1]


@pytest.mark.every_torch
def test_the_timeout_of_new_group_applies():
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 0:
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not join within 3 s"):
                dist.barrier(group)
        dist.barrier()

    run_ranks(body, 2, backend="symmem")


WAITS = {
    "all_reduce": lambda victim: dist.all_reduce(torch.ones(4)),
    "future": lambda victim: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "recv": lambda victim: dist.recv(torch.ones(4), victim),
    "send": lambda victim: dist.send(torch.ones(1 << 20), victim),
    "any source": lambda victim: dist.recv(torch.ones(4)),
    "new_group": lambda victim: dist.new_group(),
}


@pytest.mark.parametrize(
    ("hosts", "wait"),
    [(hosts, wait) for hosts in ("aaa", "aabb") for wait in WAITS],
)
def test_a_killed_rank_is_noticed(hosts, wait):
    def body(rank):
        join(hosts, rank)
        store, victim = launcher_store(), len(hosts) - 1
        if rank == victim:
            store.wait([f"{other} waits" for other in range(victim)])
            time.sleep(0.1)
            store.set("death", str(time.monotonic()))
            die()
        store.set(f"{rank} waits", "")
        with pytest.raises(symmem.PeerLostError) as raised:
            WAITS[wait](victim)
        delay = time.monotonic() - float(store.get("death"))
        dist.destroy_process_group()
        return delay, str(raised.value)

    with pytest.raises(RankError) as raised:
        run_ranks(body, len(hosts), backend=None)
    victim = len(hosts) - 1
    assert list(raised.value.failures) == [victim], raised.value
    for delay, message in raised.value.results.values():
        assert delay < 2
        assert f"rank {victim}" in message


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_ctrl_c_ends_every_kind_of_wait(hosts):
    def body(rank):
        join(hosts, rank)
        for wait in [
            lambda group: dist.barrier(group),
            lambda group: dist.barrier(group, async_op=True).wait(),
            lambda group: dist.recv(torch.ones(1), 1, group),
            lambda group: dist.send(torch.ones(1 << 20), 1, group),
        ]:
            group = dist.new_group()
            if rank == 0:
                timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
                with pytest.raises(KeyboardInterrupt):
                    timer.start() or wait(group)
            dist.barrier()
            group.abort()

    run_ranks(body, 2, backend=None)


@pytest.mark.every_torch
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_abort_fails_what_is_pending(hosts):
    def body(rank):
        join(hosts, rank)
        group = dist.new_group()
        if rank == 0:
            works = [dist.all_reduce(symmem.zeros(1), group=group, async_op=True) for _ in "123"]
            works.append(dist.irecv(symmem.zeros(1), 1, group))
            time.sleep(0.05)
            dist.distributed_c10d._abort_process_group(group)
            for work in works:
                with pytest.raises(symmem.SymmemError):
                    work.wait()
            with pytest.raises(symmem.InvalidArgumentError, match="aborted"):
                group.barrier()
        dist.barrier()
        if rank == 1:
            with pytest.raises((symmem.PeerLostError, symmem.PeerTimeoutError)):
                dist.barrier(group)
        symmem.testing.assert_all_freed()

    run_ranks(body, 2, backend=None)
