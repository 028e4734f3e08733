"""What torch can do with the backend, and how ranks come to have it."""

import copy
import functools
import json
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._torch import build
from symmem.testing import run_ranks
from tests.support.ranks import pretend_host

pytestmark = pytest.mark.every_torch


def reduced(tensor):
    total = tensor * 1
    dist.all_reduce(total)
    return total


def test_tracing_keeps_a_collective():
    def body(rank):
        from torch.fx.experimental.proxy_tensor import make_fx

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
        copied = copy.deepcopy(backend.options)  # torch 2.13's split_group does this.
        assert (copied.backend, copied._timeout.seconds) == ("symmem", 50)
        assert copied.global_ranks_in_group == [0, 1, 2]
        copied._timeout = timedelta(seconds=1)
        assert backend.options._timeout.seconds == 50
        before = backend._get_sequence_number_for_group()
        dist.barrier()
        assert backend._get_sequence_number_for_group() == before + 1

        members = [0, 2] if rank != 1 else [1]
        part = world.split_group(members, group_name=f"of {members}")
        part.allreduce([total := torch.tensor([rank + 1.0])]).wait()
        with pytest.raises(symmem.InvalidArgumentError, match="never knew it"):
            symmem.rendezvous(symmem.empty(1), part)
        return part.rank(), part.size(), total.item()

    assert run_ranks(body, 3, backend="symmem") == [(0, 2, 4), (0, 1, 2), (1, 2, 4)]


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="torch cannot record a third-party backend")
def test_the_flight_recorder_sees_the_calls(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")

    def body(rank):
        c10d = torch._C._distributed_c10d
        hook = c10d.FlightRecorderHook.attach(dist.group.WORLD)
        reduced(torch.ones(3))
        dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
        hook.remove()
        entries = json.loads(c10d._dump_fr_trace_json())["entries"]
        return [(each["input_sizes"] or each["output_sizes"], each["retired"]) for each in entries]

    assert run_ranks(body, 2, backend="symmem") == [[([[size]], True) for size in (3, 5, 7)]] * 2


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch lacks the setting")
def test_torch_may_be_told_to_rendezvous_through_the_group():
    def body(rank):
        from torch.distributed import _symmetric_memory as symm_mem

        world = dist.group.WORLD
        assert not world.use_pg_for_symm_mem_rendezvous
        world.use_pg_for_symm_mem_rendezvous = True
        assert world.use_pg_for_symm_mem_rendezvous
        symmem.install("cpu")
        tensor = symm_mem.empty(1, device="cpu").fill_(rank)
        handle = symm_mem.rendezvous(tensor, world)
        handle.barrier()
        return handle.get_buffer(1 - rank, (1,), tensor.dtype).item()

    assert run_ranks(body, 2, backend="symmem") == [1, 0]


def test_the_work_of_a_synchronous_call_or_a_small_send_is_done():
    def body(rank):
        options = dist.AllreduceOptions()
        options.asyncOp = False
        work = dist.group.WORLD.allreduce([tensor := torch.ones(1)], options)
        assert (tensor.item(), work.is_completed(), work.exception()) == (2, True, None)
        assert work.wait() is work.wait(timeout=timedelta(seconds=1)) is True
        assert work.result()[0] is tensor
        message = (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
        assert len(message.get_future().wait()) == rank
        for wrong in (lambda: message.wait(1, 2), lambda: message.wait(limit=None)):
            with pytest.raises(TypeError):
                wrong()

    run_ranks(body, 2, backend="symmem")


def test_torchs_detailed_debug_checks_the_calls():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("symmem")
        assert reduced(torch.ones(1)).item() == 2
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            reduced(torch.ones(rank + 1))

    run_ranks(body, 2, backend=None)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
@pytest.mark.with_dynamo
def test_ddps_built_in_hooks(hook):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        model(torch.full((2,), rank + 1.0)).sum().backward()
        return model.module.weight.grad.tolist()

    assert run_ranks(body, 2, backend="symmem") == [[[1.5, 1.5]]] * 2


@pytest.mark.slow
@pytest.mark.with_dynamo
def test_compiling_around_ddp_inside_it_and_around_a_graph_break():
    def body(rank):
        compile_ = functools.partial(torch.compile, backend="aot_eager")
        ddp = torch.nn.parallel.DistributedDataParallel
        for outer, inner in [(compile_, ddp), (ddp, compile_)]:
            model = outer(inner(layer := torch.nn.Linear(2, 1, bias=False)))
            for _ in range(3):
                layer.zero_grad()
                model(torch.full((2,), rank + 1.0)).sum().backward()
                assert layer.weight.grad.tolist() == [[1.5, 1.5]]

        @torch.compile(backend="aot_eager")
        def step(tensor):
            total = tensor + 1
            dist.all_reduce(total, async_op=True).wait()
            dist.barrier()
            return total * 2

        return step(torch.ones(1)).item()

    assert run_ranks(body, 2, backend="symmem", timeout=300) == [8, 8]


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_if_one_rank_cannot_compile_all_raise_the_compilers_words(tmp_path, hosts):
    compiler = tmp_path / "compiler.sh"
    compiler.write_text("seq 1000 1020; echo out of luck; exit 1")

    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("gloo")
        if rank == 1:
            os.environ.update(CXX=f"sh {compiler}", SYMMEM_CACHE_DIR=str(tmp_path))
        words = r"(?s)the backend did not compile.*1020\nout of luck.*symmem build-bridge"
        with pytest.raises(symmem.BackendUnavailableError, match=words) as raised:
            dist.new_group(backend="symmem")
        assert str(raised.value).startswith("on rank 1, ") == (rank != 1)

        os.environ["SYMMEM_CACHE_DIR"] = filled
        dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="symmem"))
        return total.item()

    filled = str(build.cache_folder())
    assert run_ranks(body, 3, backend=None) == [3] * 3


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
        return reduced(torch.ones(1)).item()

    assert run_ranks(body, 2, backend=None, timeout=5) == [2, 2]


def test_other_backends_still_get_negated_views_resolved():
    def body(rank):
        out = torch.zeros(2)
        gloo = dist.new_group(backend="gloo")
        gloo._allgather_base(out, torch._neg_view(torch.ones(1))).wait()
        return out.tolist()

    assert run_ranks(body, 2, backend="symmem") == [[-1, -1]] * 2


def test_each_work_is_its_own_and_leaves_the_registry_when_waited_for():
    def body(rank):
        from torch.distributed._functional_collectives import (
            allow_inflight_collective_as_graph_input_ctx,
        )

        registered = torch._C._distributed_c10d._get_work_registry_size
        with allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(torch.ones(1))
            good = dist.all_reduce(torch.ones(1), async_op=True)
            bad = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        assert registered() == 2
        good.wait()
        with pytest.raises(symmem.AsymmetryError):
            bad.wait()
        assert registered() == 0

        works = [(dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank) for _ in range(3)]
        assert len(set(works)) == 3
        assert all(work.wait() for work in works)

    run_ranks(body, 2, backend="symmem")
