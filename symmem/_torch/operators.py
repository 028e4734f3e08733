"""``torch.ops.symmem``: what the factories and the collectives become when traced.

Importing this defines them. None writes an argument, since torch keeps only such operators in
order. A collective returns what ``tensor`` or ``out`` should become, in ordinary memory, and
``all_to_all_v`` also its counts. ``site`` is the user's line, for reports. ``device`` is a string
since ``torch.jit.trace`` records no other.
Exported programs store these schemas, so they must not change.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._api import gradients, tensors, whole_graphs
from .._api.gradients import Rule
from .._base import _C, compat
from .._runtime.context import context

_WHERE = 'str? group=None, str site=""'
_FACTORIES = {
    "empty": "SymInt[] size",
    "zeros": "SymInt[] size",
    "full": "SymInt[] size, Scalar fill_value",
}
_COLLECTIVES = {
    "all_reduce": 'Tensor tensor, str op="sum"',
    "broadcast": "Tensor tensor, int root",
    "all_gather": "Tensor out, Tensor tensor, bool in_place=False",
    "reduce_scatter": 'Tensor out, Tensor tensor, str op="sum", bool in_place=False',
    "all_to_all": "Tensor out, Tensor tensor, bool in_place=False",
}

library = torch.library.Library("symmem", "DEF")


def define(
    name: str,
    parameters: str,
    kernel: Callable[..., object],
    fake: Callable[..., object],
    results: str = "Tensor",
) -> Any:
    """Both functions get every parameter by name."""
    library.define(f"{name}({parameters}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.symmem, name).default
    schema = compat.parameters_of(operator)

    def by_name(function: Callable[..., object]) -> Callable[..., object]:
        def call(*given: object) -> object:
            return function(**schema | dict(zip(schema, given, strict=False)))

        compat.hide_from_compiler(call)
        return call

    library.impl(name, by_name(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, by_name(fake), lib=library)
    return operator


def _define_in_order(name: str, *definition: Any) -> Any:
    operator = define(name, *definition)
    compat.keep_in_order(library, name)
    torch.fx.has_side_effect(operator)
    return operator


@contextlib.contextmanager
def _at(site: str) -> Iterator[None]:
    _C.give_site(site.encode())
    try:
        yield
    finally:
        _C.give_site(b"")


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _allocate(
    size: Sequence[int],
    dtype: torch.dtype,
    device: str,
    site: str,
    fill_value: object = None,
) -> Tensor:
    with _at(site):
        return tensors.allocate(size, dtype, device, fill_value)


def _fake_allocation(size: Sequence[int], dtype: torch.dtype, device: str, **_: object) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _collective(
    call: str,
    tensor: Tensor,
    group: str | None,
    site: str,
    out: Tensor | None = None,
    **options: object,
) -> Tensor:
    options.pop("in_place", None)
    operands = [_like(tensor).copy_(tensor)] if out is None else [_like(out), tensor.contiguous()]
    with _at(site):
        members = context.groups.resolve(group)
        native = getattr(_C.collectives, call)
        context.call(native, members, *operands, *options.values(), _C.collectives.TRACED)
    return operands[0]


def _fake_collective(tensor: Tensor, out: Tensor | None = None, **_: object) -> Tensor:
    return _like(tensor if out is None else out)


def _all_to_all_v(
    out: Tensor, tensor: Tensor, splits: Tensor, group: str | None, site: str, **_: object
) -> tuple[Tensor, Tensor]:
    result = _like(out).copy_(out)  # Its last rows may stay as they are.
    operands = (result, tensor.contiguous(), splits.contiguous())
    with _at(site):
        members = context.groups.resolve(group)
        native = _C.collectives.all_to_all_v
        return result, context.call(native, members, *operands, _C.collectives.TRACED)


def _refuse_backward(gradient: Tensor, size: Sequence[int], call: str, site: str) -> Tensor:
    gradients.refuse_backward(gradient, call, site)
    return gradient.new_zeros(size)


def _differentiate(call: str, operator: Any) -> None:
    names = list(compat.parameters_of(operator))

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = dict(zip(names, inputs, strict=True))
        ctx.rule = gradients.rule_of(call, given.get("op"), in_place=given.get("in_place", True))
        ctx.site = given["site"]
        ctx.shapes = [given[name].shape for name in ("out", "tensor") if name in given]
        if ctx.rule is Rule.CONSTANT:
            ctx.mark_non_differentiable(output if isinstance(output, Tensor) else output[0])
            if given["tensor"].requires_grad:
                gradients.warn_of_constant(call, ctx.site)

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # A compiler traces backward whether or not it will run, so the error is an operator too.
        results = [
            gradient if ctx.rule is Rule.PASSES else _no_gradient(gradient, shape, call, ctx.site)
            for shape in ctx.shapes
        ]
        return *results, *[None] * (len(names) - len(results))

    torch.library.register_autograd(operator, backward, setup_context=set_up, lib=library)


for _name, _parameters in _FACTORIES.items():
    _define_in_order(
        _name,
        f'{_parameters}, ScalarType dtype, str device, str site=""',
        functools.partial(_allocate, fill_value=0) if _name == "zeros" else _allocate,
        _fake_allocation,
    )

for _name, _parameters in _COLLECTIVES.items():
    _kernel = functools.partial(_collective, _name)
    _differentiate(
        _name, _define_in_order(_name, f"{_parameters}, {_WHERE}", _kernel, _fake_collective)
    )

_differentiate(
    "all_to_all_v",
    _define_in_order(
        "all_to_all_v",
        f"Tensor out, Tensor tensor, Tensor splits, bool in_place=False, {_WHERE}",
        _all_to_all_v,
        lambda out, splits, **_: (_like(out), splits.new_empty(splits.numel())),
        "(Tensor, Tensor)",
    ),
)

_no_gradient = define(
    "no_gradient",
    "Tensor gradient, SymInt[] size, str call, str site",
    _refuse_backward,
    lambda gradient, size, **_: gradient.new_empty(size),
)

_define_in_order(
    "refuse_peer_views",
    "Tensor[] inputs",
    whole_graphs.refuse_peer_views,
    lambda inputs: torch.empty(0, device="cpu"),
)

# A symmetric copy.
_clone = _define_in_order(
    "clone",
    'Tensor tensor, str site=""',
    lambda tensor, site: _allocate(tensor.shape, tensor.dtype, tensor.device, site).copy_(tensor),
    _fake_collective,
)
torch.library.register_autograd(_clone, lambda ctx, gradient: (gradient, None), lib=library)
