"""The corners of torch.distributed that Gloo lacks, or that differ between versions of torch."""

import subprocess
import sys
from datetime import timedelta
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import symmem
from symmem.testing import run_ranks
from tests.support.ranks import pretend_host

pytestmark = pytest.mark.every_torch

HAS_BACKENDS = torch.__version__ >= (2, 14)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_uneven_lists_sparse_tensors_and_more_dtypes(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        outs = [torch.zeros(other) for other in range(3)]
        dist.all_gather(outs, torch.full((rank,), rank + 0.5))
        assert [out.tolist() for out in outs] == [[], [1.5], [2.5, 2.5]]
        dist.reduce_scatter(out := torch.zeros(rank), outs)
        assert out.tolist() == [3 * rank + 1.5] * rank

        outs = [torch.zeros(other + rank) for other in range(3)]
        dist.all_to_all(outs, [torch.full((other + rank,), 1.0 * rank) for other in range(3)])
        assert [out.tolist() for out in outs] == [[other] * (other + rank) for other in range(3)]

        sparse = (torch.eye(4)[:, :2] * (rank > 0)).roll(rank, 0).to_sparse(1)
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [[0, 0], [1, 0], [1, 1], [0, 1]]

        dist.all_reduce(short := torch.full((2,), 1000, dtype=torch.int16))
        assert short.tolist() == [3000, 3000]
        dist.broadcast(byte := torch.full((2,), rank + 1.0).to(torch.float8_e4m3fn), 2)
        assert byte.float().tolist() == [3, 3]

        weight = torch.nn.Parameter(torch.full((2, 3), 1.0 * rank).t())
        dist.broadcast(weight, 1, async_op=True).get_future().wait()
        assert weight.unique().tolist() == [1]
        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
            dist.all_reduce(frozen, async_op=True).get_future().wait()
        assert frozen.unique().tolist() == [3]

    run_ranks(body, 3, backend=None)


def test_the_group_answers_as_torch_expects():
    def body(rank):
        world, tensor = dist.group.WORLD, torch.ones(2)
        assert (dist.get_backend(), world.group_name) == ("symmem", "0")
        assert world._get_backend(torch.device("cpu")).name() == "symmem"
        assert dist.new_group(group_desc="pair").group_desc == "pair"
        assert dist.distributed_c10d._get_pg_default_device() == torch.device("cpu")

        world.allreduce(tensor).wait()
        world.allreduce([tensor], dist.ReduceOp.PRODUCT).wait()
        world.broadcast(tensor.add_(rank), 1).wait()
        world._allgather_base(out := torch.zeros(4), tensor).wait()
        world.barrier().wait()
        assert out.tolist() == [5] * 4

        assert functional.all_gather_tensor(tensor, 0, world).tolist() == [5] * 4
        assert functional.reduce_scatter_tensor(out, "avg", 0, world).tolist() == [5] * 2
        assert functional.all_to_all_single(tensor + rank, None, None, world).tolist() == [5, 6]
        dist.all_reduce(wrapped := functional.all_reduce(tensor, "sum", world))
        assert wrapped.tolist() == [20, 20]
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(tensor, async_op=True)
            assert torch._C._distributed_c10d._get_work_registry_size() == 1
            assert functional.wait_tensor(tensor).tolist() == [10, 10]

        if HAS_BACKENDS:
            dist.gather_single(tensor + rank, out if rank else None, 1)
            assert rank == 0 or out.tolist() == [10, 10, 11, 11]
        torch.ops._c10d_functional.all_gather_into_tensor_out(tensor, 2, "0", out=out)
        assert functional.wait_tensor(out).tolist() == [10] * 4
        if HAS_BACKENDS:
            dist.monitored_barrier()
            if rank == 0:
                with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not join"):
                    dist.monitored_barrier(timeout=timedelta(milliseconds=50))

    run_ranks(body, 2, backend="symmem")


def test_a_group_with_a_second_backend():
    def body(rank):
        with pytest.raises(symmem.BackendUnavailableError, match="CUDA tensors, not xpu"):
            dist.new_group(backend="xpu:symmem")
        if not torch.cuda.is_available():
            with pytest.raises(symmem.BackendUnavailableError, match="cannot be used"):
                dist.new_group(backend="cuda:symmem")
        before = symmem.memory_stats().internal_bytes
        group, tensor = dist.new_group(backend="cpu:symmem,cuda:gloo"), torch.ones(2)
        assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
        assert symmem.memory_stats().internal_bytes > before
        dist.all_reduce(tensor, group=group)
        assert dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()[0][0] == 4
        step = dist.P2POp(dist.irecv if rank else dist.isend, tensor.add_(rank), 1 - rank, group)
        assert all(work.wait() for work in dist.batch_isend_irecv([step]))
        assert tensor.tolist() == [4, 4]
        with pytest.raises(symmem.AsymmetryError):
            dist.all_reduce(torch.ones(rank + 1), group=group)
        dist.barrier(group)
        dist.destroy_process_group(group)
        assert symmem.memory_stats().internal_bytes == before

    run_ranks(body, 2, backend="symmem")


def test_a_program_that_leaves_calls_pending_exits_cleanly():
    """From torch 2.14 the entry point finds the backend, and no import is needed."""
    installed = "symmem" in entry_points(group="torch.distributed.backends").names
    program = f"""
import torch, torch.distributed as dist{"" if HAS_BACKENDS and installed else ", symmem"}
dist.init_process_group("symmem", store=dist.HashStore(), rank=0, world_size=1)
dist.irecv(torch.ones(1))
work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
work.get_future().then(lambda future: print(future.value()[0].sum().item()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "1048576.0"), done.stderr
