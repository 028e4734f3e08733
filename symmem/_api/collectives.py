"""The collectives of ``symmem.ops`` when torch is watching: a tracer, the profiler or autograd."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import _C, compat
from .._runtime.context import context
from .._runtime.groups import GroupLike
from . import gradients, tracing


def run(call: str, operands: tuple[Tensor, ...], options: tuple[Any, ...], group: GroupLike) -> Any:
    """``operands`` is the tensor, or ``out`` and the tensor. ``options`` is any op, root or splits.

    Only ``all_to_all_v`` returns anything.
    """
    site = tracing.traced_site()
    if site is None:
        return _run_eagerly(call, operands, options, group)
    # Only an operator that writes nothing can be kept in order, so its result is copied back.
    name = group.group_name if isinstance(group, dist.ProcessGroup) else group
    in_place = () if len(operands) == 1 else (_is_in_place(operands),)
    written = operands[0]
    result = getattr(torch.ops.symmem, call).default(*operands, *options, *in_place, name, site)
    result, received = result if call == "all_to_all_v" else (result, None)
    if gradients.is_parameter(written):
        written, result = written.detach(), result.detach()
    written.copy_(result)
    return received


def _is_in_place(operands: tuple[Tensor, ...]) -> bool:
    return compat.base_of(operands[0]) is compat.base_of(operands[-1])


def _run_eagerly(
    call: str, operands: tuple[Tensor, ...], options: tuple[Any, ...], group: GroupLike
) -> Any:
    with tracing.profiled(call):
        members = context.groups.resolve(group)
        received = context.call(getattr(_C.collectives, call), members, *operands, *options, None)
    if context.observers:
        context.note_use(*operands, *(each for each in options if isinstance(each, Tensor)))
    gradients.refuse_tangents(call, *operands)
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        site = _C.find_site() or ""
        rule = gradients.rule_of(
            call, options[0] if options else None, in_place=_is_in_place(operands)
        )
        gradients.note_overwritten(operands[0], rule, call, site)
        if rule is gradients.Rule.CONSTANT and operands[-1].requires_grad:
            gradients.warn_of_constant(call, site)
    return received


compat.keep_out_of_graphs("symmem's collectives run in place", _run_eagerly)
