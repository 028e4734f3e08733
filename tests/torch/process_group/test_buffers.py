"""DDP's buckets and FSDP2's communication buffers in symmetric memory."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import symmem
from symmem.testing import assert_all_freed, run_ranks

pytestmark = [pytest.mark.every_torch, pytest.mark.with_dynamo]


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))


def losses_of(model, rank):
    losses, generator = [], torch.Generator().manual_seed(rank)
    for _ in range(5):
        loss = model(torch.randn(4, 256, generator=generator)).square().mean()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad.zero_()
        losses.append(loss.item())
    return losses


def test_ddps_buckets_are_symmetric_only_when_asked():
    def body(rank):
        losses = []
        for group, asked in [(dist.new_group(backend="gloo"), False), (None, False), (None, True)]:
            os.environ["DDP_DISABLE_COMM_MEM"] = "0" if asked else "1"
            model = DistributedDataParallel(
                new_model(), process_group=group, gradient_as_bucket_view=True
            )
            losses.append(losses_of(model, rank))
            assert {symmem.is_symm_mem_tensor(each.grad) for each in model.parameters()} == {asked}
        assert losses[0] == losses[1] == losses[2]
        assert symmem.memory_stats().cached_bytes == 0
        del model
        assert_all_freed()

    run_ranks(body, 2, backend="symmem")


@pytest.mark.slow
def test_fsdps_buffers_are_symmetric_only_when_asked_and_are_reused():
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        mesh, losses = init_device_mesh("cpu", (2,)), []
        for asked in (False, True):
            model = new_model()
            for module in [*model, model]:
                fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(
                    asked
                )
            losses.append(losses_of(model, rank))
            stats = symmem.memory_stats()
            assert (stats.peak_active_bytes > 256 * 256 * 4) == (stats.cached_bytes > 0) == asked
        assert losses[0] == losses[1]
        del model, module  # Their gradients are views of the buffers.
        gc.collect()  # fully_shard leaves the modules in a reference cycle.
        assert_all_freed()

    run_ranks(body, 2, backend="symmem")


def test_a_subgroup_offers_none_where_allocation_is_collective():
    def body(rank):
        cpu = torch.device("cpu")
        backends = [each._get_backend(cpu) for each in (dist.group.WORLD, dist.new_subgroups(1)[0])]
        assert [each.supports_tensor_alloc(cpu) for each in backends] == [True, False]
        tensor = backends[0].allocate_tensor(3, dtype=torch.bfloat16, device=cpu)
        assert (symmem.is_symm_mem_tensor(tensor), tensor.shape, tensor.dtype) == (
            True,
            (3,),
            torch.bfloat16,
        )

    run_ranks(body, 2, backend="symmem", strict=True)
