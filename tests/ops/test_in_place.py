"""A collective works on its peers' symmetric operands for that call alone, and guesses nothing."""

import gc
import itertools
import os
import resource
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._base import machine
from symmem.testing import RankError, assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import die, eventually, launcher_store

#: Each takes a symmetric tensor whose length the ranks divide.
COLLECTIVES = [
    ops.all_reduce,
    lambda tensor: ops.broadcast(tensor, 0),
    lambda tensor: ops.all_gather(torch.empty(2 * len(tensor)), tensor),
    lambda tensor: ops.all_gather(tensor, torch.ones(len(tensor) // 2)),
    lambda tensor: ops.reduce_scatter(torch.empty(len(tensor) // 2), tensor),
    lambda tensor: ops.all_to_all(torch.empty(len(tensor)), tensor),
    dist.all_reduce,
    lambda tensor: dist.broadcast(tensor, 1),
]


def test_handles_reach_the_tensors_that_were_passed_whatever_came_before():
    def body(rank):
        for collective, extra in itertools.product(COLLECTIVES, range(3)):
            for _ in range(extra if rank == 0 else 0):
                symmem.empty(1)
            tensors = [symmem.zeros(4) for _ in range(2)]
            collective(tensors[rank])
            handles = [symmem.rendezvous(tensor) for tensor in tensors]
            for index, tensor in enumerate(tensors):
                tensor.fill_(10 * rank + index)
            dist.barrier()
            seen = [each.get_buffer(1 - rank, [1], torch.float32).item() for each in handles]
            assert seen == [10 * (1 - rank), 10 * (1 - rank) + 1]
            dist.barrier()

    run_ranks(body, 2, backend="symmem")


def test_the_first_rendezvous_is_collective_after_a_collective_too():
    def body(rank):
        tensor = ops.all_reduce(symmem.zeros(4))
        with pytest.raises(symmem.AsymmetryError, match=r"(?s)rank 0: rendezvous.*rank 1: collect"):
            symmem.collect() if rank else symmem.rendezvous(tensor)

    run_ranks(body, 2)


def test_an_operand_is_freed_at_once_though_the_peer_keeps_its_own():
    def body(rank):
        kept = []
        for collective in COLLECTIVES:
            tensor = symmem.zeros(2 * MIB)
            collective(tensor)
            if rank == 0:
                kept.append(tensor)
            del tensor
            stats = symmem.memory_stats()
            assert stats.pending_allocations == 0
            assert stats.reserved_bytes - stats.internal_bytes < (len(kept) + 0.1) * 8.1 * MIB
        dist.barrier()
        assert kernel.heap_pages() < (8 * len(COLLECTIVES) + 1) * MIB  # Rank 0's alone.
        dist.barrier()

    run_ranks(body, 2, backend="symmem")


def test_weights_are_broadcast_into_temporaries_within_a_small_heap():
    def body(rank):
        symmem.init(heap_limit="1 GiB" if rank == 0 else "9 MiB")
        weights = [symmem.full(2 * MIB, float(index)) for index in range(8 * (rank == 0))]
        for index in range(8):
            tensor = weights[index] if rank == 0 else symmem.empty(2 * MIB)
            dist.broadcast(tensor, 0)
            assert tensor.eq(index).all()
            del tensor

    run_ranks(body, 2, backend="symmem")


def test_unrelated_operands_are_not_staged():
    def body(rank):
        # Allocations of different sizes, at different offsets, one of them shared already.
        whole = symmem.full((rank + 1, 2 * MIB), rank + 1.0)
        other = symmem.empty_like(whole[0])
        symmem.rendezvous(whole if rank == 0 else other)
        for _ in range(2):
            ops.all_reduce(whole[rank])
        assert whole[rank].eq(6).all()
        assert whole[:rank].eq(rank + 1).all()
        direct = kernel.resident("symmem-exchange")
        kernel.forbid_reading_other_processes()
        ops.all_gather(*[(whole, torch.ones(MIB)), (torch.ones(2 * MIB), other[:MIB])][rank])
        return direct, kernel.resident("symmem-exchange")

    for direct, staged in run_ranks(body, 2):
        assert direct < MIB / 8 < MIB / 2 < staged


def was_staged():
    return kernel.resident("symmem-exchange") > MIB / 8


def spare_address_space(nbytes):
    resource.setrlimit(resource.RLIMIT_AS, (kernel.address_space() + nbytes, -1))


def test_a_rank_that_cannot_map_its_peers_operand_makes_all_stage():
    def body(rank):
        ops.all_reduce(symmem.zeros(1))
        tensor = symmem.empty(32 * MIB)
        if rank == 1:
            spare_address_space(30 * MIB)
        for _ in range(2):
            assert ops.all_reduce(tensor.fill_(rank + 1)).aminmax() == (3, 3)
        assert was_staged()
        del tensor
        assert_all_freed()

    run_ranks(body, 2)


def test_under_an_address_space_limit_idle_segments_make_way_and_small_operands_take_none():
    def body(rank):
        kept = symmem.empty(40 * MIB)
        symmem.collect()
        if rank == 1:
            spare_address_space(200 * MIB)
        # Rank 0's segments are of 128 and then 132 MiB, so rank 1 has room for one at a time.
        for count in (32 * MIB, 33 * MIB):
            ops.broadcast(kept[:count] if rank else symmem.empty(count), 0)
        assert not was_staged()

        large = symmem.empty(256 * MIB) if rank == 0 else kept
        spare_address_space(4096 * MIB)
        before = kernel.address_space()
        assert ops.broadcast(large[:1000].fill_(rank + 1), 0).eq(1).all()
        assert kernel.address_space() < before + 64 * MIB

    run_ranks(body, 2)


def test_a_loop_over_operands_in_many_segments_maps_each_once():
    def body(rank):
        # Segments grow to 1 GiB, so each of these has its own. Only their first MiB is touched.
        operands = [symmem.empty(256 * MIB)[: MIB // 4].zero_() for _ in range(12)]
        faults = []
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for operand in operands:
                ops.all_reduce(operand)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return faults

    if machine.usable_memory() < 13 << 30:
        pytest.skip("its heap, though nearly untouched, must be allowed 12 GiB")
    for first, second in run_ranks(body, 2):
        assert second < first / 10


def test_dropping_an_operand_returns_a_dead_peers_pages_too():
    def body(rank):
        tensor = ops.all_reduce(symmem.zeros(4 * MIB))
        if rank == 1:
            die()
        with pytest.raises(symmem.PeerLostError):
            ops.all_reduce(tensor)
        before = kernel.heap_pages()
        del tensor
        gc.collect()
        return before // MIB, kernel.heap_pages() // MIB

    with pytest.raises(RankError) as raised:
        run_ranks(body, 2)
    assert raised.value.results == {0: (32, 0)}, raised.value


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_after_a_failure_a_block_stays_pending_while_a_peer_may_touch_it(ending):
    """Rank 0 stops rank 1 in the middle of its share of an all_reduce, and times out."""

    def body(rank):
        store = launcher_store()
        store.set(f"pid {rank}", str(os.getpid()))
        peer = int(store.get("pid 1"))
        ops.all_reduce(symmem.zeros(1))
        tensor = symmem.empty(64 * MIB)  # Untouched pages keep the peer busy for a while.
        dist.barrier()
        second_half = tensor.numpy()[len(tensor) // 2 :]
        if rank == 1:
            second_half[0] = 1
            del second_half
            with pytest.raises(symmem.PeerTimeoutError):
                dist.all_reduce(tensor)
            return None

        def stop_the_peer_once_it_writes_here():
            while second_half[0] == 0:
                pass
            os.kill(peer, signal.SIGSTOP)

        stopper = threading.Thread(target=stop_the_peer_once_it_writes_here)
        stopper.start()
        options = dist.AllreduceOptions()
        options.asyncOp, options.timeout = False, timedelta(seconds=2)
        with pytest.raises(symmem.PeerTimeoutError):
            dist.group.WORLD.allreduce([tensor], options)
        stopper.join()
        tensor = second_half = None
        gc.collect()  # The error's traceback is in a cycle.
        stats = symmem.memory_stats()
        assert (stats.active_allocations, stats.pending_allocations) == (0, 1)
        tenant = symmem.full(64 * MIB, 7.0)
        os.kill(peer, ending)
        eventually(lambda: symmem.memory_stats().pending_allocations == 0)
        assert tenant.eq(7).all()
        return "safe"

    try:
        results = run_ranks(body, 2, backend="symmem")
    except RankError as error:
        if ending != signal.SIGKILL or 0 in error.failures:
            raise
        results = error.results
    assert results[0] == "safe"
