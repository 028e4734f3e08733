"""torch's symmetric memory on its default back end, and kernels that use it."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl

from symmem.testing import LeakError, RaceError, assert_no_leaks, assert_no_races
from tests.support.lines import here


def _shared(*shape, value=0.0):
    t = symm_mem.empty(*shape, device="cuda").fill_(value)
    return t, symm_mem.rendezvous(t, dist.group.WORLD)


def allocation_is_local(rank):
    alone = [symm_mem.empty(8, device="cuda") for _ in range(rank)]
    t, handle = _shared(4, value=rank)
    handle.barrier()
    theirs = handle.get_buffer(1 - rank, (4,), t.dtype)
    assert t.device == theirs.device == handle.device == torch.device("cuda", rank)
    assert handle.get_signal_pad(rank).device == t.device
    assert (theirs.tolist(), len(alone)) == ([1 - rank] * 4, rank)
    handle.barrier()
    assert (symm_mem.get_backend("cuda"), handle.multicast_ptr) == ("CUDA", 0)
    with pytest.raises(RuntimeError, match="can not be changed after use"):
        symm_mem.set_backend("NVSHMEM")
    with pytest.raises(RuntimeError, match="--multicast"):
        torch.ops.symm_mem.multimem_all_reduce_(t, "sum", "0")


def operators_run_with_their_workspace_and_streams(rank):
    ops, a = torch.ops.symm_mem, torch.full((4, 4), rank + 1.0, device="cuda")
    whole, b = torch.cat([a * 0 + 1, a * 0 + 2]), torch.eye(4, device="cuda")
    with assert_no_races():
        gathered, (product,) = ops.fused_all_gather_matmul(a, [b], 0, "0")
        scattered = ops.fused_matmul_reduce_scatter(a, b, "sum", 0, "0")
        quiet = torch.ops._c10d_functional.wait_tensor(ops._low_contention_all_gather(a, "0"))
        reduced = ops.one_shot_all_reduce(_shared(4, value=1)[0], "sum", "0")
    for each in (gathered, product, quiet):
        torch.testing.assert_close(each, whole)
    torch.testing.assert_close(scattered, torch.full((2, 4), 3.0, device="cuda"))
    torch.testing.assert_close(reduced, torch.full((4,), 2.0, device="cuda"))


def the_pool_takes_only_what_is_on_the_gpu(rank):
    with torch.cuda.use_mem_pool(symm_mem.get_mem_pool(torch.device("cuda", rank))):
        t, host = torch.ones(4, device="cuda") * 2, torch.ones(4)
    assert (symm_mem.is_symm_mem_tensor(t), symm_mem.is_symm_mem_tensor(host)) == (True, False)
    assert torch.ops.symm_mem.one_shot_all_reduce(t, "sum", "0").tolist() == [4] * 4


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[])
@triton.jit
def _fetch(pointers, out, peer, BLOCK: tl.constexpr):
    theirs = tl.load(pointers.to(tl.pointer_type(tl.uint64)) + peer).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, BLOCK), tl.load(theirs + tl.arange(0, BLOCK)))


def kernels_are_interpreted(rank):
    t, handle = _shared(8, value=rank + 1)
    out = torch.zeros(8, device="cuda")
    handle.barrier()
    _fetch[(1,)](handle.buffer_ptrs_dev, out, 1 - rank)
    handle.barrier()
    assert out.tolist() == [2 - rank] * 4 + [0] * 4
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().arch, driver.get_current_device()) == (90, rank)
    assert driver.utils.get_device_properties(0)["max_shared_mem"] == 232448
    with pytest.raises(ValueError, match="out cannot be accessed from Triton"):
        _fetch[(1,)](handle.buffer_ptrs_dev, out.cpu(), 1 - rank)
    with pytest.raises(RuntimeError, match="symmem emulate cannot emulate triton"):
        triton.testing.do_bench(t.sum)


def a_race_is_named_at_the_programs_line(rank):
    t, handle = _shared(4)
    with pytest.raises(RaceError) as caught, assert_no_races():  # noqa: PT012
        site = here(1)
        handle.get_buffer(1 - rank, (4,), t.dtype).cpu()
        t.fill_(1)
    assert site in str(caught.value)


def a_leak_is_named_at_the_programs_line(rank):
    with assert_no_leaks():
        _shared(4)[0].cpu()
    with pytest.raises(LeakError) as caught, assert_no_leaks():  # noqa: PT012
        site = here(1)
        kept = symm_mem.empty(4, device="cuda")
    assert site in str(caught.value)
    del kept
