"""The bridge over the NVSHMEM back end, with its test double in place of a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

import symmem
from symmem._torch.bridge import hooks
from symmem.testing import assert_all_freed
from tests.backends.nvshmem import rig

from .support import compiled_bridge, raises, world


def test_torchs_allocations_and_handles_follow_the_gpus_rules():
    def allocate(count):
        cpu = torch.device("cpu")
        return _SymmetricMemory.empty_strided_p2p((count,), (1,), torch.float32, cpu)

    def main(rank):
        # torch takes the double's memory for the CPU's, so its CPU allocator asks the CUDA heap.
        symmem.install("cpu")
        on_device = hooks.allocate
        hooks.allocate = lambda _, __, *rest: on_device("cuda", rank, *rest)

        with raises(symmem.AsymmetryError, "400 bytes.*800 bytes"):
            allocate(100 * (rank + 1))
        with raises(symmem.SymmemError, "captur"):
            rig.capture(lambda: allocate(1))
        tensor = allocate(256).fill_(rank)
        assert symmem.num_active_allocations("cuda") == 1
        handles = [
            _SymmetricMemory.rendezvous(tensor, name)
            for name in (world(), dist.new_group([0, 1]).group_name)
        ]
        del tensor
        for channel, handle in enumerate(handles):
            handle.barrier(channel)
            handle.put_signal(1 - rank, channel)
            handle.wait_signal(1 - rank, channel)
            rig.synchronize()
            assert handle.get_buffer(1 - rank, [256], torch.float32).eq(1 - rank).all()
        with raises(symmem.InvalidArgumentError, "overlaps channel 0"):
            handle.barrier(0)
        del handle, handles
        assert_all_freed()

    with compiled_bridge():
        rig.run_audited(main, 2)


@pytest.mark.every_torch
def test_ops_that_need_torchs_own_nvshmem_raise_before_any_launch():
    def main(rank):
        tensor, splits = torch.ones(4), torch.ones(2, dtype=torch.int64)
        symmem.install("cuda")
        symm_mem = torch.ops.symm_mem
        for op, arguments in [
            (symm_mem.all_to_all_vdev, (tensor, tensor, splits, splits, world())),
            (symm_mem.all_to_all_vdev_2d, (tensor, tensor, splits, splits, world())),
            (symm_mem.all_to_all_vdev_2d_offset, (tensor, tensor, splits, splits, world())),
            (symm_mem.tile_reduce, (tensor, tensor, 0, world())),
            (symm_mem.multi_root_tile_reduce, ([tensor], tensor, [0], world())),
        ]:
            with raises(symmem.BackendUnavailableError, "torch's own NVSHMEM back end"):
                op.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments)

    with compiled_bridge():
        rig.run(main, 1)
