"""The gradients of symmem.ops, against one process that does all ranks' work, and against torch."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import symmem
from symmem import ops
from symmem.testing import assert_all_freed, run_ranks

pytestmark = [pytest.mark.every_torch, pytest.mark.with_dynamo]

ROWS = 6


def draw(seed, *size):
    return torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def splits_of(ranks):
    """By sender and receiver. Some are zero, and all ranks have rows to spare on both sides."""
    return torch.tensor([[1, 2, 0], [0, 1, 3], [2, 0, 1]])[:ranks, :ranks]


def new(like, rows):
    return symmem.empty(rows, 2, dtype=like.dtype)


def shared(x):
    return symmem.empty_like(x).copy_(x)


def with_symmem(x, splits, rank, ranks, group, grad):
    """Every form of operand. With ``grad``, only the calls that take it."""
    piece, how = ROWS // ranks, {"group": group, "grad": grad or "sum"}
    own = slice(rank * piece, (rank + 1) * piece)
    results = [
        ops.all_reduce(shared(x), **how),
        ops.all_reduce(shared(x), "avg", **how),
        ops.all_reduce(shared(x)[1:3], **how),
        ops.broadcast(shared(x), 1, **how),
        ops.all_gather(new(x, ranks * ROWS), x, **how),
        ops.all_gather(whole := shared(x), whole[own], **how),
    ]
    if grad:
        return results
    results += [
        ops.reduce_scatter(new(x, piece), x, group=group),
        ops.reduce_scatter(new(x, piece).view(-1), x, "avg", group),
        ops.all_to_all(new(x, ROWS), x, group),
        ops.all_to_all(both := shared(x), both, group),
    ]
    scattered, inbox, overlapping = shared(x), shared(3 * x), shared(x)
    ops.reduce_scatter(scattered[own], scattered, group=group)
    ops.all_to_all_v(inbox, x, splits, group).zero_()  # Backward needs counts of its own.
    ops.all_to_all_v(overlapping[1:], overlapping, splits, group)
    return [*results, scattered, inbox, overlapping]


def in_one_process(xs, rank, grad):
    ranks, x, total = len(xs), xs[rank], sum(xs)
    pieces = [each.chunk(ranks) for each in xs]
    diagonal = torch.cat([each[sender] for sender, each in enumerate(pieces)])
    results = [total, total / ranks, total[1:3], xs[1], torch.cat(xs), diagonal]
    if grad:
        return results
    mine, swapped = total.chunk(ranks)[rank], torch.cat([each[rank] for each in pieces])
    counts = splits_of(ranks).tolist()
    rows = torch.cat([each[: sum(n)].split(n)[rank] for each, n in zip(xs, counts, strict=True)])
    return [
        *(*results, mine, mine.view(-1) / ranks, swapped, swapped),
        torch.cat([*pieces[rank][:rank], mine, *pieces[rank][rank + 1 :]]),
        torch.cat([rows, 3 * x[len(rows) :]]),
        torch.cat([x[:1], rows, x[1 + len(rows) :]]),
    ]


def losses_of(results, seed):
    return [(draw(seed, *each.shape) * each.sin()).sum() for each in results]


class Calls(torch.nn.Module):
    def __init__(self, *how):
        super().__init__()
        self.how = how

    def forward(self, x, splits):
        return [each + 0 for each in with_symmem(x, splits, *self.how)]


def exported(module, given):
    torch.export.save(torch.export.export(module, given), file := io.BytesIO())
    return torch.export.load(file).module()


WAYS = {
    "eager": lambda module, _: module,
    "checkpoint": lambda module, _: lambda *given: checkpoint(module, *given, use_reentrant=False),
    "make_fx": lambda module, given: make_fx(module, tracing_mode="fake")(*given),
    "exported": exported,
    "graph breaks": lambda module, _: torch.compile(module, backend="aot_eager"),
    "whole graph": lambda module, _: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "Inductor": lambda module, _: torch.compile(module, fullgraph=True),
}


def check(way, group, grad):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    xs = [draw(each, ROWS, 2).requires_grad_() for each in range(ranks)]
    given = xs[rank], splits_of(ranks)[rank]
    results = WAYS[way](Calls(rank, ranks, group, grad), given)(*given)
    assert_close(results, in_one_process(xs, rank, grad))
    # With "replicated" there is one loss, which every rank computes.
    losses = losses_of(results, 0 if grad else rank)
    whole = [losses_of(in_one_process(xs, at, grad), at) for at in range(1 if grad else ranks)]
    for index, loss in enumerate(losses):
        total = sum(each[index] for each in whole)
        expected = torch.autograd.grad(total, xs[rank], retain_graph=True, materialize_grads=True)
        found = torch.autograd.grad(loss, xs[rank], retain_graph=True)
        assert_close(found, expected, msg=f"result {index}, {way}, grad={grad}")


def test_eager_gradients_are_those_of_one_process():
    def body(rank):
        pair = dist.new_group([1, 2])
        for grad in (None, "replicated"):
            check("eager", None, grad)
            check("checkpoint", None, grad)
            if rank:
                check("eager", pair, grad)
        assert_all_freed()

    run_ranks(body, 3, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("ways", [list(WAYS)[2:-1], ["Inductor"]], ids=["graphs", "Inductor"])
def test_traced_gradients_are_too(ways):
    def body(rank):
        torch._functorch.config.donated_buffer = False  # Backward runs once for each result.
        group = dist.new_group([0, 1])
        for way in ways:
            for grad in [None] if way == "Inductor" else [None, "replicated"]:
                torch.compiler.reset()
                check(way, group, grad)

    run_ranks(body, 2, timeout=600)


def test_gradients_of_gradients():
    def second(loss, inputs):
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    def body(rank):
        xs = [draw(each, ROWS, 2).requires_grad_() for each in range(2)]
        results = with_symmem(xs[rank], splits_of(2)[rank], rank, 2, None, None)
        total = sum(sum(losses_of(in_one_process(xs, at, None), at)) for at in range(2))
        assert_close(second(sum(losses_of(results, rank)), [xs[rank]])[0], second(total, xs)[rank])
        with pytest.raises(symmem.SymmemError, match="a second time"):
            second(ops.all_reduce(shared(xs[rank]), grad="replicated").sin().sum(), [xs[rank]])

    run_ranks(body, 2)


def test_gradients_are_those_of_torchs_functional_collectives():
    def body(rank):
        x, world = draw(rank, ROWS, 2).requires_grad_(), dist.group.WORLD
        calls, name = torch.ops._c10d_functional, world.group_name
        sent, received = [[2, 4], [4, 2]][rank], [[2, 4], [4, 2]][rank]
        ops.all_to_all_v(inbox := new(x, ROWS), x, torch.tensor(sent))
        for ours, torchs in [
            (ops.all_reduce(shared(x), grad="sum"), calls.all_reduce(x, "sum", name)),
            (ops.all_gather(new(x, 12), x, grad="sum"), calls.all_gather_into_tensor(x, 2, name)),
            (ops.reduce_scatter(new(x, 3), x), calls.reduce_scatter_tensor(x, "sum", 2, name)),
            (ops.all_to_all(new(x, ROWS), x), calls.all_to_all_single(x, [3, 3], [3, 3], name)),
            (inbox, calls.all_to_all_single(x, received, sent, name)),
        ]:
            losses = losses_of([ours, functional.wait_tensor(torchs)], rank)
            assert_close(*[torch.autograd.grad(each, x)[0] + 0 for each in losses])

    run_ranks(body, 2)


def experts_layer(tokens, router, expert, ranks):
    """Each rank has one expert. No size depends on the data, so this is one graph."""
    gates, choices = (tokens @ router).softmax(1).max(1)
    order = choices.argsort(stable=True)
    splits = (choices.unsqueeze(1) == torch.arange(ranks)).sum(0)
    inbox = symmem.zeros(ranks * len(tokens), 2, dtype=tokens.dtype)
    arrived = ops.all_to_all_v(inbox, tokens[order], splits)
    ops.all_to_all_v(answers := symmem.empty_like(tokens), (inbox @ expert).tanh(), arrived)
    return gates.unsqueeze(1) * answers[order.argsort()]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mixture_of_experts_trains_as_in_one_process(compiled):
    def body(rank):
        layer = experts_layer
        if compiled:
            layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
        tokens, experts, router = draw(0, 2, 8, 2), draw(1, 2, 2, 2), draw(2, 2, 2)
        ours = [each.clone().requires_grad_() for each in (router, experts[rank])]
        dense = [each.clone().requires_grad_() for each in (router, experts)]
        optimizer, history = torch.optim.SGD([*ours, *dense], lr=0.02), []
        for _ in range(20):
            optimizer.zero_grad()
            # The scale gives the tokens a gradient, which must come back through both calls.
            result = layer(tokens[rank] * ours[0].norm(), *ours, 2)
            (result - tokens[rank].sin()).square().sum().backward()
            dist.all_reduce(ours[0].grad)
            scaled = tokens * dense[0].norm()
            gates, choices = (scaled @ dense[0]).softmax(2).max(2)
            whole = gates.unsqueeze(2) * (scaled.unsqueeze(2) @ dense[1][choices]).squeeze(2).tanh()
            (loss := (whole - tokens.sin()).square().sum()).backward()
            history.append(loss.item())
            optimizer.step()
            assert_close(ours, [dense[0], dense[1][rank]])
        assert history[-1] < history[0] / 2
        assert_all_freed()

    run_ranks(body, 2, timeout=300)
