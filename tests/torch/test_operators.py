"""symmem's own calls under torch.compile, torch.export, make_fx, jit.trace and the profiler."""

import inspect
import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import symmem
from symmem import ops
from symmem.testing import assert_all_freed, run_ranks
from tests.support import ROOT

pytestmark = [pytest.mark.every_torch, pytest.mark.with_dynamo]


class Everything(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.register_buffer("kept", symmem.zeros(4))

    def forward(self, x):
        total = ops.all_reduce(symmem.empty(x.shape).copy_(2 * x), group=self.group)
        gathered = ops.all_gather(symmem.zeros(2, x.shape[0]), x + total)
        swapped = ops.all_to_all(torch.empty_like(gathered), gathered, self.group)
        ops.reduce_scatter(total, swapped, "max")
        ops.broadcast(self.kept.add_(x[0]), 1)
        for _ in range(2):  # Neither unused nor equal calls may go.
            ops.all_reduce(symmem.full((3,), 2))
        ops.all_reduce(self.kept[1:3], "avg")
        return total + 1, swapped.sum(0), self.kept.clone()


CALLS = [
    *("empty", "all_reduce", "zeros", "all_gather", "all_to_all", "reduce_scatter", "broadcast"),
    *("full", "all_reduce", "full", "all_reduce", "all_reduce"),
]


def our_calls(graph):
    targets = [each for node in graph.nodes for each in (node.target, *node.args[1:2])]
    return [str(each).split(".")[1] for each in targets if str(each).startswith("symmem.")]


def exported(module, x, *, decomposed=False, **options):
    program = torch.export.export(module, (x,), **options)
    if decomposed:
        program = program.run_decompositions()
    assert [each for each in our_calls(program.graph) if each != "refuse_shared"] == CALLS
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


def with_make_fx(module, x, **options):
    graph = make_fx(module, _allow_non_fake_inputs=True, **options)(x)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    assert our_calls(graph.graph) == CALLS
    return graph


TRACERS = {
    "make_fx": lambda module, x: with_make_fx(module, x, tracing_mode="fake"),
    "make_fx before dispatch": lambda module, x: with_make_fx(
        module, x, tracing_mode="fake", pre_dispatch=True
    ),
    "export": exported,
    "export, strict": lambda module, x: exported(module, x, strict=True),
    "export, decomposed": lambda module, x: exported(module, x, decomposed=True),
    "Inductor": lambda module, x: torch.compile(module, fullgraph=True, dynamic=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracers", [list(TRACERS)[:-1], ["Inductor"]], ids=["graphs", "Inductor"])
def test_traced_code_gives_eagers_results_and_pairs_with_an_eager_rank(tracers):
    def body(rank):
        group, x = dist.new_group([0, 1]), torch.arange(6.0) + 10 * rank
        for name in tracers:
            eager = Everything(group)
            expected = [eager(x), eager(x + 1)]
            module = Everything(group)
            # Rank 0's calls meet rank 1's eager ones, so any that is lost or moved is an error.
            traced = module if rank else TRACERS[name](module, x)
            results = [traced(x), traced(x + 1)]
            torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=name)
            assert symmem.num_active_allocations() <= 2 * len(tracers)

    run_ranks(body, 2, timeout=400)


@pytest.mark.slow
def test_the_operators_pass_opcheck():
    def body(rank):
        symmem_ops, cpu = torch.ops.symmem, "cpu"
        piece, whole = torch.arange(3.0) + rank, torch.arange(6.0).view(2, 3).T
        for operator, arguments in [
            (symmem_ops.empty, ([0, 3], torch.float32, cpu)),
            (symmem_ops.zeros, ([2, 3], torch.int8, cpu)),
            (symmem_ops.full, ([2], 1.5, torch.bfloat16, cpu)),
            (symmem_ops.clone, (whole.clone().requires_grad_(),)),
            (symmem_ops.all_reduce, (piece,)),
            (symmem_ops.all_to_all, (whole, whole.clone().requires_grad_())),
            (symmem_ops.all_reduce, (whole, "max", dist.group.WORLD.group_name)),
            (symmem_ops.broadcast, (symmem.full((2,), rank), 1)),
            (symmem_ops.all_gather, (whole, piece)),
            (symmem_ops.reduce_scatter, (piece, whole, "min")),
            (symmem_ops.all_to_all, (whole, whole, True)),
        ]:
            torch.library.opcheck(operator.default, arguments)

    run_ranks(body, 2, timeout=400)


@pytest.mark.slow
def test_compiled_tensors_are_symmetric_named_by_their_line_and_freed():
    def make(x):
        untouched = symmem.zeros(4)
        written = symmem.empty_like(x).copy_(x)
        ops.all_reduce(symmem.empty(2, 4).copy_(x))
        return untouched, written, written[1:], written.view(torch.int32)

    def body(rank):
        function, x = torch.compile(make, fullgraph=True), torch.arange(4.0)
        for _ in range(2):
            results = function(x)
            torch.testing.assert_close(results, make(x))
            assert all(map(symmem.is_symm_mem_tensor, results))
            assert results[2].data_ptr() == results[1][1:].data_ptr()
            first = inspect.getsourcelines(make)[1] + 1
            sites = [each.site for each in symmem.active_allocations()]
            assert sites == [f"{__file__}:{first}", f"{__file__}:{first + 1}"]
            del results
            assert_all_freed()
        with pytest.raises(symmem.AsymmetryError, match=rf"test_operators.py:{first + 2}"):
            function(x) if rank else ops.broadcast(symmem.zeros(1), 0)

    run_ranks(body, 2, timeout=400)


@pytest.mark.slow
def test_what_orders_peer_accesses_breaks_the_graph_or_raises():
    def body(rank):
        handle = symmem.rendezvous(mine := symmem.zeros(2))
        theirs, x = handle.get_buffer(1 - rank, [2], torch.float32), torch.full((2,), rank + 1.0)

        def exchange(x):
            fresh = symmem.empty(2).copy_(x)
            mine.copy_(2 * x)
            handle.barrier()
            seen = theirs + 1
            ops.all_reduce(fresh)
            ops.put(x, symmem.rendezvous(mine), 1 - rank)
            handle.put_signal(1 - rank, 1)
            handle.wait_signal(1 - rank, 1)
            return seen, mine + fresh

        compiled = torch.compile(exchange, backend="aot_eager")
        for _ in range(3):
            assert [each[0] for each in compiled(x)] == [5 - 2 * rank, 5 - rank]
            handle.barrier()

        class Calling(torch.nn.Module):
            def forward(self, x):
                self.call(x)
                return x + 1

        module = Calling()
        for module.call in (
            lambda x: handle.barrier(),
            lambda x: handle.put_signal(rank),
            lambda x: handle.wait_signal(rank),
            lambda x: ops.put(x, handle, rank),
            lambda x: ops.get(x, handle, rank),
        ):
            for trace in (
                lambda: torch.compile(module, fullgraph=True, backend="eager")(x),
                lambda: torch.export.export(module, (x,)),
                lambda: make_fx(module)(x),
                lambda: torch.jit.trace(module, (x,)),
            ):
                with pytest.raises(RuntimeError, match="accesses .*that a compiler cannot see"):  # noqa: RUF043
                    trace()

    run_ranks(body, 2, timeout=400)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_that_run_the_call_keep_it_too():
    def body(rank):
        def function(x):
            return ops.all_reduce(symmem.empty(2).copy_(x)) + 1

        x = torch.full((2,), rank + 1.0)
        for traced in (make_fx(function)(x), torch.jit.trace(function, (x,))):
            assert traced(2 * x).tolist() == [7, 7]

    run_ranks(body, 2)


def test_the_profiler_shows_eager_calls():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        handle = symmem.rendezvous(tensor := symmem.empty(2))
        ops.all_gather(symmem.zeros(2), ops.all_reduce(tensor))
        ops.put(tensor, handle, 0)
        handle.barrier()
    names = [each.name[8:] for each in profile.events() if each.name.startswith("symmem::")]
    assert names == ["empty", "zeros", "all_reduce", "all_gather", "put", "barrier"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import torch._dynamo", "pass"])
def test_the_compiler_may_be_imported_before_symmem_or_after_but_not_by_it(first):
    program = f"""if True:
        import sys, torch
        {first}
        before = "torch._dynamo" in sys.modules
        import symmem
        symmem.ops.all_reduce(symmem.empty(2))
        assert ("torch._dynamo" in sys.modules) == before
        made = torch.compile(lambda: symmem.empty(2), fullgraph=True, backend="eager")()
        assert symmem.is_symm_mem_tensor(made)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


@pytest.mark.slow
def test_a_factorys_tensor_leaves_a_graph_with_the_strides_that_it_was_given():
    def function(x):
        made = symmem.empty_like(x).copy_(x).t_()
        return made, made[0]

    x = torch.arange(6.0).view(2, 3)
    made, row = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert (made.tolist(), row.tolist()) == (x.T.tolist(), [0, 3])
    assert symmem.is_symm_mem_tensor(row)


def test_the_operators_keep_the_schemas_that_exported_programs_store():
    released = (ROOT / "tests" / "torch" / "schemas.txt").read_text().splitlines()
    defined = {str(each) for each in torch._C._jit_get_all_schemas()}
    assert [schema for schema in released if f"symmem::{schema}" not in defined] == []
