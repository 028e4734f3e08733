"""Compiled and exported code keeps eager's order of accesses to shared memory, or refuses."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import symmem
from symmem import ops
from symmem.testing import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.every_torch, pytest.mark.with_dynamo]

MEETINGS = {
    "symmem": lambda token: ops.all_reduce(token),
    "dist": lambda token: dist.all_reduce(token),
    "functional": lambda token: token.copy_(functional.all_reduce(token, "sum", dist.group.WORLD)),
}


class Exchange(torch.nn.Module):
    def __init__(self, meet):
        super().__init__()
        self.meet = meet

    def forward(self, mine, theirs, token, x):
        mine.copy_(x)
        self.meet(token)
        seen = theirs + 0
        self.meet(token)
        return seen


class Scale(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return x * self.weight


class Counting:
    """A compiler that functionalizes, and counts the runs of what it has compiled."""

    def __init__(self):
        self.runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*given):
            self.runs += 1
            return compiled(*given)

        return run


def pair(rank):
    handle = symmem.rendezvous(mine := symmem.zeros(2))
    return mine, handle.get_buffer(1 - rank, [2], torch.float32)


def ordinary():
    return torch.zeros(2), torch.zeros(2), symmem.zeros(1), torch.zeros(2)


def exchanges(function, rank, token=None):
    shared, token = pair(rank), symmem.zeros(1) if token is None else token
    return [function(*shared, token, torch.full((2,), x))[0].item() for x in (1.0, 2.0, 3.0)]


def test_torch_compile_keeps_the_order_and_still_compiles_for_other_tensors():
    def body(rank):
        @torch.library.custom_op("tests::meet", mutates_args=["token"])
        def hidden(token: torch.Tensor) -> None:
            dist.all_reduce(token)

        for name, meet in {**MEETINGS, "custom operator": hidden}.items():
            for fullgraph in (False, True):
                torch.compiler.reset()
                compiler = Counting()
                compiled = torch.compile(Exchange(meet), fullgraph=fullgraph, backend=compiler)
                compiled(*ordinary())
                assert compiler.runs
                assert exchanges(compiled, rank) == [1, 2, 3], (name, fullgraph)
                compiler.runs = 0
                compiled(symmem.zeros(2), *ordinary()[1:])
                assert compiler.runs
        assert exchanges(torch.compile(Exchange(MEETINGS["dist"])), rank) == [1, 2, 3]

        token = DTensor.from_local(torch.zeros(1), init_device_mesh("cpu", (2,)), [Partial()])
        compiled = torch.compile(
            Exchange(lambda t: t.full_tensor()), backend=(compiler := Counting())
        )
        exchanges(compiled, rank, token)
        assert compiler.runs == 0

    run_ranks(body, 2, timeout=400)


def test_exported_programs_keep_the_order_until_they_are_functionalized_and_then_refuse():
    def saved(program):
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(file)

    def body(rank):
        kept = pair(rank)  # This tells symmem that graphs of torch's collectives concern it.
        for name, meet in MEETINGS.items():
            module, given = Exchange(meet), tuple(torch.zeros_like(each) for each in ordinary())
            programs = [torch.export.export(module, given, strict=each) for each in (False, True)]
            functionalized = [saved(each.run_decompositions()).module() for each in programs]
            in_order = [saved(each).module() for each in programs]
            if name == "symmem":
                in_order.append(make_fx(module)(*given))
                functionalized.append(make_fx(torch.func.functionalize(module))(*given))
            for function in in_order:
                assert exchanges(function, rank) == [1, 2, 3], name
            for function in functionalized:
                function(symmem.zeros(2), *ordinary()[1:])
                for shared in ((kept[0], given[1]), (given[0], kept[1])):
                    with pytest.raises(symmem.SymmemError, match="would not keep their accesses"):
                        function(*shared, *given[2:])

    run_ranks(body, 2, timeout=400)


def test_graphs_without_collectives():
    def body(rank):
        handle = symmem.rendezvous(mine := symmem.zeros(2))
        theirs, own = (handle.get_buffer(at, [2], torch.float32) for at in (1 - rank, rank))

        # Compiled, each of these would write all of its tensor back, over what a peer has written.
        def by_slice(tensor):
            tensor[:1] += 1

        def by_index(tensor):
            tensor.index_fill_(0, torch.zeros(1, dtype=torch.int64), 1)

        def by_data(tensor):
            tensor.data[:1].add_(1)

        for function, runs in (
            (by_slice, 0),
            (by_index, 0),
            (by_data, 0),
            (lambda t: t.add_(1), 1),
        ):
            torch.compile(function, backend=(compiler := Counting()))(mine)
            assert compiler.runs == runs

        through_a_view = torch.compile(lambda a, b: (a.fill_(7), b + 0)[1], backend="aot_eager")
        assert through_a_view(mine, own).tolist() == [7, 7]
        handle.barrier()

        # Compiled, backward would read the peer's memory again instead of a copy.
        weight = torch.ones(2, requires_grad=True)
        loss = torch.compile(lambda t, w: (t.clone() * w).sum())(theirs, weight)
        handle.barrier()
        mine.fill_(9)
        handle.barrier()
        loss.backward()
        assert weight.grad.tolist() == [7, 7]

        layer = torch.nn.parallel.DistributedDataParallel(Scale(mine))
        torch.compile(layer, backend=(compiler := Counting()))(torch.ones(2)).sum().backward()
        assert compiler.runs == 1

    run_ranks(body, 2, timeout=400)


@pytest.mark.filterwarnings("error:Accessing the data pointer")
def test_fake_inputs_are_not_searched():
    kept = symmem.zeros(2)  # A process with no symmetric tensor searches nothing.
    with FakeTensorMode():
        result = torch.compile(lambda t: t.sin(), backend="eager")(torch.ones(2).requires_grad_())
    assert result.shape == kept.shape


def test_a_graph_that_runs_as_it_was_traced_still_trains():
    def layer(x):
        return ops.all_reduce(symmem.empty_like(x).copy_(x * x), grad="sum").repeat(9).sin()

    def dropping(x):
        return torch.nn.functional.dropout(layer(x))

    def step(theirs, w):
        with torch.autocast("cpu"):
            return checkpoint(dropping, w * theirs, use_reentrant=False).sum()

    def body(rank):
        mine, theirs = pair(rank)
        mine.fill_(rank + 1)
        dist.barrier()
        w = torch.ones(2, requires_grad=True)
        compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
        gradients = []
        for function in (step, compiled):
            torch.manual_seed(0)
            gradients.append(torch.autograd.grad(function(theirs, w), w))
        torch.testing.assert_close(*gradients)

    run_ranks(body, 2, timeout=400)


class Make(torch.nn.Module):
    def forward(self, x):
        made = symmem.empty(4).copy_(x)
        return made, made[1:]


class MakeInFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return symmem.empty(4).copy_(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_factorys_tensor_is_symmetric_whatever_traces_it():
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    def in_checkpoint(x):
        made = checkpoint(lambda y: symmem.empty(4).copy_(y), x, use_reentrant=False)
        return made, made[1:]

    def in_function(x):
        made = MakeInFunction.apply(x)
        return made, made[1:]

    x = torch.arange(4.0)
    for function, given in [
        (compiled(in_checkpoint), x.clone().requires_grad_()),
        (compiled(in_function), x.clone().requires_grad_()),
        (compiled(in_function), x),
        (torch.export.export(Make(), (x,)).run_decompositions().module(), x),
        (torch.export.export(Make(), (x,), strict=True).run_decompositions().module(), x),
        (make_fx(torch.func.functionalize(Make()))(x), x),
        (torch.func.functionalize(make_fx(Make())(x)), x),
    ]:
        made, part = function(given)
        assert (made.tolist(), part.tolist()) == ([0, 1, 2, 3], [1, 2, 3])
        assert symmem.is_symm_mem_tensor(made)
        assert part.data_ptr() == made[1:].data_ptr()
    with pytest.raises(RuntimeError, match="a part of the symmetric tensor made at"):
        compiled(lambda y: checkpoint(lambda z: Make()(z)[1], y, use_reentrant=False))(x)
