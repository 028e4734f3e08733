"""Going on after a lost rank, and replacing it, through torch 2.14's dist._reconfigure."""

import ctypes
import gc
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import die, eventually, launcher_store
from tests.torch.process_group.survivors import (
    KILLED,
    await_stall,
    check_group,
    check_sharing,
    heap_files,
    in_a_child,
    join,
    launch,
    stall,
)

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14"),
]


def handles_of(store, uuid, own, members):
    store.set(f"handle {uuid} {own}", dist._get_reconfigure_handle())
    return [store.get(f"handle {uuid} {each}").decode() for each in members]


def reconfigure(store, uuid, own, members):
    """`own` and `members` are names that stay the same, unlike ranks."""
    dist._reconfigure(uuid, handles_of(store, uuid, own, members)).wait()


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_groups_split_merge_and_change_their_order(request, hosts):
    def body(rank, store):
        join(rank, 3, store, enable_reconfigure=True)
        world = dist.group.WORLD
        assert dist._supports_reconfigure()
        for call in (dist.barrier, symmem.collect):
            with pytest.raises(symmem.InvalidArgumentError, match=r"call dist\._reconfigure first"):
                call()
        kept = symmem.full((4,), float(rank))
        layouts = [[[0, 1, 2]], [[0], [1], [2]], [[2, 0, 1]], [[1, 0], [2]], [[0, 1, 2]]]
        for uuid, layout in enumerate(layouts):
            members = next(each for each in layout if rank in each)
            reconfigure(store, uuid, rank, members)
            check_group(members.index(rank), len(members))
            if len({hosts[each] for each in members}) == 1:
                check_sharing(kept, members)
            dist.barrier()
        world.abort()
        dist._reconfigure(10, set(handles_of(store, 10, rank, range(3)))).wait()
        check_group(rank, 3)
        del kept
        assert_all_freed()
        symmem.finalize()
        check_group(rank, 3)
        reconfigure(store, 11, rank, [2, 1, 0])
        check_group(2 - rank, 3)
        assert dist.group.WORLD is world
        dist.barrier()
        dist.destroy_process_group()

    assert launch(request, hosts, body) == [None] * 3


def test_bad_arguments_leave_the_group_as_it_was(request):
    def body(rank, store):
        join(rank, 2, store, enable_reconfigure=True)
        stale = handles_of(store, 0, rank, range(2))
        dist._reconfigure(0, stale).wait()
        handles = handles_of(store, 1, rank, range(2))
        for uuid, given, options, message in [
            (0, handles, {}, "uuid 0 was already used"),
            (1, stale, {}, "does not include this rank's"),
            (1, [], {}, "does not include this rank's"),
            (1, handles * 2, {}, "the same handle twice"),
            (1, [*handles, "gloo:0:1:0:"], {}, "not a reconfigure handle of the symmem"),
            (1, handles, {"timeout": timedelta()}, "must be positive"),
        ]:
            with pytest.raises(symmem.InvalidArgumentError, match=message):
                dist._reconfigure(uuid, given, **options)
            check_group(rank, 2)
        dist.barrier()
        if rank == 0:
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not join within"):
                dist._reconfigure(1, handles, timeout=timedelta(seconds=0.3))
        reconfigure(store, 2, rank, range(2))
        check_group(rank, 2)

    assert launch(request, "aa", body) == [None] * 2


def test_a_stalled_rank_can_come_back_and_unchanged_subgroups_live_on(request):
    def body(rank, store):
        join(rank, 3, store)
        kept, untouched = symmem.full((MIB,), float(rank)), symmem.full((4,), float(rank))
        pair, everyone = dist.new_group([0, 1]), dist.new_group()
        for uuid in (0, 2):  # The second time, the blocks have moved already.
            view = symmem.rendezvous(kept).get_buffer(0, [MIB], kept.dtype) if rank == 2 else None
            symmem.rendezvous(kept)
            if rank == 2:
                stall(store)
                view.fill_(-1)
                # The view shows pages that rank 0's tensor has left.
                with pytest.raises(symmem.InUseError, match="peer view"):
                    reconfigure(store, uuid + 10, rank, [2])
                del view
            else:
                handle, pid = symmem.rendezvous(untouched, pair), await_stall(store)
                reconfigure(store, uuid, rank, [0, 1])
                handle.barrier()
                check_group(rank, 2, pair)
                with pytest.raises(symmem.InvalidArgumentError, match="has left the group"):
                    dist.barrier(everyone)
                if rank == 0:
                    os.kill(pid, signal.SIGCONT)
            reconfigure(store, uuid + 1, rank, range(3))
            check_sharing(kept, range(3))
        del kept, untouched
        assert_all_freed()
        assert kernel.heap_pages() < MIB

    assert launch(request, "aaa", body) == [None] * 3


def test_a_replacement_makes_new_groups_with_the_survivors(request):
    def body(rank, store):
        join(rank, 2, store, enable_reconfigure=True)
        if rank == 0:
            reconfigure(store, 0, rank, [0])
            dist.new_group()
        reconfigure(store, 1, rank, [1, 0])
        for backend in ("symmem", "gloo"):
            group = dist.new_group(backend=backend, timeout=timedelta(seconds=20))
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2

    assert launch(request, "aa", body) == [None] * 2


def footprint():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    eventually(lambda: "symmem-store" not in kernel.thread_names())
    return {
        "descriptors": len(kernel.descriptors()),
        "slots": len(heap_files()),
        "mappings": kernel.mappings(),
        "internal": symmem.memory_stats().internal_bytes,
        "shared MiB": kernel.heap_pages() // MIB,
    }, kernel.private_bytes()


def replace_again_and_again(rank, size, rounds, open_store, sharers):
    """The last rank is killed in every round. `sharers` are the ranks that are on one host."""

    def member(uuids):
        store = open_store()
        join(rank, size, store, enable_reconfigure=True)
        kept, seen, threads = symmem.full((MIB // 4,), float(rank)), [], []
        gc.freeze()
        for uuid in uuids:
            reconfigure(store, uuid, rank, range(size))
            if sharers:
                symmem.rendezvous(kept)
                assert symmem.rendezvous(kept).get_buffer(size - 1, [1], kept.dtype) == size - 1
            dist.all_reduce(total := torch.ones(1))
            assert total == size
            if rank == 0 and uuid in (rounds // 5, rounds - 1):
                seen.append(footprint())
                # A thread of the last group's, or an idle one of the pool's, may yet have to end.
                threads.append(len(kernel.thread_names()))
                eventually(lambda: len(kernel.thread_names()) <= threads[0], seconds=5)
            dist.barrier()
            if rank == size - 1:
                die()
            with pytest.raises(symmem.PeerLostError):
                dist.barrier()
        reconfigure(store, rounds, rank, range(size - 1))
        assert (kept == rank).all()
        del kept
        assert_all_freed()
        return seen

    if rank < size - 1:
        return member(range(rounds))
    return {in_a_child(member, [uuid]) for uuid in range(rounds)}


def test_a_hundred_replacements_leave_nothing_behind():
    def body(rank):
        return replace_again_and_again(rank, 3, 100, launcher_store, True)

    ((early, private), (late, private_later)), _, victims = run_ranks(
        body, 3, backend=None, timeout=200
    )
    assert victims == {KILLED}
    assert late == early
    assert late["slots"] == 3
    assert private_later - private < MIB / 2


def test_replacements_across_hosts_leave_nothing_behind(on_hosts, tmp_path):
    def body(rank, _):
        return replace_again_and_again(
            rank, 3, 15, lambda: dist.FileStore(str(tmp_path / "store")), False
        )

    ((early, _), (late, _)), _, victims = on_hosts(body, "aba", timeout=200)
    assert victims == {KILLED}
    assert late == early
