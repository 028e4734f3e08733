"""``torch.ops.symmem``: what the factories and the collectives become when traced.

Importing this defines them. None writes an argument, since torch keeps only such operators in
order. A collective returns what ``tensor`` or ``out`` should become, in ordinary memory, and
``all_to_all_v`` also its counts. ``site`` is the user's line, for reports. ``device`` is a string
since ``torch.jit.trace`` records no other.
Exported programs store these schemas, so they must not change: ``in_place`` is no longer read, and
``grad`` came as an overload.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._api import gradients, graph_order, reverse, tensors
from .._base import _C, compat
from .._runtime.context import context

_WHERE = 'str? group=None, str site=""'
_FACTORIES = {
    "empty": "SymInt[] size",
    "zeros": "SymInt[] size",
    "full": "SymInt[] size, Scalar fill_value",
}
#: The parameters of collectives that are not tensors.
_OPTIONS = {"root": "int root", "op": 'str op="sum"'}

library = torch.library.Library("symmem", "DEF")
#: Reading a schema needs a private name, so that waits for an operator's first call.
_parameters_of = functools.cache(compat.parameters_of)


def define(
    name: str,
    parameters: str,
    kernel: Callable[..., object],
    fake: Callable[..., object],
    results: str = "Tensor",
) -> Any:
    """Defines an operator, whose ``kernel`` and ``fake`` both get every parameter by name."""
    library.define(f"{name}({parameters}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.symmem, packet), overload or "default")

    def by_name(function: Callable[..., object]) -> Callable[..., object]:
        def call(*given: object) -> object:
            schema = _parameters_of(operator)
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
    call: str, spec: _C.collectives.CollectiveSpec, group: str | None, site: str, **given: Any
) -> Any:
    written, *others = (given[name] for name in spec.parameters)
    result = _like(written)
    if spec.in_place or "splits" in given:  # With splits, the last rows may stay as they are.
        result.copy_(written)
    arguments = (
        result,
        *(each.contiguous() if isinstance(each, Tensor) else each for each in others),
    )
    with _at(site):
        members, rules = context.groups.resolve(group), _C.collectives.OperandRules.TRACED
        received = context.call(_C.collectives.run, call, members, arguments, rules)
    return result if received is None else (result, received)


def _fake_collective(
    tensor: Tensor, out: Tensor | None = None, splits: Tensor | None = None, **_: object
) -> Any:
    result = _like(tensor if out is None else out)
    return result if splits is None else (result, splits.new_empty(splits.numel()))


def _define_collective(call: str, spec: _C.collectives.CollectiveSpec) -> None:
    parameters = [_OPTIONS.get(name, f"Tensor {name}") for name in spec.parameters]
    parameters += [_WHERE] if spec.in_place else ["bool in_place=False", _WHERE]
    overloads = {call: parameters}
    if call in gradients.TAKE_GRAD:
        overloads[f"{call}.grad"] = [*parameters, 'str grad="sum"']
    kernel = functools.partial(_collective, call, spec)
    results = "(Tensor, Tensor)" if "splits" in spec.parameters else "Tensor"
    for name, schema in overloads.items():
        operator = _define_in_order(name, ", ".join(schema), kernel, _fake_collective, results)
        _differentiate(call, operator)


def _differentiate(call: str, operator: Any) -> None:
    def set_up(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = dict(zip(_parameters_of(operator), inputs, strict=True))
        tensor = given["tensor"]
        options = {name: given[name] for name in ("op", "root", "grad") if name in given}
        ctx.call = gradients.Forward(
            call, tensor.shape, tensor.requires_grad, given["group"], given["site"], **options
        )
        if "splits" in given:  # The caller may change both before backward.
            ctx.save_for_backward(given["splits"].clone(), output[1].clone())

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        results = ctx.call.backward(gradient, *ctx.saved_tensors)
        return *results, *[None] * (len(_parameters_of(operator)) - len(results))

    torch.library.register_autograd(operator, backward, setup_context=set_up, lib=library)


def _reverse(site: str, **given: Any) -> Tensor:
    with _at(site):
        return reverse.run(**given)


def _set_up_reverse(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gradient, _, splits, _, *ctx.how = inputs
    ctx.size = gradient.shape
    ctx.save_for_backward(splits)


def _reverse_again(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Is the backward of ``reverse``. A collective is linear, so this is the collective itself."""
    call, op, root, replicated, _, group, site = ctx.how
    if replicated:
        name = f'{call} with grad="replicated" a second time'
        return gradients.no_gradient(gradient, ctx.size, name, site), *[None] * 10
    overloads = getattr(torch.ops.symmem, call)
    operator = overloads.grad if call in gradients.TAKE_GRAD else overloads.default
    known = {"out": gradient.new_zeros(ctx.size), "tensor": gradient, "op": op, "root": root}
    known |= {"splits": ctx.saved_tensors[0], "group": group, "site": site}
    result = operator(
        **{name: known[name] for name in known.keys() & compat.parameters_of(operator)}
    )
    return result[0] if isinstance(result, tuple) else result, *[None] * 10


def _set_up_refusal(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gradient, _, call, site = inputs
    ctx.how = gradient.shape, call, site


def _refuse_again(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """``jvp`` and ``hvp`` of ``torch.autograd.functional`` send zeros, and differentiate that."""
    return gradients.no_gradient(gradient, *ctx.how), None, None, None


def _fake_gradient(gradient: Tensor, size: Sequence[int], **_: object) -> Tensor:
    return gradient.new_empty(size)


for _name, _parameters in _FACTORIES.items():
    _define_in_order(
        _name,
        f'{_parameters}, ScalarType dtype, str device, str site=""',
        functools.partial(_allocate, fill_value=0) if _name == "zeros" else _allocate,
        _fake_allocation,
    )

for _name, _spec in _C.collectives.TABLE.items():
    if _spec.in_ops:
        _define_collective(_name, _spec)

torch.library.register_autograd(
    _define_in_order(
        "reverse",
        "Tensor gradient, SymInt[] size, Tensor? splits, Tensor? received, str call, str op, "
        "int root, bool replicated, int number, str? group, str site",
        _reverse,
        _fake_gradient,
    ),
    _reverse_again,
    setup_context=_set_up_reverse,
    lib=library,
)

torch.library.register_autograd(
    define(
        "no_gradient",
        "Tensor gradient, SymInt[] size, str call, str site",
        gradients.refuse_unless_zero,
        _fake_gradient,
    ),
    _refuse_again,
    setup_context=_set_up_refusal,
    lib=library,
)

_define_in_order(
    "refuse_shared", "Tensor[] inputs", graph_order.refuse_shared, lambda inputs: None, "()"
)

_define_in_order(
    "refuse_peer_views",
    "Tensor[] inputs",
    graph_order.refuse_peer_views,
    lambda inputs: torch.empty(0, device="cpu"),
)

# This operator copies a tensor into symmetric memory.
_clone = _define_in_order(
    "clone",
    'Tensor tensor, str site=""',
    lambda tensor, site: _allocate(tensor.shape, tensor.dtype, tensor.device, site).copy_(tensor),
    _fake_collective,
)
torch.library.register_autograd(_clone, lambda ctx, gradient: (gradient, None), lib=library)
