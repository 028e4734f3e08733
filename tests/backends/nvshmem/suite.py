"""What the NVSHMEM back end must do beyond the common contract, on a GPU and over the double."""

import ctypes
import threading

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_all_freed
from tests.backends.contract.suite import run

from .faults import expect_a_stop, provoking, run_to_a_fault

MIB = 1 << 20


def zeros(count, dtype=torch.uint8):
    return symmem.zeros(count, dtype=dtype, device="cuda")


def pad_is_clear(handle):
    return not handle.get_signal_pad(handle.rank).view(torch.int32).any()


def read_pointers(backend, address, count):
    """An array of pointers in device memory."""
    if backend.plain_device == "cpu":
        return list((ctypes.c_uint64 * count).from_address(address))

    class Array:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (count,), "typestr": "<i8", "data": (address, False), "version": 2}

    return torch.as_tensor(Array(), device="cuda").tolist()


class SignalContract:
    """Holds whether or not peers have addresses."""

    @pytest.mark.parametrize("world", [1, 2, 3, 4])
    def test_barriers_and_signals_order_the_data(self, backend, world):
        def body(rank):
            tensor = zeros(world, torch.int32)
            handle = symmem.rendezvous(tensor)
            assert read_pointers(backend, handle.buffer_ptrs_dev, world) == handle.buffer_ptrs
            assert (
                read_pointers(backend, handle.signal_pad_ptrs_dev, world) == handle.signal_pad_ptrs
            )
            handle.barrier()
            after, before = (rank + 1) % world, (rank - 1) % world
            for step in range(1, 2 * world + 1):
                value = torch.full((1,), step, dtype=torch.int32, device=backend.plain_device)
                backend.delay(0.01 * (rank == step % world))
                for peer in range(world):
                    ops.put(value, handle, peer, offset=rank)
                handle.barrier()
                assert tensor.eq(step).all()
                handle.barrier()
                backend.delay(0.01 * (rank == step % world))
                ops.put(value.neg_(), handle, after, offset=rank)
                handle.put_signal(after, channel=1)
                handle.wait_signal(before, channel=1)
                assert tensor[before].item() == -step
                handle.barrier()
            assert pad_is_clear(handle)

        run(backend, body, world)

    def test_signals_are_queued_and_none_is_lost(self, backend):
        def body(rank):
            handle = symmem.rendezvous(tensor := zeros(1))
            # Rank 1 returns from all its waits before rank 0 has sent anything.
            for _ in range(20 * rank):
                handle.wait_signal(0)
            dist.barrier()
            for _ in range(20 * (1 - rank)):
                handle.put_signal(1)
            backend.synchronize()
            dist.barrier()
            if rank == 1:
                with provoking(backend):
                    handle.wait_signal(0, timeout_ms=20)
                expect_a_stop(backend, symmem.PeerTimeoutError, "wait_signal")
            del tensor

        run_to_a_fault(backend, body, 2)

    def test_a_signals_timeout_stops_the_device(self, backend):
        def body(rank):
            handle = symmem.rendezvous(tensor := zeros(1))
            with provoking(backend):
                if rank == 0:
                    telltale = r"wait_signal\(channel 3\) at .*suite\.py:\d+ .*rank 1 .* 0\.05 s"
                    handle.wait_signal(1, channel=3, timeout_ms=50)
                else:
                    telltale = r"put_signal\(channel 2\)"
                    handle.put_signal(0, channel=2)
                    handle.put_signal(0, channel=2, timeout_ms=50)  # The first is still there.
            calls = handle.barrier, symmem.collect, lambda: ops.put(tensor, handle, 0)
            expect_a_stop(backend, symmem.PeerTimeoutError, telltale, *calls)

        run_to_a_fault(backend, body, 2)

    @pytest.mark.parametrize("world", [2, 4])
    def test_a_barrier_that_a_rank_misses_fails_on_all_the_others(self, backend, world):
        def body(rank):
            handle = symmem.rendezvous(tensor := zeros(1))
            if rank != 0:
                with provoking(backend):
                    handle.barrier(timeout_ms=200)
                expect_a_stop(backend, symmem.PeerTimeoutError, r"barrier\(channel 0\)")
            del tensor

        run_to_a_fault(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 4])
    def test_put_and_get_take_any_local_tensor(self, backend, world):
        def body(rank):
            count = 5 * MIB // 2  # More than is staged at a time.
            tensor, symmetric = zeros(count + 8, torch.int32), zeros(count, torch.int32)
            handle = symmem.rendezvous(tensor[3:])
            ramp = torch.arange(count, dtype=torch.int32, device=backend.plain_device)
            before = (rank - 1) % world
            handle.barrier()
            for step, local in enumerate([symmetric, ramp.clone()]):
                ops.put(local.copy_(ramp + rank + step), handle, (rank + 1) % world, offset=2)
                handle.barrier()
                assert torch.equal(tensor[5:-3], ramp + before + step)
                assert not tensor[:5].any()
                assert not tensor[-3:].any()
                ops.get(local, handle, before, offset=2)
                assert torch.equal(local, ramp + (before - 1) % world + step)
                handle.barrier()
            ops.put(ramp[:0], handle, before)
            backend.synchronize()
            del tensor, symmetric
            with pytest.raises(symmem.StaleHandleError):
                ops.get(ramp, handle, before)

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 4])
    def test_a_graph_captures_earlier_tensors_but_no_allocation(self, backend, world):
        def body(rank):
            tensor, source, unshared = zeros(64), zeros(64), zeros(64)
            handle = symmem.rendezvous(tensor)
            doomed = [zeros(64)]

            def work():
                for refused in (
                    lambda: symmem.empty(1, device="cuda"),
                    lambda: symmem.rendezvous(unshared),
                    symmem.collect,
                ):
                    with pytest.raises(symmem.SymmemError, match="CUDA graph is being captured"):
                        refused()
                doomed.clear()
                symmem.rendezvous(tensor).barrier()
                ops.put(source, handle, (rank + 1) % world)
                handle.barrier()

            replay = backend.capture(work)
            assert not tensor.any()
            dist.barrier()
            for step in range(1, 4):
                source.fill_(10 * step + rank)
                replay()
                assert tensor.eq(10 * step + (rank - 1) % world).all()
            backend.synchronize()

        run(backend, body, world)


class StreamContract:
    @pytest.mark.parametrize("pooled", [False, True])
    @pytest.mark.parametrize("world", [1, 2])
    def test_a_block_outlasts_late_work_on_any_stream(self, backend, world, pooled):
        def body(rank):
            pool = symmem.MemPool("cuda")

            def make():
                with symmem.use_mem_pool(pool if pooled else symmem.MemPool("cuda")):
                    return symmem.empty(4096, dtype=torch.uint8, device="cuda")

            tensor = make()
            address = tensor.data_ptr()
            view = symmem.rendezvous(tensor).get_buffer(world - 1, [4096], torch.uint8)
            if rank == 0:
                with backend.new_stream():
                    backend.delay(0.3)
                    backend.fill(view, 7)
            del tensor, view
            assert symmem.num_active_allocations() == 0
            tenant = make().zero_()
            assert tenant.data_ptr() == address
            backend.synchronize()
            dist.barrier()
            assert not tenant.any()

        run(backend, body, world)

    def test_any_thread_may_call(self, backend):
        def body(rank):
            device = symmem.MemPool("cuda").device
            symmem.init(device)
            outcomes = []

            def work():
                handle = symmem.rendezvous(tensor := symmem.empty(8, device=device))
                handle.barrier()
                outcomes.append(tensor)

            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            assert symmem.is_symm_mem_tensor(outcomes.pop())
            assert_all_freed()

        run(backend, body, 2)

    def test_a_request_beyond_the_card_is_refused_by_all(self, backend):
        def body(rank):
            symmem.init("cuda", heap_limit=1 << 50)
            kept = zeros(100).fill_(5)
            for size in (1 << 40, 1 << 62):
                with pytest.raises(symmem.OutOfMemoryError):
                    symmem.empty(size, dtype=torch.uint8, device="cuda")
            assert kept.eq(5).all()
            assert not zeros(100).any()

        run(backend, body, 2)
