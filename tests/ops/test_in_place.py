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
from symmem.testing import RankError, assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import eventually, launcher_store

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
        ops.all_gather(*[(whole, torch.ones(MIB)), (torch.ones(2 * MIB), other[:MIB])][rank])
        return direct, kernel.resident("symmem-exchange")

    for direct, staged in run_ranks(body, 2):
        assert direct < MIB / 8 < MIB / 2 < staged


def test_a_rank_that_cannot_map_its_peers_operand_makes_all_stage():
    def body(rank):
        ops.all_reduce(symmem.zeros(1))
        tensor = symmem.empty(256 * MIB)[:1000]
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_AS, (kernel.address_space() + 512 * MIB, -1))
        for _ in range(3):
            assert ops.all_reduce(tensor.fill_(rank + 1)).eq(3).all()
        del tensor
        assert_all_freed()

    run_ranks(body, 2)


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_after_a_failure_a_block_stays_pending_while_a_peer_may_touch_it(ending):
    """Rank 0 stops rank 1 in the middle of its share of an all_reduce, and times out."""

    def body(rank):
        store = launcher_store()
        store.set(f"pid {rank}", str(os.getpid()))
        peer = int(store.get("pid 1"))
        ops.all_reduce(symmem.zeros(1))
        tensor = symmem.empty(64 * MIB)  # Untouched pages keep the peer busy for a while.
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
