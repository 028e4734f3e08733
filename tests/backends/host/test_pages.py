"""Freed means freed, by the kernel's figures."""

import os
import resource
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._base import machine
from symmem.testing import assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.kernel import MIB
from tests.support.ranks import launcher_store


def between_barriers(measure):
    dist.barrier()
    figure = measure()
    dist.barrier()
    return figure


@pytest.mark.parametrize("first_to_drop", [0, 1])
def test_the_last_sharer_returns_all_pages_with_no_further_call(first_to_drop):
    def figures():
        return between_barriers(lambda: (kernel.heap_pages(), machine.shared_memory_in_use()))

    def body(rank):
        tensor = symmem.full((256 * MIB,), 1, dtype=torch.uint8)
        symmem.rendezvous(tensor)
        if rank == first_to_drop:
            del tensor
        ours, machines = figures()
        assert ours >= 512 * MIB
        tensor = None
        ours_after, machines_after = figures()
        assert ours_after < MIB
        return machines - machines_after

    # Other tests move the machine's figure too, though hardly in the same instant every time.
    assert any(abs(run_ranks(body, 2)[0] - 512 * MIB) < 32 * MIB for _ in range(5))


def test_a_pool_keeps_the_pages_until_it_is_emptied():
    def body(rank):
        pool = symmem.MemPool()
        for _ in range(2):
            with symmem.use_mem_pool(pool):
                symmem.rendezvous(symmem.full((256 * MIB,), 1, dtype=torch.uint8))
            assert 512 * MIB <= between_barriers(kernel.heap_pages) < 513 * MIB
        pool.empty_cache()
        assert between_barriers(kernel.heap_pages) < MIB

    run_ranks(body, 2)


def test_a_pool_emptied_before_the_peer_lets_go_still_gives_its_pages_up():
    def body(rank):
        pool = symmem.MemPool()
        with symmem.use_mem_pool(pool):
            symmem.rendezvous(tensor := symmem.full((8 * MIB,), 1, dtype=torch.uint8))
        for turn in range(2):
            if rank == turn:
                del tensor
                pool.empty_cache()
            dist.barrier()
        assert between_barriers(kernel.heap_pages) < MIB

    run_ranks(body, 2)


def test_a_hundred_heaps_worth_leaves_everything_flat():
    def body(rank):
        symmem.init(heap_limit="8 MiB")
        store = launcher_store()

        def churn(rounds):
            for index in range(rounds):
                tensor = symmem.empty(2 * MIB + index % 7 * 4096, dtype=torch.uint8)
                tensor[::65536] = 1
                symmem.rendezvous(tensor).barrier()
                del tensor
            symmem.collect()
            return between_barriers(
                lambda: (
                    symmem.memory_stats().reserved_bytes,
                    kernel.heap_pages(),
                    len(kernel.descriptors()),
                    kernel.mappings(),
                    store.num_keys(),
                )
            )

        assert churn(10) == churn(400)

    run_ranks(body, 2)


def test_a_tensor_of_most_of_the_heap_waits_for_a_slower_peer_to_release_the_last():
    def body(rank):
        symmem.init(heap_limit="8 MiB")
        for _ in range(3):
            symmem.rendezvous(tensor := symmem.empty(6 * MIB, dtype=torch.uint8))
            time.sleep(0.05 * rank)
            del tensor
        symmem.rendezvous(tensor := symmem.empty(6 * MIB, dtype=torch.uint8))
        if rank == 0:
            del tensor
            with pytest.raises(symmem.OutOfMemoryError, match=r"6\.0 MiB\) pending on peers"):
                symmem.empty(6 * MIB, dtype=torch.uint8)
        dist.barrier()

    run_ranks(body, 2)


def test_tensors_cost_no_descriptor_or_mapping_each():
    def body(rank):
        symmem.rendezvous(symmem.empty(1))
        descriptors = len(kernel.descriptors())
        tensors = [symmem.empty(1) for _ in range(5000)]
        for tensor in tensors:
            symmem.rendezvous(tensor)
        assert len(kernel.descriptors()) <= descriptors
        assert kernel.mappings() < 10

    run_ranks(body, 2)


def test_freed_neighbours_coalesce():
    def body(rank):
        small = [symmem.empty(MIB, dtype=torch.uint8) for _ in range(32)]
        start = small[0].data_ptr()
        del small[::2]
        del small[:-1]
        assert symmem.empty(31 * MIB, dtype=torch.uint8).data_ptr() == start

    run_ranks(body, 1)


def test_finalize_returns_every_mapping_and_descriptor():
    def body(rank):
        before = sorted(kernel.descriptors().values())
        symmem.rendezvous(symmem.empty(10))
        assert kernel.mappings() > 0
        symmem.finalize()
        assert kernel.mappings() == 0
        after = sorted(kernel.descriptors().values())
        assert [each for each in after if "/proc" not in each] == [
            each for each in before if "/proc" not in each
        ]

    run_ranks(body, 3)


def test_under_an_address_space_limit_and_as_another_user():
    def body(rank):
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        symmem.empty(1)
        symmem.finalize()  # Whatever is imported lazily has been, while it could be read.
        if os.getuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        # Far more than the limit in all, and growing, so that no segment can be used twice.
        for step in range(24):
            tensor = symmem.empty((500 + 20 * step) * MIB, dtype=torch.uint8)
            tensor[-1] = rank
            handle = symmem.rendezvous(tensor)
            assert handle.get_buffer(3 - rank, tensor.shape, tensor.dtype)[-1] == 3 - rank
            del tensor
            symmem.collect()
        assert_all_freed()
        return os.getuid()

    assert 0 not in run_ranks(body, 4)


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_FSIZE])
def test_one_ranks_limit_is_an_error_on_all_and_nothing_leaks(limit):
    def body(rank):
        symmem.rendezvous(symmem.empty(1))
        if rank == 1:
            most = 512 * MIB + (kernel.address_space() if limit == resource.RLIMIT_AS else 0)
            resource.setrlimit(limit, (most, resource.RLIM_INFINITY))
        with pytest.raises(symmem.OutOfMemoryError, match=r"(?s)failed on rank 1.*ulimit"):
            symmem.empty(1024 * MIB, dtype=torch.uint8)
        if limit == resource.RLIMIT_AS:
            # Room for its own block, but not to map its peer's.
            tensor = symmem.empty(300 * MIB, dtype=torch.uint8)
            with pytest.raises(symmem.OutOfMemoryError, match="rendezvous failed on rank 1"):
                symmem.rendezvous(tensor)
            del tensor
        symmem.rendezvous(symmem.empty(1))
        assert_all_freed()

    run_ranks(body, 2, strict=True)
