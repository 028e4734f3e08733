"""A rank that a shrink leaves out may still be running, and must not reach the others."""

import contextlib
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT

import symmem
from symmem import ops
from symmem.testing import assert_all_freed
from tests.support.children import Child
from tests.support.kernel import MIB
from tests.torch.process_group.survivors import (
    KILLED,
    await_stall,
    check_group,
    check_sharing,
    join,
    launch,
    stall,
    watch_pages,
)

pytestmark = pytest.mark.every_torch

#: The elements of a 4 MiB tensor.
COUNT = MIB


def time_out(store):
    """Waits for a rank to stall, has a call time out on it, and returns its process id."""
    pid = await_stall(store)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    # A survivor that is ahead may have left the group already.
    with pytest.raises((symmem.PeerTimeoutError, symmem.PeerLostError)):
        dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=40))
    return pid


def pass_on(tensor):
    return bytes(ForkingPickler.dumps(tensor))


def test_a_stalled_rank_reaches_nothing_when_it_wakes(request):
    def body(rank, store):
        join(rank, 3, store)
        pool = symmem.MemPool("cpu")
        with symmem.use_mem_pool(pool):
            pooled = symmem.full((COUNT,), 1.0)
        tensors = [symmem.full((COUNT,), float(rank)), symmem.full((COUNT,), 1.0), pooled]
        tensors.append(symmem.zeros(1, dtype=torch.int64))
        handles, pages = [symmem.rendezvous(each) for each in tensors], watch_pages()
        del pooled
        dist.barrier()
        if rank == 2:
            return wake(store, tensors, handles)
        address = tensors[0].data_ptr()
        del tensors[1]  # This block is pending on the stalled rank alone.
        pid = time_out(store)
        dist.shrink_group([2])
        kept = tensors[0]
        del tensors
        assert kept.data_ptr() == address
        kept += 10
        check_sharing(kept, [10, 11])
        pool.empty_cache()
        assert_all_freed(ignore=[kept])
        assert pages() // (4 * MIB) == 3 + 2
        with Child(kept) as child:  # A child finds the block where it has moved to.
            assert (pickle.loads(child.ask(pass_on)) == 10 + rank).all()
        dist.barrier()
        tenants = [symmem.full((COUNT,), 7.0) for _ in range(3)]
        dist.barrier()
        if rank == 0:
            os.kill(pid, signal.SIGCONT)
        store.wait(["written"])
        assert all((each == 7).all() for each in tenants)
        check_sharing(kept, [10, 11])
        del kept, tenants
        store.set(f"checked {rank}", "")
        store.wait(["dropped"])
        assert_all_freed()
        assert pages() < MIB
        assert symmem.memory_stats().heap_bytes == symmem.memory_stats().internal_bytes
        dist.barrier()
        # Every range serves again, and each address is back on its own.
        for value, each in enumerate([symmem.full((COUNT,), float(value)) for value in range(9)]):
            check_sharing(each, [value] * 2)
        return None

    def wake(store, tensors, handles):
        views = [
            each.get_buffer(peer, [COUNT], torch.float32) for each in handles[:3] for peer in (0, 1)
        ]
        stall(store)
        for view in views:
            view.fill_(-1)
        calls = [
            lambda: ops.put(torch.ones(1), handles[0], 0),
            lambda: ops.get(torch.ones(1), handles[1], 1),
            lambda: ops.atomic_fetch_add(tensors[3], 1, 0),
            lambda: ops.wait_until(tensors[3], "==", 1),
            lambda: handles[0].get_buffer(0, [1], torch.float32),
            lambda: handles[0].put_signal(0),
            handles[0].barrier,
        ]
        for call in calls:
            with pytest.raises(symmem.PeerLostError, match="or reconfigured the group without"):
                call()
        with pytest.raises(symmem.PeerTimeoutError, match="timed out waiting for rank 2"):
            dist.all_reduce(tensors[0])
        store.set("written", "")
        store.wait(["checked 0", "checked 1"])
        del views, view
        tensors.clear()
        store.set("dropped", "")

    assert launch(request, "aaa", body) == [None] * 3


@pytest.mark.parametrize("in_a_subgroup", [False, True])
def test_a_rank_that_stalls_inside_a_collective_cannot_finish_it_later(request, in_a_subgroup):
    """Rank 1 is stopped once it has begun to write its half of the result into rank 0's tensor."""

    def body(rank, store):
        join(rank, 2, store)
        group = dist.new_group() if in_a_subgroup else None
        tensor = symmem.zeros(16 * COUNT)
        dist.all_reduce(tensor, group=group)
        store.set(f"pid {rank}", str(os.getpid()))
        pid = int(store.get("pid 1"))
        if rank == 1:
            tensor.fill_(1)
            with contextlib.suppress(symmem.PeerLostError, symmem.PeerTimeoutError):
                dist.all_reduce(tensor, group=group)
            return store.set("woken", "")
        work = dist.all_reduce(tensor, group=group, async_op=True)
        while tensor[8 * COUNT + 1024] == 0 and not work.is_completed():
            pass
        os.kill(pid, signal.SIGSTOP)
        dist.shrink_group([1], group, SHRINK_ABORT)
        tensor.fill_(-1)
        os.kill(pid, signal.SIGCONT)
        store.wait(["woken"])
        return bool((tensor == -1).all())

    assert launch(request, "aa", body) == [True, None]


def test_a_rank_left_out_of_a_subgroup_keeps_only_what_other_groups_share(request):
    def body(rank, store):
        join(rank, 3, store)
        part, twin = dist.new_group(), dist.new_group()
        private, public, both = (symmem.full((4,), float(rank)) for _ in range(3))
        in_part, in_world = symmem.rendezvous(private, part), symmem.rendezvous(public)
        symmem.rendezvous(both, part), symmem.rendezvous(both)
        if rank == 2:
            view = in_part.get_buffer(0, [4], private.dtype)
            dist.barrier()
            dist.barrier()
            view.fill_(-1)
            with pytest.raises(symmem.PeerLostError, match="without rank 2"):
                ops.put(torch.full((4,), -1.0), in_part, 1)
        else:
            dist.barrier()
            with pytest.raises(symmem.InUseError, match="another group"):
                dist.shrink_group([2], part)
            del both
            part, twin = dist.shrink_group([2], part), dist.shrink_group([2], twin)
            assert part.group_name != twin.group_name
            dist.barrier()
        in_world.barrier()
        check_sharing(public, range(3))
        if rank < 2:
            check_sharing(private, [0, 1], part)

    assert launch(request, "aaa", body) == [None] * 3


def test_a_peer_view_that_would_go_stale_is_refused(request):
    def body(rank, store):
        join(rank, 3, store)
        kept = symmem.full((4,), float(rank))
        handle = symmem.rendezvous(kept)
        view = handle.get_buffer(0, [4], kept.dtype)  # On rank 0, it is no peer view.
        if rank == 2:
            stall(store)
        pid = time_out(store)
        with pytest.raises(symmem.InUseError, match=r"peer view .* at .*test_stalled_ranks.py:\d+"):
            dist.shrink_group([2])
        if rank == 0:
            os.kill(pid, signal.SIGKILL)
        store.wait(["done 2"])
        dist.shrink_group([2])  # Nothing has to move now.
        kept += 5
        dist.barrier()
        return view.tolist()

    assert launch(request, "aaa", body) == [[5] * 4, [5] * 4, KILLED]


def test_a_write_during_a_move_is_never_lost_in_silence(request):
    def body(rank, store):
        join(rank, 2, store)
        kept = symmem.full((16 * COUNT,), 0, dtype=torch.int32)
        symmem.rendezvous(kept)
        if rank == 1:
            return stall(store)
        pid, stop = await_stall(store), threading.Event()

        def count():
            counter, times = kept[0], 0
            while not stop.is_set():
                counter += 1
                times += 1
            return times

        with ThreadPoolExecutor() as pool:
            counted = pool.submit(count)
            try:
                dist.shrink_group([1])
                complaint = ""
            except symmem.SymmemError as error:
                complaint = str(error)
            finally:
                stop.set()
        if complaint:
            assert "was written while it was being moved" in complaint
            dist.shrink_group([1])
        else:
            assert kept[0] == counted.result()
        check_group(0, 1)
        return os.kill(pid, signal.SIGCONT)

    assert launch(request, "aa", body) == [None] * 2


def test_a_tensor_that_cannot_be_moved_is_refused_until_the_stalled_rank_ends(request):
    def body(rank, store):
        join(rank, 3, store)
        kept = symmem.full((4,), float(rank))
        symmem.rendezvous(kept)
        if rank == 2:
            stall(store)
        child = Child(kept) if rank == 0 else None
        pid = time_out(store)
        with pytest.raises(symmem.InUseError, match=r"(?s)ranks.py:\d+.*End that rank's"):
            dist.shrink_group([2])
        if child:
            os.kill(pid, signal.SIGKILL)
        store.wait(["done 2"])
        dist.shrink_group([2])
        check_sharing(kept, [0, 1])
        if child:
            assert child.ask(torch.Tensor.tolist) == kept.tolist()
            child.kill()

    assert launch(request, "aaa", body) == [None, None, KILLED]
