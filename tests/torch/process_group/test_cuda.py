"""CUDA tensors in the process group, over the double."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

import symmem
from symmem._runtime.context import context
from symmem._torch import build
from tests.backends.nvshmem import rig
from tests.backends.nvshmem.faults import provoking
from tests.backends.nvshmem.group_suite import BOTH, GroupContract, Op, five_collectives
from tests.support.ranks import launcher_store

pytestmark = [pytest.mark.slow, pytest.mark.every_torch]


@pytest.fixture(autouse=True)
def _compiled():
    build.library(build.GPU_BACKEND)


class TestOverTheDouble(GroupContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu()


def launches(work):
    return rig.costs(work)["launches"]


def test_a_warm_call_is_one_launch_and_nothing_else():
    def body(rank):
        group, tensor = rig.new_group(BOTH), torch.ones(8)
        dist.all_reduce(tensor, group=group)
        topologies = context.neighbourhood._living()
        rounds = [each.group.rounds for each in topologies]
        for call in (
            lambda: dist.all_reduce(tensor, group=group),
            lambda: dist.barrier(group, device_ids=[rank]),
        ):
            assert list(rig.costs(call).values()) == [1, 0, 0, 0]
        assert rounds == [each.group.rounds for each in topologies]

    rig.run_audited(body, 2)


def test_whatever_else_is_asked_goes_to_the_backend_underneath():
    def body(rank):
        group, tensor = rig.new_group(BOTH), torch.full((4,), 1 + rank)
        symmem.init("cuda")

        def others():
            dist.all_reduce(bits := tensor.clone(), Op.BXOR, group)
            assert bits.eq(3).all()
            dist.reduce(total := tensor.clone(), 0, group=group)
            assert rank or total.eq(3).all()
            dist.all_to_all_single(out := tensor.clone(), tensor, [2, 2], [2, 2], group)
            assert out.tolist() == [1, 1, 2, 2]
            dist.all_reduce(strided := tensor.repeat(2, 1).T, group=group)
            assert strided.eq(3).all()
            batch = [
                dist.P2POp(dist.isend, tensor, 1 - rank, group),
                dist.P2POp(dist.irecv, out, 1 - rank, group),
            ]
            assert all(work.wait() for work in dist.batch_isend_irecv(batch))
            assert out.eq(2 - rank).all()

        assert launches(others) == 0

    rig.run_audited(body, 2)


def test_coalesced_calls_and_channels_last_tensors_use_the_kernels():
    def body(rank):
        group = rig.new_group(BOTH)
        tensors = [torch.ones(3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)]

        def both():
            with _coalescing_manager(group):
                for tensor in tensors:
                    dist.all_reduce(tensor, group=group)

        assert launches(both) == 2
        assert all(tensor.eq(2).all() for tensor in tensors)

    rig.run_audited(body, 2)


def test_cpu_tensors_keep_to_the_cpus_engine():
    def body(rank):
        group = rig.new_group(BOTH, plain_device_type="cuda")
        five_collectives(torch.clone, group, rank, 2, async_op=True)
        dist.barrier(group)
        assert rig.log() == []
        tensor = symmem.full((4,), 1.0, device="cuda")
        assert launches(lambda: dist.all_reduce(tensor, group=group)) == 1
        assert tensor.eq(2).all()

    rig.run_audited(body, 2)


def test_subgroups_on_one_host_use_the_kernels_once_nvshmem_runs_and_others_never():
    def body(rank):
        world = rig.new_group(BOTH)
        here = [rig.new_group(BOTH, ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        tensor = torch.ones(4)

        def counts():
            return [
                launches(lambda g=group: dist.all_reduce(tensor, group=g))
                for group in (world, here)
            ]

        assert counts() == [0, 0]
        symmem.init("cuda")
        assert counts() == [0, 1]
        assert tensor.eq(64).all()

    rig.run_audited(body, 4, DOUBLE_RANKS_PER_HOST=2)


def test_a_group_starts_nvshmem_again_after_finalize():
    def body(rank):
        group, tensor = rig.new_group(BOTH), torch.ones(4)
        for _ in range(2):
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            symmem.finalize()
        assert tensor.eq(4).all()

    rig.run_audited(body, 2)


def test_without_a_compiler_it_says_what_to_use_instead(monkeypatch, tmp_path):
    def body(rank):
        with pytest.raises(symmem.BackendUnavailableError, match=r"cuda:nccl.*no-such-compiler"):
            rig.new_group(BOTH)

    rig.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("SYMMEM_CACHE_DIR", str(tmp_path))
    rig.run(body, 2)


def remake_world(rank, name):
    dist.destroy_process_group()
    store = dist.PrefixStore(name, launcher_store())
    dist.init_process_group(BOTH, store=store, rank=rank, world_size=2)


def test_a_new_world_takes_over_and_the_last_calls_error_is_not_lost():
    def body(rank):
        rig.new_group(BOTH)
        tensor = torch.ones(4)
        for name in "ab":
            remake_world(rank, name)
            assert launches(lambda: dist.all_reduce(tensor)) == 1
        with provoking(rig):
            dist.broadcast(tensor, rank)
        with pytest.raises(symmem.AsymmetryError, match="root 1"):
            dist.destroy_process_group()
        assert tensor.eq(4).all()

    rig.run(body, 2)


def test_a_group_splits_and_an_early_barrier_chooses_no_gpu():
    def body(rank):
        whole = rig.new_group(BOTH)
        backend = rig.new_group("cuda:symmem")._get_backend(torch.device("cuda"))
        backend.barrier().wait()
        assert rig.log() == []
        symmem.init("cuda")
        assert launches(lambda: backend.barrier().wait()) == 1
        if rank != 1:
            part, tensor = whole.split_group([0, 2], group_name="part"), torch.ones(4)
            assert launches(lambda: part.allreduce(tensor).wait()) == 1
            assert tensor.eq(2).all()

    rig.run_audited(body, 3)
