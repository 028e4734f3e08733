"""A forked child is a sharer of what it inherits."""

import contextlib
import os
import pickle
import resource
import signal
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._runtime.context import context
from symmem.testing import LeakError, RankError, assert_all_freed, assert_no_leaks, run_ranks
from tests.support import kernel
from tests.support.children import Child
from tests.support.kernel import MIB
from tests.support.ranks import die, eventually, launcher_store


def filled(value, nbytes=4 * MIB):
    return symmem.full((nbytes,), value, dtype=torch.uint8)


def values(held):
    return [sorted({int(tensor.min()), int(tensor.max())}) for tensor in held]


def overwrite(held):
    for tensor in held:
        tensor.fill_(99)


def pending():
    return symmem.memory_stats().pending_allocations


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_child_keeps_its_tensors_and_peer_views_until_it_drops_them_execs_or_dies(strict, pooled):
    def body(rank):
        for ending in (lambda child: child.ask(list.clear), Child.execute, Child.kill):
            pool = symmem.MemPool()
            with symmem.use_mem_pool(pool) if pooled else contextlib.nullcontext():
                held = [filled(1 + rank), filled(3 + rank)]
                held[0] = symmem.rendezvous(held[0]).get_buffer(1 - rank, [4 * MIB], torch.uint8)
                dist.barrier()
                child = Child(held) if rank == 0 else None
                held.clear()
                symmem.collect()
                later = [filled(7) for _ in range(3)]
            if child:
                assert child.ask(values) == [[2], [3]]
                child.ask(overwrite)
            dist.barrier()
            assert values(later) == [[7]] * 3
            assert (symmem.num_active_allocations(), pending()) == (3, 2 if child or strict else 1)
            del later, pool
            assert_all_freed()
            assert kernel.heap_pages() >= 12 * MIB
            dist.barrier()
            if child:
                ending(child)
                eventually(lambda: not any(each.children for each in snapshots()))
            symmem.collect()
            assert (pending(), kernel.heap_pages() < MIB) == (0, True)
            if child and ending is not Child.kill:
                child.kill()
            dist.barrier()

    run_ranks(body, 2, strict=strict)


def snapshots():
    return [each for heap in context.heaps.matching() for each in heap.snapshot()]


def test_explain_names_the_child_on_every_rank_and_other_holders_are_still_leaks():
    def body(rank):
        held = [filled(1)]
        symmem.rendezvous(held[0])
        with Child(held) if rank == 0 else contextlib.nullcontext() as child:
            pids = [child.ask(process_id) if child else None]
            dist.broadcast_object_list(pids)
            borrowed = pickle.loads(ForkingPickler.dumps(held[0]))
            held.clear()
            with pytest.raises(LeakError, match="sent to another process"):
                assert_all_freed()
            del borrowed
            assert_all_freed()
            assert f"still held by a forked child (pid {pids[0]})" in symmem.explain()
            dist.barrier()

    run_ranks(body, 2)


def process_id(_):
    return os.getpid()


def test_leak_checks_pass_around_a_loader_whose_worker_outlives_the_data():
    class Table(torch.utils.data.Dataset):
        rows = None

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.rows[index].item()

    def body(rank):
        loader = torch.utils.data.DataLoader(
            Table(), num_workers=1, persistent_workers=True, timeout=60
        )
        with assert_no_leaks():
            Table.rows = filled(5)
            assert [each.item() for each in loader] == [5]
            Table.rows = None
        assert_all_freed()
        later = filled(7)
        assert [each.item() for each in loader] == [5]
        del loader, later
        eventually(lambda: pending() == 0 and kernel.heap_pages() < MIB)

    run_ranks(body, 1)


def fork_again(held):
    held.append(Child(held[:1]))
    held[-1].ask(len)
    return held[-1].pid


def ask_the_grandchild(held, function):
    return held[-1].ask(function)


def drop_all_but_the_grandchild(held):
    del held[:-1]


def test_a_grandchild_holds_for_itself():
    def body(rank):
        held = [filled(1), filled(2)]
        with Child(held) as child:
            held.clear()
            grandchild = child.ask(fork_again)
            child.ask(drop_all_but_the_grandchild)
            later = [filled(7), filled(7)]
            assert child.ask(ask_the_grandchild, values) == [[1]]
            assert [each.children for each in snapshots()[:2]] == [[grandchild]] * 2
            os.kill(grandchild, signal.SIGKILL)
            eventually(lambda: pending() == 0)
            assert kernel.heap_pages() < 9 * MIB
            del later

    run_ranks(body, 1)


def close_descriptors_of_heaps(_):
    for path, target in kernel.descriptors().items():
        if "symmem" in target:
            os.close(int(path.name))


def test_a_child_keeps_a_received_tensor_and_outlasts_finalize_without_descriptors():
    def body(rank):
        held = [filled(1), pickle.loads(ForkingPickler.dumps(filled(2)))]
        with Child(held) as child:
            child.ask(close_descriptors_of_heaps)
            held.clear()
            assert (pending(), values([filled(7)])) == (2, [[7]])
            symmem.finalize()
            assert (values([filled(7)]), child.ask(values)) == ([[7]], [[1], [2]])

    run_ranks(body, 1)


def test_an_orphan_keeps_its_own_and_the_rest_of_the_dead_ranks_pages_go():
    def body(rank):
        store, tensor = launcher_store(), filled(1 + rank)
        view = symmem.rendezvous(tensor).get_buffer(1 - rank, tensor.shape, tensor.dtype)
        dist.barrier()
        if rank == 1:
            if (orphan := os.fork()) == 0:
                os.setsid()  # Out of the reach of run_ranks, which ends the rank's group.
                store = launcher_store()
                store.wait(["replaced"])
                store.set("seen", str(values([tensor, view])))
                os._exit(0)
            eventually(lambda: os.getsid(orphan) == orphan)
            _after_the_fork = filled(9, 16 * MIB)
            die()
        del tensor, view
        with pytest.raises(symmem.PeerLostError):
            symmem.collect()
        later = filled(7)
        before = pending(), kernel.heap_pages() // MIB
        store.set("replaced", "")
        assert store.get("seen") == b"[[2], [1]]"
        del later
        eventually(lambda: pending() == 0 and kernel.heap_pages() < MIB)
        return before

    with pytest.raises(RankError) as caught:
        run_ranks(body, 2)
    assert caught.value.results == {0: (1, 12)}, caught.value


@pytest.mark.slow
def test_more_children_than_child_slots_all_keep_their_tensor():
    def body(rank):
        reading, writing = os.pipe()
        children = []
        for number in range(260):
            tensor = symmem.full((1,), number)
            if (pid := os.fork()) == 0:
                os.close(writing)
                os.read(reading, 1)
                os._exit(int(tensor.item() != number))
            children.append(pid)
            del tensor
        assert pending() == 260
        os.close(writing)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 260
        assert pending() == 0

    run_ranks(body, 1, backend=None, timeout=300)


def test_a_child_that_cannot_hold_its_tensors_says_so_and_runs_nothing():
    def body(rank):
        tensor = filled(1)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        reading, writing = os.pipe()
        errors = os.dup(2)
        os.dup2(writing, 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        if (pid := os.fork()) == 0:
            os._exit(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.dup2(errors, 2)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
        assert b"inherited: cannot open shared memory: Too many" in os.read(reading, 1000)
        del tensor
        assert_all_freed()

    run_ranks(body, 1, backend=None)


def test_a_child_that_lets_go_after_finalize_returns_the_pages():
    def body(rank):
        held = [filled(1)]
        with Child(held) as child:
            held.clear()
            symmem.finalize()
            assert child.ask(heap_pages) >= 4 * MIB
            child.ask(list.clear)
            assert child.ask(heap_pages) < MIB

    run_ranks(body, 1, backend=None)


def heap_pages(_):
    return kernel.heap_pages()
