"""A program for torchrun: ``capture=True`` with torch's real CUDA allocator, over the double.

No kernel of torch's can run, so the cases look at addresses and at symmem's counts.
"""

import ctypes
import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_all_freed
from tests.backends.contract.model import paused_collector
from tests.backends.nvshmem import rig


def empty():
    return torch.empty(1024, dtype=torch.uint8, device="cuda")


def capturing(pool):
    return symmem.use_mem_pool(pool, capture=True)


def write(tensor, byte):
    ctypes.memset(tensor.data_ptr(), byte, tensor.nbytes)


def a_peer_view_never_shows_a_later_tenant(rank, pool):
    """Rank 1 keeps only a view of rank 0's tensor."""
    for inside in (True, False):
        with capturing(pool):
            write(tensor := empty(), 7)
            if inside:
                view = symmem.rendezvous(tensor).get_buffer(0, [1024], torch.uint8)
                del tensor
                write(later := empty(), 9)
        if not inside:
            view = symmem.rendezvous(tensor).get_buffer(0, [1024], torch.uint8)
            del tensor
        if rank == 0:
            del view
        with capturing(pool):
            write(later := empty(), 9)
        dist.barrier()
        assert rank == 0 or view.eq(7).all()
        assert symmem.is_symm_mem_tensor(later)


def a_loop_reuses_blocks_through_symmem_as_new_allocations(rank, pool):
    def step():
        tensor = empty()
        handle = symmem.rendezvous(tensor)
        assert not handle.get_signal_pad(rank, dtype=torch.int32).any()
        dist.barrier()
        handle.put_signal(1 - rank)
        rig.synchronize()
        dist.barrier()
        return tensor.data_ptr()

    with capturing(pool):
        addresses = {step() for _ in range(8)}
    for _ in range(8):
        with capturing(pool):
            addresses.add(step())
    assert len(addresses) <= 3


def temporaries_cost_no_round_but_a_rendezvous_waits_for_their_work(rank, pool):
    with capturing(pool):
        first = empty()
        address = first.data_ptr()
        rig.delay(0.3)
        rig.fill(first, 5)
        del first
        assert rig.costs(empty)["host_rounds"] == 0
        tensor = empty()
    assert tensor.data_ptr() == address
    pool.empty_cache()
    symmem.rendezvous(tensor)
    write(tensor, 1)  # As a peer now may.
    rig.synchronize()
    assert ctypes.string_at(address, 1) == b"\1"


def nested_contexts_keep_their_order_and_pools_may_be_emptied_inside(rank, pool):
    inner = symmem.MemPool("cuda")
    with capturing(pool):
        outer_tensor = empty()
        with capturing(inner):
            address = empty().data_ptr()
            symmem.rendezvous(outer_tensor)
            assert empty().data_ptr() == address
        inner.empty_cache()
        pool.empty_cache()


def another_threads_rendezvous_is_refused_until_the_context_ends(rank, pool):
    with ThreadPoolExecutor(1) as other:
        with capturing(pool):
            tensor = empty()
            with pytest.raises(symmem.SymmemError, match="another thread is still capturing"):
                other.submit(symmem.rendezvous, tensor).result()
        assert other.submit(symmem.rendezvous, tensor).result().rank == rank


def a_tensor_that_could_not_be_sent_is_not_left_for_the_collector(rank, pool):
    with paused_collector():
        with capturing(pool):
            tensor = empty()
        with pytest.raises(symmem.InvalidArgumentError, match="send a clone"):
            ForkingPickler.dumps(tensor)
        del tensor
        pool.empty_cache()
        torch.cuda.empty_cache()
        assert symmem.num_active_allocations() == 0


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "(?s).*capability")
    dist.init_process_group("gloo")
    rig.install(Path(sys.argv[1]), dist.get_rank())
    torch.cuda.set_device(dist.get_rank())
    for case in [
        a_peer_view_never_shows_a_later_tenant,
        a_loop_reuses_blocks_through_symmem_as_new_allocations,
        temporaries_cost_no_round_but_a_rendezvous_waits_for_their_work,
        nested_contexts_keep_their_order_and_pools_may_be_emptied_inside,
        another_threads_rendezvous_is_refused_until_the_context_ends,
        a_tensor_that_could_not_be_sent_is_not_left_for_the_collector,
    ]:
        case(dist.get_rank(), symmem.MemPool("cuda"))
        gc.collect()
        torch.cuda.empty_cache()
        assert_all_freed()
    symmem.finalize()
    dist.destroy_process_group()
    print("all passed\n", end="")
