"""torch's own CUDA kernels and pool, on symmem's memory."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem.testing import assert_all_freed, expect_persistent
from tests.torch.bridge.support import compiled_bridge, numbers, same, summed, world

from . import rig

pytestmark = pytest.mark.gpu


def on_gpus(case):
    """With one card, the two ranks' kernels take turns."""

    def main(rank):
        symmem.install("cuda")
        assert symm_mem.get_backend("cuda") == "SYMMEM"
        case(rank, torch.device("cuda", torch.cuda.current_device()))
        torch.cuda.synchronize()
        assert_all_freed()

    with compiled_bridge():
        rig.launch(main, 2, one_card=torch.cuda.device_count() < 2, finalize=False)


def test_handles_reach_peers():
    def case(rank, device):
        tensor = symm_mem.empty(1024, device=device).fill_(rank)
        assert symmem.num_active_allocations("cuda") == 1
        handle = symm_mem.rendezvous(tensor, world())
        del tensor
        assert handle.device == device
        handle.barrier()
        assert handle.get_buffer(1 - rank, [1024], torch.float32).eq(1 - rank).all()
        handle.put_signal(1 - rank, channel=1)
        handle.wait_signal(1 - rank, channel=1)

    on_gpus(case)


def test_torchs_all_reduce_kernels():
    def case(rank, device):
        ops = torch.ops.symm_mem
        for dtype in (torch.float32, torch.bfloat16):
            own = numbers(4096, dtype=dtype)
            tensor = symm_mem.empty(8192, dtype=dtype, device=device)[:4096]
            kernels = [ops.one_shot_all_reduce, ops.two_shot_all_reduce_]
            if symm_mem.rendezvous(tensor, world()).multicast_ptr:
                kernels.append(ops.multimem_all_reduce_)
            for kernel in kernels:
                same(kernel(tensor.copy_(own), "sum", world()).cpu(), summed(own))

    on_gpus(case)


def test_torchs_fused_op_and_its_workspace():
    def case(rank, device):
        a, b = numbers(64, 32), numbers(32, 16, seed=1)
        result = torch.ops.symm_mem.fused_matmul_reduce_scatter(
            a.to(device), b.to(device), "sum", 0, world()
        )
        same(result.cpu(), summed(a @ b).chunk(dist.get_world_size())[rank])
        assert symmem.num_active_allocations("cuda") == 1

    on_gpus(case)


def test_torchs_mem_pool():
    def case(rank, device):
        own = numbers(4096)
        with expect_persistent(), torch.cuda.use_mem_pool(symm_mem.get_mem_pool(device)):
            tensor = torch.empty(4096, device=device)
        assert symmem.is_symm_mem_tensor(tensor)
        total = torch.ops.symm_mem.one_shot_all_reduce(tensor.copy_(own), "sum", world())
        same(total.cpu(), summed(own))

    on_gpus(case)
