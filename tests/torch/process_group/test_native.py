"""What torch can do with the native backend, and how ranks come to have it or the adapter."""

import os
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._torch import build
from symmem.testing import run_ranks

pytestmark = pytest.mark.every_torch


def reduced(tensor):
    total = tensor * 1
    dist.all_reduce(total)
    return total


def test_tracing_keeps_a_collective_or_refuses(form):
    def body(rank):
        from torch.fx.experimental.proxy_tensor import make_fx

        if form == "adapter":
            with pytest.raises(symmem.BackendUnavailableError, match="traced graph would lack"):
                make_fx(reduced)(torch.ones(2))
        else:
            graph = make_fx(reduced)(torch.ones(2))
            assert torch.ops.c10d.allreduce_.default in [node.target for node in graph.graph.nodes]

    run_ranks(body, 2, backend="symmem")


@pytest.mark.slow
def test_torchs_tools_see_the_calls():
    def body(rank):
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.distributed.tensor.debug import CommDebugMode

        with torch.autograd.profiler.profile() as profile:
            for _ in range(9):
                reduced(torch.ones(2))
        assert [event.name for event in profile.function_events].count("c10d::allreduce_") == 9
        with CommDebugMode() as mode:
            reduced(torch.ones(2))
        assert mode.get_total_counts() == 1
        if rank == 0:  # These communicate with nobody.
            assert reduced(torch.ones(2, device="meta")).is_meta
            with FakeTensorMode():
                assert reduced(torch.ones(2)).shape == (2,)
        assert torch.func.grad(lambda x: reduced(x).sum())(torch.ones(1)).item() == 1

    run_ranks(body, 2, backend="symmem", timeout=180)


def test_operators_options_and_splitting():
    def body(rank):
        world, tensor = dist.group.WORLD, torch.ones(2)
        _, work = torch.ops.c10d.broadcast_([tensor.add_(rank)], world.boxed(), 2, 0, True, -1)
        dist.Work.unbox(work).wait()
        assert tensor.tolist() == [3, 3]

        backend = world._get_backend(torch.device("cpu"))
        world.set_timeout(timedelta(seconds=50))
        assert (backend.options.backend, backend.options._timeout.seconds) == ("symmem", 50)
        before = backend._get_sequence_number_for_group()
        dist.barrier()
        assert backend._get_sequence_number_for_group() == before + 1

        members = [0, 2] if rank != 1 else [1]
        part = world.split_group(members, group_name=f"of {members}")
        part.allreduce([total := torch.tensor([rank + 1.0])]).wait()
        return part.rank(), part.size(), total.item()

    assert run_ranks(body, 3, backend="symmem") == [(0, 2, 4), (0, 1, 2), (1, 2, 4)]


def test_torchs_detailed_debug_checks_the_calls():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("symmem")
        assert reduced(torch.ones(1)).item() == 2
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            reduced(torch.ones(rank + 1))

    run_ranks(body, 2, backend=None)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_built_in_hooks(hook):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        model(torch.full((2,), rank + 1.0)).sum().backward()
        return model.module.weight.grad.tolist()

    assert run_ranks(body, 2, backend="symmem") == [[[1.5, 1.5]]] * 2


@pytest.mark.slow
def test_compiling_around_ddp_and_around_a_graph_break(form):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(3):
            model.zero_grad()
            compiled(torch.full((2,), rank + 1.0)).sum().backward()
            assert model.module.weight.grad.tolist() == [[1.5, 1.5]]

        @torch.compile(backend="aot_eager")
        def step(tensor):
            total = tensor + 1
            dist.all_reduce(total, async_op=True).wait()
            dist.barrier()
            return total * 2

        return step(torch.ones(1)).item()

    assert run_ranks(body, 2, backend="symmem", timeout=300) == [8, 8]


def test_if_one_rank_cannot_compile_all_use_the_adapter_and_warn_once(tmp_path):
    def body(rank):
        if rank == 1:
            os.environ.update(CXX="no-such-compiler", SYMMEM_CACHE_DIR=str(tmp_path))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dist.init_process_group("symmem")
            group = dist.new_group()
        assert reduced(torch.ones(1)).item() == 2
        assert type(group).__module__.startswith("symmem.")
        return [str(each.message) for each in caught if each.category is RuntimeWarning]

    (theirs,), (own,) = run_ranks(body, 2, backend=None)
    assert "Python adapter" in own
    assert "CXX is 'no-such-compiler'" in own
    assert "on rank 1, the backend needs a C++20 compiler" in theirs


def test_a_build_counts_against_no_timeout(tmp_path):
    """The "compiler" takes longer than both timeouts, and then copies the real library."""
    real = build.library(build.BACKEND)

    def body(rank):
        def slowly(wanted, path):
            time.sleep(6)
            path.write_bytes(real.read_bytes())

        if rank == 1:
            build.cache_folder, build._build = lambda: tmp_path, slowly
        dist.init_process_group("symmem", timeout=timedelta(seconds=3))
        assert type(dist.group.WORLD) is dist.ProcessGroup
        return reduced(torch.ones(1)).item()

    assert run_ranks(body, 2, backend=None, timeout=5) == [2, 2]


def test_other_backends_still_get_negated_views_resolved():
    def body(rank):
        out = torch.zeros(2)
        gloo = dist.new_group(backend="gloo")
        gloo._allgather_base(out, torch._neg_view(torch.ones(1))).wait()
        return out.tolist()

    assert run_ranks(body, 2, backend="symmem") == [[-1, -1]] * 2
