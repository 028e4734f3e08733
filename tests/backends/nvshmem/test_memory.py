"""Room and reclaim, as the double's log and figures show them."""

import threading

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._base import cuda
from symmem.testing import assert_all_freed

from . import rig
from .faults import provoking, run_to_a_fault

MIB = 1 << 20


def empty(count=8):
    return symmem.empty(count, dtype=torch.uint8, device="cuda")


def test_a_release_calls_no_cuda_and_the_free_waits_for_the_last_rank():
    def body(rank):
        tensors = [empty(1000 * size) for size in (1, 2, 3)]
        handles = [symmem.rendezvous(tensor) for tensor in tensors]
        blocks = [block for _, *block in rig.log("malloc")[-3:]]
        rig.delay(0.2)
        calls = rig.call("double_driver_calls")
        tensors[2 * rank] = None
        dropper = threading.Thread(target=tensors.__setitem__, args=(1, None))
        dropper.start()
        dropper.join()
        assert (rig.call("double_driver_calls"), rig.log("free")) == (calls, [])
        symmem.collect()
        assert [block for _, *block in rig.log("free")] == [blocks[1]]
        tensors.clear()
        empty()
        assert [block for _, *block in rig.log("free")] == [blocks[1], blocks[0], blocks[2]]
        assert not any(handle.is_valid for handle in handles)

    rig.run_audited(body, 2)


def test_the_device_is_waited_for_only_before_a_free():
    def body(rank):
        kept = [empty() for _ in range(5)]
        if rank == 0:
            kept.pop()  # It stays pending, since rank 1 keeps its own.
        assert rig.costs(lambda: kept.append(empty()))["device_syncs"] == 0
        del kept[0]
        assert rig.costs(lambda: kept.extend([empty(), empty()]))["device_syncs"] == 1

    rig.run_audited(body, 2)


@pytest.mark.parametrize(
    ("machine", "shared", "launches", "device_syncs"),
    [
        ({}, False, 0, 0),
        ({}, True, 1, 0),
        ({"DOUBLE_RANKS_PER_HOST": 1}, False, 0, 0),
        ({"DOUBLE_RANKS_PER_HOST": 1}, True, 0, 1),
        ({"DOUBLE_OLD_DRIVER": 1}, False, 0, 1),
    ],
)
def test_a_warm_pool_orders_reuse_on_the_device_where_it_can(
    machine, shared, launches, device_syncs
):
    def body(rank):
        with symmem.use_mem_pool(symmem.MemPool("cuda")):
            tensor = empty(MIB)
            address = tensor.data_ptr()
            if shared:
                symmem.rendezvous(tensor)
            with rig.new_stream():
                rig.delay(0.2)
                rig.fill(tensor, 7)
            del tensor
            made = []
            assert rig.costs(lambda: made.append(empty(MIB))) == {
                "launches": launches,
                "host_rounds": 1 + device_syncs,
                "device_syncs": device_syncs,
                "nvshmem_calls": 0,
            }
        assert made[0].data_ptr() == address
        with rig.new_stream():
            rig.fill(made[0], 1)
        rig.synchronize()
        assert made[0].eq(1).all()

    rig.run_audited(body, 2, **machine)


def test_what_waits_behind_a_pools_fence_has_a_deadline():
    def body(rank):
        symmem.init("cuda", timeout=0.3)
        with symmem.use_mem_pool(symmem.MemPool("cuda")):
            empty()
            with rig.stalled():
                tensor = empty()
                for call in (lambda: symmem.rendezvous(tensor), lambda: empty(MIB)):
                    with pytest.raises(symmem.PeerTimeoutError, match="GPU did not finish"):
                        call()
            rig.synchronize()
            symmem.rendezvous(empty(MIB))

    rig.run_audited(body, 1)


def test_room_is_checked_on_all_ranks_before_the_heap_would_grow():
    def body(rank):
        kept = [empty().fill_(7)]
        if rank == 1:
            rig.call("double_take_memory", rig.call("double_free_memory"))
        kept.append(empty(160 * MIB))  # What NVSHMEM already has needs no free memory.
        calls = rig.log()
        with pytest.raises(symmem.OutOfMemoryError, match=r"(?s)rank 1.*GPU has 0 bytes free.*160"):
            empty(100 * MIB)
        assert rig.log() == calls
        kept.pop()
        kept += [empty(100 * MIB), empty(100 * MIB)]
        assert kept[0].eq(7).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize(
    ("environment", "fits", "message"),
    [
        ({"NVSHMEM_MAX_MEMORY_PER_GPU": 1100 * MIB}, 600, "NVSHMEM_MAX_MEMORY_PER_GPU"),
        (
            {"NVSHMEM_DISABLE_CUDA_VMM": 1, "NVSHMEM_SYMMETRIC_SIZE": 1024 * MIB},
            1000,
            "NVSHMEM_SYMMETRIC_SIZE",
        ),
        ({"DOUBLE_NO_GPUDIRECT": 1}, 1000, r"fixed at 1\.0 GiB, since this GPU has no GPUDirect"),
        ({"DOUBLE_ONE_CARD": 1, "DOUBLE_MEMORY_MIB": 2200}, 600, "for each of 2 ranks"),
    ],
)
def test_each_of_nvshmems_limits_is_an_error_and_not_an_exit(environment, fits, message):
    def body(rank):
        kept = [empty(fits * MIB // 2) for _ in range(2)]
        with pytest.raises(symmem.OutOfMemoryError, match=message):
            empty(600 * MIB)
        kept.append(empty())

    rig.run_audited(body, 2, **environment)


def test_tables_and_lanes_stay_flat():
    def body(rank):
        def cycle():
            group = dist.new_group([0, 1])
            tensors = [empty(16) for _ in range(4)]
            if rank < 2:
                for index in range(4):
                    symmem.rendezvous(tensors[index], group).barrier()
                ops.all_reduce(tensors[0], group=group)
                dist.destroy_process_group(group)
            tensors.clear()
            assert_all_freed()
            stats = symmem.memory_stats("cuda")
            return stats.reserved_bytes, rig.held_bytes(), rig.call("double_resources")

        assert len({cycle() for _ in range(70)}) == 1
        assert rig.log("create_team") == []

    rig.run_audited(body, 3)


def test_groups_of_the_same_ranks_share_lanes_once_there_are_many():
    def body(rank):
        tensor = empty(16).fill_(1)
        groups = [dist.new_group([0, 1]) for _ in range(70)]
        for group in groups + groups:
            ops.all_reduce(tensor, "max", group)
        assert ops.all_reduce(tensor).eq(2).all()

    rig.run_audited(body, 2)


def test_more_handles_than_one_slab_of_tables_holds():
    def body(rank):
        tensors = [empty()]
        before = symmem.memory_stats("cuda").internal_bytes
        tensors += [empty() for _ in range(300)]
        tables = {symmem.rendezvous(tensor).buffer_ptrs_dev for tensor in tensors}
        assert len(tables) == 301
        assert symmem.memory_stats("cuda").internal_bytes > before

    rig.run_audited(body, 1)


def test_a_network_peer_has_no_address_and_few_channels():
    def body(rank):
        symmem.set_signal_pad_size(1 << 16)
        handle = symmem.rendezvous(tensor := empty())
        assert handle.buffer_ptrs[1 - rank] == handle.signal_pad_ptrs[1 - rank] == 0
        assert handle.buffer_ptrs[rank] == tensor.data_ptr()
        with pytest.raises(symmem.InvalidArgumentError, match="use put and get"):
            handle.get_buffer(1 - rank, [1], torch.uint8)
        handle.barrier(1151)
        with pytest.raises(symmem.InvalidArgumentError, match="0 to 1151 cross the network"):
            handle.barrier(1152)

    rig.run_audited(body, 2, DOUBLE_RANKS_PER_HOST=1)


def test_a_pooled_block_forgets_its_network_signals():
    def body(rank):
        with symmem.use_mem_pool(symmem.MemPool("cuda")):
            symmem.rendezvous(tensor := empty()).put_signal(1 - rank)
            address, tensor = tensor.data_ptr(), None
            handle = symmem.rendezvous(tensor := empty())
        assert tensor.data_ptr() == address
        with provoking(rig):
            handle.wait_signal(1 - rank, timeout_ms=10)
        rig.synchronize()
        with pytest.raises(symmem.PeerTimeoutError):
            handle.barrier()

    run_to_a_fault(rig.gpu(DOUBLE_RANKS_PER_HOST=1), body, 2)


def test_an_operand_on_another_device_is_refused():
    def body(rank):
        handle = symmem.rendezvous(tensor := empty(16))
        stray = torch.empty(8, dtype=torch.uint8)
        cuda.is_on = lambda each, index: rank == 0 or each is not stray
        with pytest.raises(symmem.SymmemError, match="tensor is on cpu, but symmem runs on cuda:1"):
            ops.all_gather(tensor, stray)
        if rank == 1:
            with pytest.raises(symmem.InvalidArgumentError, match="src is on cpu"):
                ops.put(stray, handle, 0)
        assert rig.call("double_launches") == 0

    rig.run_audited(body, 2)


def test_a_rendezvous_does_not_spoil_another_threads_capture():
    def body(rank):
        tensor = empty()

        def elsewhere():
            thread = threading.Thread(target=lambda: handles.append(symmem.rendezvous(tensor)))
            thread.start()
            thread.join()

        handles = []
        rig.capture(elsewhere)
        assert handles[0].is_valid

    rig.run_audited(body, 1)
