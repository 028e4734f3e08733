"""symmem.ops and autograd: where gradients stop. test_gradient_values.py has where they flow."""

import gc

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import symmem
from symmem import ops
from symmem.testing import assert_no_races, run_ranks

pytestmark = [pytest.mark.every_torch, pytest.mark.with_dynamo]

WAYS = {
    "eager": lambda function: function,
    "make_fx": lambda function: (
        lambda *given: make_fx(function, tracing_mode="fake")(*given)(*given)
    ),
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
}
ways = pytest.mark.parametrize(
    "way", ["eager", "make_fx", pytest.param("compiled", marks=pytest.mark.slow)]
)


def weight(rank):
    return torch.full((2,), rank + 1.0, requires_grad=True)


def doubled(tensor):
    return symmem.empty_like(tensor).copy_(2 * tensor)


def on_double(call):
    return lambda tensor: call(doubled(tensor))


@ways
def test_a_gradient_that_has_no_rule_raises(way):
    choices = r'grad="sum" if.*grad="replicated" if'

    def body(rank):
        for message, call, expected in [
            (f"all_reduce at HERE.*{choices}", lambda t: ops.all_reduce(t, " Sum"), [6, 6]),
            (f"broadcast at HERE.*{choices}", lambda t: ops.broadcast(t, 0), [2, 2]),
            (f"all_gather at HERE.*{choices}", lambda t: ops.all_gather(t, t[:1] + 0), [2, 4]),
            (
                'all_reduce with "max" at HERE',
                lambda t: ops.all_reduce(t, "max", grad="sum"),
                [4, 4],
            ),
            ('scatter with "min" at HERE', lambda t: ops.reduce_scatter(t[:1], t, "min"), [2]),
        ]:
            result = WAYS[way](on_double(call))(weight(rank))
            assert result.tolist() == expected
            (0 * result).sum().backward(retain_graph=True)
            wanted = message.replace("HERE", r".*test_gradients.py:\d+")
            with pytest.raises(symmem.SymmemError, match=wanted):
                result.sum().backward()

    run_ranks(body, 2, timeout=200)


def test_a_bad_grad_raises_on_all_ranks():
    def body(rank):
        with pytest.raises(symmem.SymmemError, match="grad is 'mean'"):
            ops.all_reduce(symmem.zeros(2), grad="mean" if rank else "sum")
        with pytest.raises(symmem.SymmemError, match="grad is array"):
            ops.all_reduce(symmem.zeros(2), grad=np.ones(2) if rank else "sum")
        assert ops.all_reduce(symmem.full((1,), 1.0), grad="replicated").item() == 2

    run_ranks(body, 2)


def test_backward_pairs_only_with_the_backward_of_the_same_call():
    def swapped(rank):
        return ops.all_to_all(symmem.empty(2), 2 * weight(rank))

    def body(rank):
        results = swapped(rank), swapped(rank)
        with pytest.raises(symmem.AsymmetryError, match="backward of different calls"):
            results[rank].sum().backward()
        result = swapped(rank)
        with pytest.raises(symmem.AsymmetryError, match="backward of all_to_all"):
            result.sum().backward() if rank else swapped(rank)

    run_ranks(body, 2)


def test_a_buffer_serves_many_steps_and_backward_keeps_no_block():
    def body(rank):
        buffer, w = symmem.empty(4), weight(rank)
        for step in (1, 2):
            ops.all_gather(buffer, w * w, grad="sum").sum().backward()
            assert w.grad.tolist() == [4 * step * (rank + 1)] * 2
        del buffer
        loss = ops.all_to_all(symmem.empty(2), doubled(w)).sum()
        assert symmem.num_active_allocations() == 0
        loss.backward()

    run_ranks(body, 2)


def test_the_race_check_sees_the_collectives_of_backward():
    def read_after_backward(rank, grad):
        handle = symmem.rendezvous(mine := symmem.zeros(2))
        loss = ops.all_reduce(doubled(weight(rank)), grad=grad).sum()
        mine.fill_(1)
        loss.backward()
        handle.get_buffer(1 - rank, [2], torch.float32).clone()
        handle.barrier()

    def body(rank):
        with assert_no_races():
            read_after_backward(rank, "sum")
        with pytest.raises(AssertionError, match="race"), assert_no_races():
            read_after_backward(rank, "replicated")

    run_ranks(body, 2)


# From torch 2.14, make_fx drops a detach, so no graph of its can write a parameter.
@pytest.mark.parametrize("way", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_parameter_is_broadcast_and_reduced_in_place(way):
    def body(rank):
        parameter = torch.nn.Parameter(symmem.full((2,), rank + 1.0))

        def step(p):
            ops.all_reduce(p[:1], "max")
            ops.broadcast(p, 0)
            return (p * p).sum()

        WAYS[way](step)(parameter).backward()
        assert (parameter.tolist(), parameter.grad.tolist()) == ([2, 1], [4, 2])
        assert parameter.is_leaf

    run_ranks(body, 2, timeout=200)


def test_a_call_that_overwrites_a_saved_tensor_makes_backward_raise():
    def body(rank):
        saved, other = symmem.full((2,), 7.0), symmem.full((2,), 1.0)
        handle = symmem.rendezvous(other)
        for call, overwrites in [
            (lambda: ops.all_reduce(saved), True),
            (lambda: ops.all_reduce(saved[:1]), True),
            (lambda: ops.broadcast(saved, 0), rank != 0),
            (lambda: ops.all_gather(saved, other[:1]), True),
            (lambda: ops.reduce_scatter(saved[:1], other), True),
            (lambda: ops.all_to_all(saved, other), True),
            (lambda: ops.get(saved, handle, 1 - rank), True),
            (lambda: ops.all_to_all(other, saved), False),
            (lambda: ops.put(saved, handle, rank), False),
        ]:
            loss = (weight(rank) * saved).sum()
            call()
            if overwrites:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
            else:
                loss.backward()
        with torch.inference_mode():
            unversioned = symmem.full((2,), 1.0)
        assert ops.all_reduce(unversioned).tolist() == [2, 2]

    run_ranks(body, 2)


def test_get_and_put_refuse_a_gradient():
    handle, w = symmem.rendezvous(source := symmem.full((2,), 5.0)), weight(0)
    ops.get(received := 2 * w, handle, 0)
    assert received.tolist() == [5, 5]
    with pytest.raises(symmem.SymmemError, match=r"ops.get at .*test_gradients.py.*no gradient"):
        (received + w).sum().backward()
    symmem.rendezvous(flag := symmem.zeros(1, dtype=torch.int64))
    for put in (ops.put, lambda *given: ops.put_with_signal(*given, flag, 1)):
        source.zero_(), flag.zero_()
        for src in (w, 2 * w):
            with pytest.raises(symmem.SymmemError, match=r"ops.put\w* needs a gradient"):
                put(src, handle, 0)
        with forward_ad.dual_level(), pytest.raises(symmem.SymmemError, match="no forward-mode"):
            put(forward_ad.make_dual(torch.ones(2), torch.ones(2)), handle, 0)
        assert (source.tolist(), flag.item()) == ([0, 0], 0)
        put(torch.nn.Parameter(torch.ones(2)), handle, 0)
        assert source.tolist() == [1, 1]
        torch.no_grad()(put)(2 * w, handle, 0)
        assert source.tolist() == [2, 2]


def test_zeros_that_are_differentiated_do_not_pass_for_a_gradient():
    def loss(grad):
        return lambda t: (ops.all_reduce(doubled(t), grad=grad) + t).square().sum()

    functional = torch.autograd.functional
    for product, grad in ((functional.jvp, None), (functional.hvp, "replicated")):
        with pytest.raises(symmem.SymmemError, match="backward reached"):
            product(loss(grad), weight(0), torch.ones(2))
    assert functional.hvp(loss("sum"), weight(0), torch.ones(2))[1].tolist() == [18, 18]


def test_an_input_that_shares_a_buffer_with_out_never_loses_its_own_history():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    whole = doubled(weight(0))
    with pytest.raises(RuntimeError, match="created inside a custom Function"):
        ops.all_to_all(whole, Reversed.apply(whole))
    whole = symmem.zeros(4)
    with pytest.raises(symmem.SymmemError, match="is a leaf that needs a gradient"):
        ops.all_to_all(whole[:2], whole[2:].requires_grad_())
    del whole
    gc.collect()
    assert symmem.num_active_allocations() == 0


def test_no_kind_of_view_or_differentiation_hides_an_overwrite():
    def body(rank):
        for parts in (torch.Tensor.unbind, lambda t: t.chunk(2), torch.no_grad()(lambda t: [t[0]])):
            whole = doubled(weight(rank))
            for part in parts(whole):
                ops.broadcast(part, 0)
            with pytest.raises(symmem.SymmemError, match="backward reached"):
                whole.sum().backward()
        whole = doubled((w := weight(rank)).repeat(2))
        ops.all_gather(whole.chunk(2)[0], torch.ones(1))
        whole.sum().backward()
        assert w.grad.tolist() == [2, 2]

        result = checkpoint(lambda t: ops.broadcast(t, 0) * 3, doubled(w), use_reentrant=True)
        with pytest.raises(symmem.SymmemError, match="backward reached"):
            result.sum().backward()

        with forward_ad.dual_level():
            dual = doubled(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
            with pytest.raises(symmem.SymmemError, match="no forward-mode gradient"):
                ops.broadcast(dual, 0)
            assert ops.all_reduce(symmem.full((1,), 1.0)).item() == 2

    run_ranks(body, 2)


@pytest.mark.slow
def test_whole_graphs_differentiate_as_eager_code_does():
    def with_a_metric(w):
        loss = (w * w).sum()
        return loss, ops.all_reduce(doubled(loss), "avg")

    def checkpointed(w):
        layer = lambda t: ops.all_reduce(doubled(t * t), grad="sum").sin()  # noqa: E731
        return [checkpoint(layer, w, use_reentrant=False).sum()]

    def body(rank):
        for function in (with_a_metric, checkpointed):
            gradients = [
                torch.autograd.grad(WAYS[way](function)(w := weight(rank))[0], w)
                for way in ("eager", "compiled")
            ]
            torch.testing.assert_close(*gradients)

        # One graph must not serve a parameter and an activation.
        scaled = WAYS["compiled"](lambda t: ops.broadcast(t, 0) * 3)
        scaled(torch.nn.Parameter(symmem.zeros(2))).sum().backward()
        with pytest.raises(symmem.SymmemError, match="backward reached"):
            scaled(doubled(weight(rank))).sum().backward()

    run_ranks(body, 2, timeout=200)
