"""Going on after a lost rank, through dist.shrink_group."""

import itertools
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT

import symmem
from symmem import ops
from symmem._bootstrap import consensus
from symmem._runtime.recovery import _exclude
from symmem.testing import assert_all_freed, assert_no_races
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import die, eventually
from tests.torch.process_group.survivors import (
    KILLED,
    await_stall,
    check_group,
    check_sharing,
    heap_files,
    join,
    launch,
    stall,
    watch_pages,
)

pytestmark = pytest.mark.every_torch

#: The elements of a 4 MiB tensor.
COUNT = MIB


def lose(rank, victim, group=None):
    dist.barrier(group)
    if rank == victim:
        die()
    with pytest.raises(symmem.PeerLostError):
        dist.barrier(group)


def test_survivors_keep_their_tensors_down_to_the_last(request):
    def body(rank, store):
        join(rank, 4, store)
        kept, alive = symmem.full((COUNT,), float(rank)), [0, 1, 2, 3]
        old, pages = symmem.rendezvous(kept), watch_pages()
        for victim in (0, 2, 3):
            old.put_signal((old.rank + 1) % len(alive))  # Nobody ever takes this signal.
            lose(rank, victim)
            group = dist.shrink_group([alive.index(victim)])
            alive.remove(victim)
            assert group is dist.group.WORLD
            assert len(heap_files()) == 4 + len(alive)
            assert not old.is_valid
            with pytest.raises(symmem.StaleHandleError, match="rendezvous again"):
                old.barrier()
            check_group(alive.index(rank), len(alive))
            check_sharing(kept, alive)
            symmem.collect()
            assert pages() // (4 * MIB) == len(alive)
            dist.barrier()
            old = symmem.rendezvous(kept)
        with pytest.raises(symmem.testing.LeakError, match="MiB float32"):
            assert_all_freed()
        del kept
        assert_all_freed()
        assert pages() < MIB
        symmem.finalize()
        check_group(0, 1)

    assert launch(request, "aaaa", body) == [KILLED, None, KILLED, KILLED]


@pytest.mark.parametrize(("hosts", "victim"), [("aabb", 0), ("aabb", 3), ("aab", 2)])
def test_across_hosts(request, hosts, victim):
    def body(rank, store):
        join(rank, len(hosts), store)
        kept = symmem.full((COUNT,), float(rank))
        local, _ = dist.new_subgroups_by_enumeration([[0, 1], list(range(2, len(hosts)))])
        symmem.rendezvous(kept, local)
        waiting = dist.irecv(torch.empty(1), (rank + 1) % len(hosts), tag=5)
        lose(rank, victim)
        dist.shrink_group([victim])
        with pytest.raises(symmem.SymmemError):
            waiting.wait()
        alive = [each for each in range(len(hosts)) if each != victim]
        check_group(alive.index(rank), len(alive))
        here = {host: [each for each in alive if hosts[each] == host] for host in hosts}
        parts = [[alive.index(each) for each in part] for part in here.values() if part]
        check_sharing(kept, here[hosts[rank]], dist.new_subgroups_by_enumeration(parts)[0])
        assert len(heap_files()) == len(here[hosts[rank]])
        del kept
        assert_all_freed()
        assert kernel.heap_pages() < MIB

    assert launch(request, hosts, body).count(None) == len(hosts) - 1


def test_a_view_keeps_a_dead_ranks_pages_and_only_while_it_lives(request):
    def body(rank, store):
        join(rank, 2, store)
        kept = symmem.full((COUNT,), float(rank))
        view, pages = symmem.rendezvous(kept).get_buffer(1, [COUNT], kept.dtype), watch_pages()
        own = symmem.rendezvous(kept).get_buffer(0, [COUNT], kept.dtype)
        lose(rank, 1)
        dist.shrink_group([1])
        assert (view == 1).all()
        assert pages() >= 8 * MIB
        del view
        assert pages() < 5 * MIB
        assert (own == 0).all()

    assert launch(request, "aa", body) == [None, KILLED]


@pytest.mark.parametrize("hosts", ["aaa", "abb"])
def test_waits_in_flight_end_with_an_error(request, hosts):
    def body(rank, store):
        join(rank, 3, store)
        pair, flag = dist.new_group([1, 2]), symmem.zeros(1, dtype=torch.int64)
        handle = symmem.rendezvous(flag, pair) if rank else None
        dist.barrier()
        if rank == 2:
            stall(store)
            with pytest.raises((symmem.PeerLostError, symmem.PeerTimeoutError)):
                dist.barrier()
            return
        pid = await_stall(store)
        works = [dist.all_reduce(torch.ones(1), async_op=True), dist.irecv(torch.ones(1), 2)]
        works.append(dist.isend(torch.ones(COUNT), 2))
        waits = [work.wait for work in works] + [works[0].get_future().wait]
        if handle:
            waits += [lambda: handle.wait_signal(1), lambda: handle.barrier(1)]
            waits += [lambda: ops.wait_until(flag, "==", 1), lambda: dist.barrier(pair)]
            waits += [lambda: ops.all_reduce(torch.ones(1), group=pair)]
        with ThreadPoolExecutor(len(waits)) as pool:
            futures = [pool.submit(each) for each in waits]
            eventually(lambda: all(each.running() or each.done() for each in futures))
            dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
            for each in futures:
                assert isinstance(each.exception(10), RuntimeError)
        check_group(rank, 2)
        if rank == 0:
            os.kill(pid, signal.SIGCONT)

    assert launch(request, hosts, body) == [None] * 3


@pytest.mark.parametrize(
    ("hosts", "fatal_rounds"), [("aaaaaaaa", [1, 2, 3, 4, 5]), ("aaabbbbb", [1, 5, 6, 7, 99])]
)
def test_a_death_in_any_round_of_the_recovery(request, hosts, fatal_rounds):
    """Each attempt loses one more rank, in the given round or else in its last."""

    def body(rank, store):
        join(rank, 8, store)
        kept = symmem.full((4,), float(rank))
        victims, usual = [7, 0, 6, 1, 5, 4], consensus.gather
        lose(rank, victims[0])
        for attempt in range(1, len(victims) + 1):
            rounds = itertools.count(1)

            def gather(group, name, *rest, attempt=attempt, rounds=rounds):
                is_last = name == "shrink_group" and getattr(rest[0], "func", None) is _exclude
                if [rank] == victims[attempt : attempt + 1] and (
                    next(rounds) == fatal_rounds[attempt - 1] or is_last
                ):
                    die()
                return usual(group, name, *rest)

            consensus.gather = gather
            if attempt < len(victims):
                with pytest.raises(symmem.PeerLostError, match=r"old group's ranks \[.*2, 3"):
                    dist.shrink_group(victims[:attempt])
        dist.shrink_group(victims)
        check_group(rank - 2, 2)
        if hosts[2] == hosts[3]:
            check_sharing(kept, [2, 3])
        assert len(heap_files()) == hosts[2:4].count(hosts[rank])
        del kept
        assert_all_freed()

    assert launch(request, hosts, body, timeout=120).count(None) == 2


def test_a_store_that_died_with_its_rank_is_named(request):
    def body(rank, files):
        if rank == 0:
            listener = socket.create_server(("127.0.0.1", 0))
            files.set("port", str(listener.getsockname()[1]))
        hosting = {"master_listen_fd": listener.detach()} if rank == 0 else {}
        port = int(files.get("port"))
        store = dist.TCPStore("127.0.0.1", port, None, rank == 0, wait_for_workers=False, **hosting)
        join(rank, 2, store)
        lose(rank, 0)
        files.wait(["done 0"])
        with pytest.raises(symmem.PeerLostError, match=r"store is unreachable.*outlives them"):
            dist.shrink_group([0])

    assert launch(request, "aa", body) == [KILLED, None]


def test_healthy_groups_shrink_too(request):
    """The queued calls finish first, and a subgroup's recovery leaves the world's sharing alone."""

    def body(rank, store):
        join(rank, 3, store)
        kept, part = symmem.full((4,), float(rank)), dist.new_group([0, 1, 2])
        uneven = dist.new_group([1, 2])  # Its ranks differ from the world's.
        in_world, in_part = symmem.rendezvous(kept), symmem.rendezvous(kept, part)
        # The old group's signals must go, and the world's stay, though no receiver knows of either.
        if rank == 2:
            for peer in (0, 1):
                in_world.put_signal(peer, channel=4)
            del kept  # While it holds that, it could go on writing through the old group.
        else:
            in_part.put_signal(1 - rank)
        dist.barrier()
        work = dist.all_reduce(total := torch.ones(1), group=part, async_op=True)
        if rank < 2:
            part = dist.shrink_group([2], part)
            assert not in_part.is_valid
            check_group(rank, 2, part)
            in_part = symmem.rendezvous(kept, part)
            with pytest.raises(symmem.PeerTimeoutError):
                in_part.wait_signal(1 - rank, timeout_ms=1)
            dist.barrier(part)
            in_part.barrier()
            in_world.wait_signal(2, channel=4)
        work.wait()
        assert total == 3
        if rank == 2:
            kept = symmem.full((4,), 2.0)
        else:
            assert in_world.get_buffer(0, [4], kept.dtype).tolist() == [0] * 4
        if rank == 1:
            check_group(0, 1, dist.shrink_group([1], uneven))
        check_group(rank, 3, dist.new_group())  # Only some ranks have shrunk a group.
        dist.barrier()
        if rank > 0:
            dist.shrink_group([0])
            with assert_no_races():
                dist.broadcast(kept, 1)
            check_sharing(kept, [2, 2])

    assert launch(request, "aaa", body) == [None] * 3


def test_strict_refuses_while_any_rank_has_a_tensor(request):
    def body(rank, store):
        join(rank, 3, store)
        tensor = symmem.full((COUNT,), 1.0)
        symmem.rendezvous(tensor)
        lose(rank, 2)
        if rank == 0:
            del tensor
        with pytest.raises(symmem.InUseError, match=r"(?s)under strict.*MiB float32"):
            dist.shrink_group([2])
        tensor = None
        dist.shrink_group([2])
        check_sharing(symmem.full((4,), float(rank)), [0, 1])
        with pytest.raises(symmem.AsymmetryError):
            symmem.empty(rank + 1)
        assert_all_freed()
        assert kernel.heap_pages() < MIB

    assert launch(request, "aaa", body, strict=True) == [None, None, KILLED]
