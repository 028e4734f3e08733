"""symmem.ops and autograd. Each rule holds for eager calls and for traced ones."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import symmem
from symmem import ops
from symmem.testing import run_ranks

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
def test_a_sum_passes_its_gradient_and_other_calls_in_place_refuse_theirs(way):
    def body(rank):
        warnings.simplefilter("error", UserWarning)
        total = WAYS[way](lambda w: ops.all_reduce(doubled(w), " Sum"))(w := weight(rank))
        total.sum().backward()
        assert (total.tolist(), w.grad.tolist()) == ([6, 6], [2, 2])
        for name, call, expected in [
            ("all_reduce", lambda t: ops.all_reduce(t, "max"), [4, 4]),
            ("all_reduce", lambda t: ops.all_reduce(t, "avg"), [3, 3]),
            ("broadcast", lambda t: ops.broadcast(t, 0), [2, 2]),
            ("all_to_all", lambda t: ops.all_to_all(t, t), [2, 4]),
            ("all_gather", lambda t: ops.all_gather(t, t[rank : rank + 1]), [2, 4]),
            ("reduce_scatter", lambda t: ops.reduce_scatter(t[rank : rank + 1], t), [6]),
        ]:
            result = WAYS[way](on_double(call))(weight(rank))
            assert result.tolist() == expected
            with pytest.raises(
                symmem.SymmemError, match=rf"ops.{name} at .*test_gradients.py:\d+.*distributed.nn"
            ):
                result.sum().backward()

    run_ranks(body, 2, timeout=200)


@ways
def test_a_result_written_elsewhere_is_a_constant_and_warns_once(way):
    def gather(w, v):
        return ops.all_gather(doubled(v.repeat(2)), 3 * w).sum() + w.sum()

    def body(rank):
        w, v, function = weight(rank), weight(rank), WAYS[way](gather)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function(w.detach(), v)
            assert not [each for each in caught if "constant" in str(each.message)]
            for _ in range(2):
                function(w, v).backward()
        (warning,) = (each for each in caught if "constant" in str(each.message))
        assert warning.filename == __file__
        assert w.grad.tolist() == [2, 2]
        assert v.grad is None or not v.grad.any()

    run_ranks(body, 2, timeout=200)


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


def test_get_makes_a_constant_and_put_warns():
    handle, w = symmem.rendezvous(source := symmem.full((2,), 5.0)), weight(0)
    ops.get(received := 2 * w, handle, 0)
    (received + w).sum().backward()
    assert (received.tolist(), w.grad.tolist()) == ([5, 5], [1, 1])
    with pytest.warns(UserWarning, match="put needs a gradient"):
        ops.put(w, handle, 0)
    assert source.tolist() == [1, 1]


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
        layer = lambda t: ops.all_reduce(doubled(t * t)).sin()  # noqa: E731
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
