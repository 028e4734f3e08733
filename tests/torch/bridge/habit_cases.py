"""What serving and training frameworks do with torch's API, on four ranks."""

import ctypes
import inspect
import threading

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory

import symmem
from symmem.testing import LeakError, assert_all_freed, assert_no_active_allocations
from tests.support import kernel

from .support import gathered, numbers, raises, same, summed, symmetric, world

ops = torch.ops.symm_mem
CPU = torch.device("cpu")


def pair_of(rank):
    return [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]


def case_naming_a_gpu_backend_changes_nothing(rank):
    if torch.cuda.device_count() == 0:
        symm_mem.set_backend("NVSHMEM")
        symm_mem.empty(1)
        symm_mem.set_backend("NVSHMEM")
    symm_mem.set_backend("SYMMEM")
    symmem.install("CPU")
    assert symm_mem.get_backend("cpu") == "SYMMEM"


def case_symmem_sees_the_memory_and_names_the_line(rank):
    tensor, line = symm_mem.empty(3, 5, dtype=torch.bfloat16), inspect.currentframe().f_lineno
    (record,) = symmem.active_allocations()
    assert (record.nbytes, record.site) == (30, f"{__file__}:{line}")
    assert symmem.is_symm_mem_tensor(tensor[1])
    if torch.__version__ >= "2.13":
        assert symm_mem.is_symm_mem_tensor(tensor[1])
        assert symm_mem.is_symm_mem_tensor(symmem.empty(0))
        assert not symm_mem.is_symm_mem_tensor(tensor.clone())
    with raises(LeakError, f"30 B.*habit_cases.py:{line}"):
        assert_no_active_allocations()
    del tensor
    assert symmem.num_active_allocations() == 0


def case_every_member_of_the_handle(rank):
    tensor = symmetric(numbers(2, 8))
    theirs = gathered(tensor)
    handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
    assert symm_mem.rendezvous(tensor[1], world()) is handle
    assert symm_mem.rendezvous(tensor.clone(), world()) is None
    assert (handle.rank, handle.world_size, handle.device) == (rank, 4, CPU)
    assert (handle.buffer_size, handle.offset, handle.multicast_ptr) == (64, 0, 0)
    assert handle.signal_pad_size == 9216
    assert not _SymmetricMemory.has_multicast_support(torch._C._autograd.DeviceType.CPU, 0)
    assert handle.buffer_ptrs[rank] == tensor.data_ptr()
    assert handle.signal_pad_ptrs == symmem.rendezvous(tensor).signal_pad_ptrs
    four = ctypes.c_void_p * 4
    assert list(four.from_address(handle.buffer_ptrs_dev)) == handle.buffer_ptrs
    assert list(four.from_address(handle.signal_pad_ptrs_dev)) == handle.signal_pad_ptrs
    ops._barrier(handle.boxed())
    for peer in range(4):
        same(handle.get_buffer(peer, (8,), torch.float32, 8), theirs[peer][1])
        same(handle.get_remote_tensor(peer, (2, 8), torch.float32), theirs[peer])

    handle.put_signal((rank + 1) % 4, channel=2)
    dist.barrier()
    signalled = handle.get_signal_pad(rank, [], torch.int32).nonzero().flatten().tolist()
    assert signalled == [2 * 4 + (rank - 1) % 4]
    handle.wait_signal((rank - 1) % 4, channel=2)
    assert not handle.get_signal_pad(rank, [], torch.int32).any()


def case_discarded_handle_and_bfloat16_prefixes(rank):
    buffer = symm_mem.empty(4096, dtype=torch.bfloat16)
    symm_mem.rendezvous(buffer, world())
    for count in (2, 4096, 100):
        own = numbers(count, dtype=torch.bfloat16, seed=count)
        buffer.fill_(5)[:count].copy_(own)
        ops.two_shot_all_reduce_(buffer[:count], "sum", world())
        same(buffer[:count], summed(own))
        assert buffer[count:].eq(5).all()


def case_an_op_is_the_rendezvous(rank):
    tensor = symmetric(torch.full((4,), float(rank)))
    assert ops.one_shot_all_reduce(tensor, "sum", world()).eq(6).all()
    if rank == 3:  # Alone, so it must not communicate.
        assert symm_mem.rendezvous(tensor, world()).get_buffer(1, [4], tensor.dtype).eq(1).all()


def case_typed_views_of_one_byte_buffer(rank):
    arena = symm_mem.empty(2048, dtype=torch.uint8)
    rows, out = arena[256:1280].view(torch.float32).view(2, 16, 8)
    tables = arena[1536 : 1536 + 96].view(torch.int64).view(3, 4)
    halves = arena[1792:1856].view(torch.bfloat16)
    own = numbers(16, 8)
    rows.copy_(own)
    halves.copy_(own[:4].flatten())
    tables[0] = 4
    ops.all_to_all_vdev(rows, out, tables[0], tables[1:], world())
    ops.multimem_all_reduce_(halves, "sum", world())
    same(out, torch.cat([each.chunk(4)[rank] for each in gathered(own)]))
    same(halves, summed(own)[:4].flatten().bfloat16())
    same(rows, own)
    assert tables.tolist() == [[4] * 4, [4] * 4, [0, 4, 8, 12]]
    assert symmem.num_active_allocations() == 1


def case_scratch_on_every_call_leaves_nothing(rank):
    def step():
        scratch = symm_mem.empty(kernel.MIB // 4).fill_(rank)
        handle = symm_mem.rendezvous(scratch, world())
        handle.barrier()
        assert handle.get_buffer((rank + 1) % 4, [1], scratch.dtype) == (rank + 1) % 4
        handle.barrier()

    def footprint():
        assert_all_freed()
        figures = kernel.heap_pages(), len(kernel.descriptors())
        dist.barrier()
        return figures

    step()
    pages, descriptors = footprint()
    for _ in range(25):
        step()
    later_pages, later_descriptors = footprint()
    assert later_pages < pages + kernel.MIB
    assert later_descriptors == descriptors


def case_one_tensor_in_the_world_and_a_subgroup(rank):
    pair = pair_of(rank)
    own = numbers(8)
    tensor = symmetric(own)
    wide, narrow = symm_mem.rendezvous(tensor, world()), symm_mem.rendezvous(tensor, pair)
    assert (wide.rank, wide.world_size, narrow.rank, narrow.world_size) == (rank, 4, rank % 2, 2)
    same(ops.one_shot_all_reduce(tensor, "sum", pair.group_name), summed(own, pair))
    same(ops.one_shot_all_reduce(tensor, "sum", world()), summed(own))
    wide.barrier()
    if symmem._runtime.context.context.heaps.of(CPU).options.collective:  # The GPU's rules.
        with raises(symmem.InvalidArgumentError, "overlaps channel 0"):
            narrow.barrier()
        narrow.barrier(channel=2)
        return
    for turn in range(20):
        for handle in (narrow, wide):
            tensor.fill_(turn + handle.world_size)
            handle.barrier()
            for peer in range(handle.world_size):
                assert handle.get_buffer(peer, [1], tensor.dtype) == turn + handle.world_size
            handle.barrier()


def case_signals_in_a_subgroup_name_ranks_of_the_world(rank):
    tensor = symmetric(torch.full((4,), rank))
    handle = symm_mem.rendezvous(tensor, pair_of(rank))
    pad = handle.get_signal_pad(handle.rank)
    if rank % 2:
        ops.nvshmem_wait_for_signal(pad, 9, rank - 1)
    else:
        ops.nvshmem_put_with_signal(tensor, pad, 9, rank + 1)
    assert tensor.eq(rank - rank % 2).all()


def case_a_handle_outlives_its_tensor(rank):
    handle = symm_mem.rendezvous(symmetric(torch.full((1024,), rank)), world())
    symm_mem.empty(1024, dtype=torch.int64).fill_(-1)
    handle.barrier()
    assert symmem.num_active_allocations() == 1
    for peer in range(4):
        assert handle.get_buffer(peer, [1024], torch.int64).eq(peer).all()
    handle.barrier()
    holder = [handle]
    del handle
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    assert symmem.num_active_allocations() == 0


def case_symmems_pool_and_tensors_serve_torchs_calls(rank):
    with symmem.use_mem_pool(pool := symmem.MemPool()):
        symm_mem.empty(1000)
    symmem.collect()
    assert symmem.memory_stats().cached_bytes > 0
    pool.empty_cache()
    tensor = symmem.full((4,), float(rank))
    assert symm_mem.rendezvous(tensor, world()).get_buffer(2, [4], tensor.dtype).eq(2).all()
    assert ops.one_shot_all_reduce(tensor, "sum", world()).eq(6).all()


def case_free_takes_torchs_tensors(rank):
    tensor = symm_mem.empty(2, 3)
    handle = symm_mem.rendezvous(tensor, world())
    with raises(symmem.InUseError, "torch's handles"):
        symmem.free(tensor)
    del handle
    symmem.free(tensor)
    assert (tensor.numel(), symmem.num_active_allocations()) == (0, 0)


def case_a_gradient_is_refused_and_the_buffer_keeps_no_history(rank):
    weight, buffer = torch.nn.Parameter(numbers(4, 4)), symm_mem.empty(4, 4)
    results = [
        ops.one_shot_all_reduce_copy(buffer, weight, "sum", world()),
        ops.fused_matmul_reduce_scatter(weight, weight, "sum", 0, world()),
        *ops.fused_all_gather_matmul(weight, [weight], 0, world())[1],
    ]
    assert not buffer.requires_grad
    for result in results:
        with raises(symmem.SymmemError, "backward reached torch.ops.symm_mem.*no gradient"):
            result.sum().backward()
    assert weight.grad is None


def case_a_trace_sees_torchs_tensors(rank):
    with symmem.record() as trace:
        tensor = symm_mem.empty(1000)
        ops.two_shot_all_reduce_(tensor.zero_(), "sum", world())
        for _ in range(3):
            torch.ones(1)
        del tensor
    assert trace.peak_bytes == 4000
    assert [each.nbytes for each in trace.held_after_last_use()] == [4000]


def case_persistent_alloc_ids(rank):
    """It comes last, since torch never frees these."""

    def allocate(count=64):
        return _SymmetricMemory.empty_strided_p2p((count,), (1,), torch.float32, CPU, world(), 42)

    with symmem.testing.expect_persistent():
        address = allocate().data_ptr()
    for turn in range(3):
        tensor = allocate().fill_(rank + turn)
        assert tensor.data_ptr() == address
        assert _SymmetricMemory.rendezvous(tensor).world_size == 4
        assert ops.one_shot_all_reduce(tensor, "sum", world()).eq(6 + 4 * turn).all()
        with raises(RuntimeError, "still active"):
            allocate()
        del tensor
    with raises(RuntimeError, "different from the size"):
        allocate(65)
    assert symmem.num_active_allocations() == 1
