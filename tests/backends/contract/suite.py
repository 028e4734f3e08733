"""The ownership rules, as any back end must keep them."""

import gc
import random

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import LeakError, assert_all_freed

from .model import Program, paused_collector

MIB = 1 << 20


def run(backend, body, world):
    if world not in backend.world_sizes:
        pytest.skip(f"this back end cannot run {world} ranks here")
    return backend.launch(body, world)


def filled(backend, count, value):
    tensor = symmem.full((count,), value, dtype=torch.float32, device=backend.device)
    backend.synchronize()
    return tensor


def next_ranks_view(handle, tensor):
    return handle.get_buffer((handle.rank + 1) % handle.world_size, tensor.shape, tensor.dtype)


class BackendContract:
    @pytest.mark.parametrize("world", [1, 2, 4])
    def test_ranks_read_and_write_each_other(self, backend, world):
        def body(rank):
            tensor = filled(backend, 1024, rank)
            assert tensor.data_ptr() % 256 == 0
            handle = symmem.rendezvous(tensor)
            assert (handle.rank, handle.world_size, handle.buffer_size) == (rank, world, 4096)
            assert handle.buffer_ptrs[rank] == tensor.data_ptr()
            theirs = next_ranks_view(handle, tensor)
            assert theirs.eq((rank + 1) % world).all()
            handle.barrier()
            backend.synchronize()
            theirs.fill_(100 + rank)
            handle.put_signal((rank + 1) % world, channel=1)
            handle.wait_signal((rank - 1) % world, channel=1)
            backend.synchronize()
            assert tensor.eq(100 + (rank - 1) % world).all()
            assert not handle.get_signal_pad(rank).view(torch.int32).any()
            del tensor
            assert symmem.num_active_allocations() == 1, "a peer view keeps it active"
            del theirs
            assert symmem.num_active_allocations() == 0
            assert_all_freed()

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2])
    def test_freed_means_freed_and_only_a_pool_caches(self, backend, world):
        def body(rank):
            def held():
                symmem.collect()
                figure = backend.held_bytes()
                dist.barrier()
                return figure

            symmem.rendezvous(filled(backend, 1, 0))
            before = held()
            tensor = filled(backend, 2 * MIB, 1)
            symmem.rendezvous(tensor)
            assert held() >= before + 8 * MIB
            del tensor
            assert held() < before + MIB

            pool = symmem.MemPool(backend.device)
            addresses = set()
            for _ in range(3):
                with symmem.use_mem_pool(pool):
                    addresses.add(
                        symmem.rendezvous(kept := filled(backend, 2 * MIB, 1)).buffer_ptrs[rank]
                    )
                del kept
                assert held() >= before + 8 * MIB
            assert len(addresses) == 1
            assert 8 * MIB <= symmem.memory_stats().cached_bytes < 9 * MIB
            with pytest.raises(LeakError, match="MemPool"):
                assert_all_freed()
            pool.empty_cache()
            assert held() < before + MIB
            assert_all_freed()

        run(backend, body, world)

    def test_a_cache_of_handles_keeps_nothing(self, backend):
        def body(rank):
            handles = [symmem.rendezvous(filled(backend, 10, rank)) for _ in range(5)]
            assert symmem.num_active_allocations() == 0
            for use in (handles[0].barrier, lambda: handles[1].buffer_ptrs):
                with pytest.raises(symmem.StaleHandleError, match=r"suite\.py:\d+"):
                    use()
            assert not any(handle.is_valid for handle in handles)
            assert_all_freed()

        run(backend, body, 2)

    def test_ranks_drop_in_different_orders_and_inside_a_collective(self, backend):
        class Collecting(torch.overrides.TorchFunctionMode):
            """Runs the cycle collector while rendezvous reads its argument."""

            def __torch_function__(self, func, types, args=(), kwargs=None):
                gc.collect(0)
                return func(*args, **(kwargs or {}))

        def body(rank):
            tensors = [filled(backend, 100 * (index + 1), rank) for index in range(12)]
            for index in range(12):
                symmem.rendezvous(tensors[index])
            random.Random(rank).shuffle(tensors)
            while tensors:
                with paused_collector():
                    other = filled(backend, 7, 0)
                    cycle = [tensors.pop()]
                    if rank == 1:
                        cycle.append(cycle)
                    del cycle
                    with Collecting():
                        symmem.rendezvous(other).barrier()
                    backend.synchronize()
                    del other
                    assert symmem.num_active_allocations() == len(tensors)
            assert_all_freed()

        run(backend, body, 3)

    @pytest.mark.parametrize("pooled", [False, True])
    def test_a_peer_view_never_shows_a_later_tenant(self, backend, pooled):
        def body(rank):
            pool = symmem.MemPool(backend.device) if pooled else None

            def make(value):
                if pool is None:
                    return filled(backend, 5000, value)
                with symmem.use_mem_pool(pool):
                    return filled(backend, 5000, value)

            tensor = make(rank + 1)
            address = tensor.data_ptr()
            old = symmem.rendezvous(tensor)
            view = next_ranks_view(old, tensor) if rank == 1 else None
            old.put_signal(1 - rank, channel=2)  # Never taken, so the pad is left dirty.
            backend.synchronize()
            del tensor
            for _ in range(3):
                symmem.collect()
                assert make(99).data_ptr() != address
            assert symmem.memory_stats().pending_allocations >= 1 - rank
            assert view is None or view.eq(1).all()
            dist.barrier()
            del view
            symmem.collect()

            # Now the address is reused, as a new allocation.
            fresh = [make(10 * (rank + 1) + index) for index in range(4)]
            assert address in [tensor.data_ptr() for tensor in fresh]
            for index, tensor in enumerate(fresh):
                handle = symmem.rendezvous(tensor)
                assert next_ranks_view(handle, tensor).eq(10 * (2 - rank) + index).all()
                assert not handle.get_signal_pad(rank).view(torch.int32).any()
            with pytest.raises(symmem.StaleHandleError):
                old.get_buffer(0, [1], torch.float32)
            dist.barrier()

        run(backend, body, 2)

    def test_ranks_that_ask_for_different_sizes_all_raise_and_go_on(self, backend):
        def body(rank):
            with pytest.raises(symmem.AsymmetryError, match=r"(?s)400 bytes.*800 bytes.*suite\.py"):
                symmem.rendezvous(filled(backend, 100 * (rank + 1), 0))
            gc.collect(0)
            tensor = filled(backend, 100, rank)
            assert next_ranks_view(symmem.rendezvous(tensor), tensor).eq(1 - rank).all()
            del tensor
            assert_all_freed()

        run(backend, body, 2)

    def test_one_ranks_bad_argument_is_every_ranks_error(self, backend):
        def body(rank):
            tensor = filled(backend, 10, 0)
            expected = symmem.AsymmetryError if rank else symmem.InvalidArgumentError
            with pytest.raises(
                expected, match=r"(?s)failed on rank 0.*not in this rank's symmetric"
            ):
                symmem.rendezvous(tensor if rank else torch.ones(10))
            if backend.collective:
                with pytest.raises(expected, match="not a device"):
                    symmem.empty(10, device=backend.device if rank else "gpu")
                with pytest.raises(expected, match="size is negative"):
                    symmem.empty(10 if rank else -10, device=backend.device)
            symmem.rendezvous(tensor).barrier()
            backend.synchronize()
            del tensor
            assert_all_freed()

        run(backend, body, 2)

    def test_views_and_bounds(self, backend):
        def body(rank):
            raw = symmem.zeros(4, 64, dtype=torch.uint8, device=backend.device)
            row = raw[1].view(torch.int32).fill_(rank + 1)
            backend.synchronize()
            handle = symmem.rendezvous(row)
            assert (handle.offset, handle.buffer_size, symmem.num_active_allocations()) == (
                64,
                256,
                1,
            )
            assert handle.get_remote_tensor(1 - rank, [16], torch.int32).eq(2 - rank).all()
            assert handle.get_buffer(1 - rank, [16], torch.int32, 16).eq(2 - rank).all()
            assert symmem.rendezvous(raw).offset == 0

            words = handle.signal_pad_size // 4
            for call, last in [
                (lambda n: handle.get_buffer(n, [1], torch.uint8), 1),
                (lambda n: handle.get_buffer(0, [n], torch.int32), 64),
                (lambda n: handle.get_buffer(0, [1], torch.int32, n), 63),
                (lambda n: handle.get_remote_tensor(0, [n], torch.uint8), 192),
                (lambda n: handle.get_signal_pad(n), 1),
                (lambda n: handle.get_signal_pad(0, [n]), words),
                (lambda n: handle.get_signal_pad(0, [1], storage_offset=n), words - 1),
                (handle.barrier, words // 2 - 1),
                (
                    lambda n: (handle.put_signal(1 - rank, n), handle.wait_signal(1 - rank, n)),
                    words // 2 - 1,
                ),
            ]:
                for beyond in (-1, last + 1, 1 << 70):
                    with pytest.raises(symmem.InvalidArgumentError):
                        call(beyond)
                call(last)
            for call in (handle.put_signal, handle.wait_signal):
                for beyond in (-1, 2):
                    with pytest.raises(symmem.InvalidArgumentError, match="_rank is"):
                        call(beyond)
            backend.synchronize()
            dist.barrier()

        run(backend, body, 2)

    @pytest.mark.parametrize("world", [1, 2])
    def test_the_heap_limit_names_the_largest_holders(self, backend, world):
        def body(rank):
            symmem.init(backend.device, heap_limit="16 MiB")
            large = symmem.empty(10 * MIB, dtype=torch.uint8, device=backend.device)
            with pytest.raises(symmem.OutOfMemoryError, match=r"10\.0 MiB\) in 1 from .*suite\.py"):
                symmem.empty(8 * MIB, dtype=torch.uint8, device=backend.device)
            del large
            # A hundred heaps' worth, with nothing but the allocations themselves to reclaim it.
            for _ in range(320):
                symmem.rendezvous(symmem.empty(5 * MIB, dtype=torch.uint8, device=backend.device))
            stats = symmem.memory_stats()
            assert stats.peak_reserved_bytes - stats.internal_bytes < 17 * MIB
            assert_all_freed()

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2])
    def test_finalize_refuses_while_in_use_and_allows_a_second_init(self, backend, world):
        def body(rank):
            tensor = filled(backend, 10, rank)
            handle = symmem.rendezvous(tensor)
            if rank == 1:
                del tensor
            with pytest.raises(symmem.InUseError, match=r"(?s)rank 0:.*40 B float32"):
                symmem.finalize()
            if rank == 0:
                assert next_ranks_view(handle, tensor).eq(world - 1).all()
                del tensor
            symmem.finalize()
            assert symmem.memory_stats().reserved_bytes == 0
            tensor = filled(backend, 10, rank)
            assert next_ranks_view(symmem.rendezvous(tensor), tensor).eq((rank + 1) % world).all()
            assert not handle.is_valid
            del tensor
            symmem.finalize()

        run(backend, body, world)

    @pytest.mark.parametrize(("world", "seed"), [(1, 1), (2, 2), (3, 3), (4, 4)])
    def test_random_programs_follow_the_model(self, backend, world, seed):
        run(backend, lambda rank: Program(backend, seed, rank).run(1500), world)
