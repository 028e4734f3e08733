"""The collectives of ``symmem.ops`` when torch is watching: a tracer, the profiler or autograd."""

import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import _C, compat
from .._bootstrap import consensus
from .._runtime.context import context
from .._runtime.groups import GroupLike
from . import gradients, tracing
from .gradients import Grad


def run(
    call: str,
    operands: tuple[Tensor, ...],
    options: dict[str, Any],
    group: GroupLike,
    grad: Grad = None,
) -> Any:
    """``operands`` is the tensor, or ``out`` and the tensor. ``options`` is any op, root or splits.

    Only ``all_to_all_v`` returns anything.
    """
    site = tracing.traced_site()
    if site is None:
        return _run_eagerly(call, operands, options, group, grad)
    if grad not in gradients.GRADS:
        raise gradients.bad_grad(grad)
    # Only an operator that writes nothing can be kept in order, so its result is copied back.
    overloads = getattr(torch.ops.symmem, call)
    named = {**options, "group": _name_of(group), "site": site}
    if grad is None:
        result = overloads.default(*operands, **named)
    else:
        result = overloads.grad(*operands, **named, grad=grad)
    result, received = result if call == "all_to_all_v" else (result, None)
    written = operands[0]
    if gradients.is_parameter(written):
        written, result = written.detach(), result.detach()
    written.copy_(result)
    return received


def _name_of(group: GroupLike) -> str | None:
    return group.group_name if isinstance(group, dist.ProcessGroup) else group


def _run_eagerly(
    call: str, operands: tuple[Tensor, ...], options: dict[str, Any], group: GroupLike, grad: Grad
) -> Any:
    with tracing.profiled(call):
        members, native = context.groups.resolve(group), getattr(_C.collectives, call)
        if grad not in gradients.GRADS:
            consensus.refuse(members, call, gradients.bad_grad(grad), context.heaps.timeout())
        received = context.call(native, members, *operands, *options.values(), None)
    splits = [options["splits"]] if "splits" in options else []
    if context.observers:
        context.note_use(*operands, *splits)
    gradients.refuse_tangents(f"symmem.ops.{call}", *operands)
    if gradients.are_needed(*operands):
        forward = gradients.Forward(
            call,
            operands[-1].shape,
            operands[-1].requires_grad,
            _name_of(group),
            gradients.user_site(),
            op=options.get("op", "sum"),
            root=operator.index(options.get("root", 0)),
            grad=grad,
            number=members.rounds,
        )
        gradients.record_collective(forward, operands, *splits, *([received] if splits else []))
    return received


compat.keep_out_of_graphs("symmem's collectives run in place", _run_eagerly)
