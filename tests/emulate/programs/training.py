"""NCCL, and what torch builds on it."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, randn


def nccl_takes_cuda_tensors_only(rank):
    t = torch.full((2,), rank + 1.0, device="cuda")
    dist.all_reduce(t)
    assert (t.tolist(), dist.get_backend()) == ([3, 3], "nccl")
    gathered = functional.all_gather_tensor(t, 0, dist.group.WORLD)
    assert gathered.device == (gathered + 1).device == torch.device("cuda", rank)
    objects = [None, None]
    dist.all_gather_object(objects, rank)
    assert objects == [0, 1]
    dist.barrier(device_ids=[rank])
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(t.cpu())


def what_nccl_refuses_is_refused(rank):
    t, group = torch.ones(2, 2, device="cuda"), dist.new_group([0, 1])
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(t[:, 0])
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.broadcast(t.short(), 0)
    work = dist.all_reduce(t, group=group, async_op=True) if rank == 0 else None
    dist.barrier()
    if rank == 1:
        with pytest.raises(RuntimeError, match="rank 0 and rank 1 are both on cuda:0"):
            dist.all_reduce(t.to(0), group=group)
        work = dist.all_reduce(t, group=group, async_op=True)
    work.wait()
    assert t.tolist() == [[2, 2], [2, 2]]


def torch_may_use_the_backend_as_nccls(rank):
    c10d, group = dist.distributed_c10d, dist.new_group([0, 1])
    t = torch.ones(1, device="cuda")
    dist.all_reduce(t, group=group)
    assert len({c10d._get_process_group_uid(each) for each in (group, dist.group.WORLD)}) == 2
    with pytest.raises(AttributeError, match="symmem emulate cannot emulate _comm_ptr"):
        group._get_backend(t.device)._comm_ptr()
    c10d._set_pg_timeout(timedelta(seconds=0.1), group)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"0\.1 s"):
            dist.all_reduce(t, group=group)
    dist.barrier()


def _model_and_its_gradient():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    batches, reference = torch.randn(2, 3, 4), copy.deepcopy(model)
    (reference(batches).sum() / 2).backward()
    return model, batches[dist.get_rank()].cuda(), reference[0].weight.grad.cuda()


def ddp_averages_gradients(rank):
    for hook in (None, fp16_compress_hook):
        model, batch, expected = _model_and_its_gradient()
        ddp = nn.parallel.DistributedDataParallel(
            model.to(rank),
            device_ids=[rank],
            gradient_as_bucket_view=bool(hook),
            find_unused_parameters=not hook,
        )
        if hook:
            ddp.register_comm_hook(None, hook)
        for _ in range(2):
            ddp.zero_grad()
            ddp(batch.cpu()).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, expected, atol=1e-2, rtol=1e-2)


def fsdp_shards_onto_the_gpus(rank):
    model, batch, expected = _model_and_its_gradient()
    fully_shard(model[0])
    fully_shard(model)
    model(batch).sum().backward()
    assert model[0].weight.device == model[0].weight.to_local().device == batch.device
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), expected)
    torch.optim.Adam(model.parameters()).step()


def dtensors_are_on_their_mesh(rank):
    mesh, whole = init_device_mesh("cuda", (2,)), torch.arange(16.0).view(4, 4)
    sharded = distribute_tensor(whole, mesh, [Shard(0)])
    assert sharded.device == sharded.to_local().device == torch.device("cuda", rank)
    torch.testing.assert_close((sharded @ sharded).full_tensor(), (whole @ whole).cuda())
    assert sharded.cpu().to_local().is_cpu
    first, second = randn(2, 4, device_mesh=mesh, placements=[Shard(0)]).full_tensor()
    assert not torch.equal(first, second)


def every_way_to_ask_for_nccl_works(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    store = dist.distributed_c10d._get_default_store()
    for at, asked in enumerate(
        [
            {"backend": "cuda:nccl,cpu:gloo"},
            {},
            {"backend": "nccl", "pg_options": options, "device_id": torch.device("cuda", rank)},
        ]
    ):
        dist.destroy_process_group()
        dist.init_process_group(
            store=dist.PrefixStore(str(at), store), rank=rank, world_size=2, **asked
        )
        groups = [None, dist.new_group([0, 1])]
        groups += [
            dist.split_group(split_ranks=[[0, 1]], pg_options=each)
            for each in ((None, options) if "device_id" in asked else ())
        ]
        for group in groups:
            for device in ("cuda", "cpu") if at == 0 else ("cuda",):
                t = torch.ones(1, device=device)
                dist.all_reduce(t, group=group)
                assert t.item() == 2
        dist.new_group([0])
        dist.barrier()
