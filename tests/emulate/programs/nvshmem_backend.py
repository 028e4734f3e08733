"""torch's symmetric memory on NVSHMEM with multicast, and symmem's own API on "cuda"."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import torch.distributed._symmetric_memory._nvshmem_triton as nvshmem
import triton
import triton.language as tl
from torch.distributed._symmetric_memory._nvshmem_triton import requires_nvshmem

import symmem
from symmem.testing import RaceError, assert_no_races

assert symm_mem.is_nvshmem_available()
symm_mem.set_backend("NVSHMEM")


def _shared(count, value=0.0):
    t = symm_mem.empty(count, device="cuda").fill_(value)
    return t, symm_mem.rendezvous(t, dist.group.WORLD)


def allocation_is_collective(rank):
    with pytest.raises(symmem.AsymmetryError):
        symm_mem.empty(4 + rank, device="cuda")
    assert symm_mem.get_backend("cuda") == "NVSHMEM"


@requires_nvshmem
@triton.jit
def _put(dest, source, count, peer):
    nvshmem.put(dest, source, count, peer)
    nvshmem.quiet()


def kernels_call_nvshmem(rank):
    (source, _), (dest, _) = _shared(4, rank), _shared(4, -1)
    dist.barrier()
    _put[(1,)](dest, source, 4, 1 - rank)
    dist.barrier()
    assert dest.tolist() == [1 - rank] * 4
    with pytest.raises(symmem.InvalidArgumentError):
        _put[(1,)](dest, source, 5, 1 - rank)


def _racing(is_racy, telltale):
    return pytest.raises(RaceError, match=telltale) if is_racy else contextlib.nullcontext()


def torchs_collectives_may_write_before_this_rank_calls_them(rank):
    (source, _), (out, _) = _shared(4, rank), _shared(4)
    for call in (
        lambda: torch.ops.symm_mem.nvshmem_all_to_all(source, out, "0"),
        lambda: torch.ops.symm_mem.nvshmem_broadcast(out, 1, "0"),
    ):
        for is_racy in (False, True):
            dist.barrier()
            with _racing(is_racy, "from when any rank calls it"), assert_no_races():
                out.fill_(-1)
                if not is_racy:
                    dist.barrier()
                call()
                out.tolist()


def torchs_uneven_all_to_all_has_no_barrier_at_either_end(rank):
    (source, _), (out, _) = _shared(4, rank), _shared(4)
    splits = symm_mem.empty(2, dtype=torch.int64, device="cuda").fill_(2)
    told = symm_mem.empty(2, 2, dtype=torch.int64, device="cuda")
    for missing, telltale in ((None, ""), ("before", "any rank calls it"), ("after", "zero_")):
        dist.barrier()
        with _racing(missing, telltale), assert_no_races():
            told.fill_(-1)
            if missing != "before":
                dist.barrier()
            torch.ops.symm_mem.all_to_all_vdev(source, out, splits, told, "0")
            assert told.tolist() == [[2, 2], [0, 2]]
            if missing != "after":
                dist.barrier()
            source.zero_()


def a_get_reads_a_part_of_a_peers_tensor(rank):
    (t, handle), out = _shared(4), torch.zeros(2, device="cuda")
    t.copy_(torch.arange(4) + 10 * rank)
    get = getattr(symm_mem, "get", symmem.get)  # torch has it from 2.14 on.
    handle = symmem.rendezvous(t) if get is symmem.get else handle
    handle.barrier()
    get(out, handle, 1 - rank, 1)
    handle.barrier()
    assert out.tolist() == [11 - 10 * rank, 12 - 10 * rank]
    with pytest.raises(ValueError, match="peer"):
        get(out, handle, 2)


def symmems_own_api_takes_cuda(rank):
    gpu = torch.device("cuda", rank)
    t = symmem.full((4,), 1.0, device="cuda")
    handle = symmem.rendezvous(t)
    symmem.ops.all_reduce(t)
    out = torch.empty(4, device=gpu)
    symmem.get(out, handle, 1 - rank)
    handle.barrier()
    assert (out.tolist(), symmem.get_backend("cuda")) == ([2] * 4, "NVSHMEM")
    views = [t, symmem.empty_like(t), handle.get_buffer(0, (4,), t.dtype), handle]
    assert [each.device for each in views] == [gpu] * 4
    assert symmem.empty(1).is_cpu
    assert symmem.num_active_allocations("cuda") == symmem.num_active_allocations() > 0


@triton.jit
def _sum_over_ranks(address, out):
    pointer = address.to(tl.pointer_type(tl.float32))
    asm: tl.constexpr = "multimem.ld_reduce.relaxed.sys.global.add.f32 $0, [$1];"
    tl.store(out, tl.inline_asm_elementwise(asm, "=r,l", [pointer], tl.float32, False, 1))


def multicast_reaches_all_ranks(rank):
    (t, handle), out = _shared(4, rank + 1), torch.zeros(1, device="cuda")
    assert handle.has_multicast_support(torch.autograd.DeviceType.CUDA, rank)
    handle.barrier()
    _sum_over_ranks[(1,)](handle.multicast_ptr, out)
    with pytest.raises(symmem.InvalidArgumentError):
        _sum_over_ranks[(1,)](handle.multicast_ptr + t.nbytes, out)
    handle.barrier()
    assert (
        torch.ops.symm_mem.multimem_all_reduce_(t, "sum", "0").tolist()
        == out.tolist() * 4
        == [3] * 4
    )
