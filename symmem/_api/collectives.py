"""The collectives of ``symmem.ops``, with what they do in Python when they are watched."""

import operator
from typing import Any

import torch
import torch.distributed as dist

from .._base import _C, compat
from .._bootstrap import consensus
from .._runtime.context import context
from .._runtime.groups import GroupLike
from . import gradients, tracing
from .gradients import Grad

_OPS = _C.collectives.OperandRules.OPS
_PARAMETERS = {call: spec.parameters for call, spec in _C.collectives.TABLE.items()}


def _run_watched(call: str, group: GroupLike, grad: Grad, *arguments: Any) -> Any:
    """Runs or traces a collective. ``arguments`` follow its row in the table of collectives."""
    site = tracing.traced_site()
    if site is None:
        return _run_eagerly(call, group, grad, arguments)
    if not gradients.is_known(grad):
        raise gradients.bad_grad(grad)
    # Only an operator that writes nothing can be kept in order, so its result is copied back.
    overloads = getattr(torch.ops.symmem, call)
    named = {"group": _name_of(group), "site": site}
    if grad is None:
        result = overloads.default(*arguments, **named)
    else:
        result = overloads.grad(*arguments, **named, grad=grad)
    result, received = result if isinstance(result, tuple) else (result, None)
    written = arguments[0]
    if gradients.is_parameter(written):
        written, result = written.detach(), result.detach()
    written.copy_(result)
    return received


def _name_of(group: GroupLike) -> str | None:
    return group.group_name if isinstance(group, dist.ProcessGroup) else group


def _run_eagerly(call: str, group: GroupLike, grad: Grad, arguments: tuple[Any, ...]) -> Any:
    with tracing.profiled(call):
        members = context.groups.resolve(group)
        if not gradients.is_known(grad):
            consensus.refuse(members, call, gradients.bad_grad(grad), context.heaps.timeout())
        received = context.call(_C.collectives.run, call, members, arguments, _OPS)
    given = dict(zip(_PARAMETERS[call], arguments, strict=True))
    operands = arguments[: 2 if "out" in given else 1]
    splits = [given["splits"]] if "splits" in given else []
    context.note_use(*operands, *splits)
    gradients.refuse_tangents(f"symmem.ops.{call}", *operands)
    if gradients.are_needed(*operands):
        forward = gradients.Forward(
            call,
            operands[-1].shape,
            operands[-1].requires_grad,
            _name_of(group),
            gradients.user_site(),
            op=given.get("op", "sum"),
            root=operator.index(given.get("root", 0)),
            grad=grad,
            number=members.rounds,
        )
        gradients.record_collective(forward, operands, *splits, *([received] if splits else []))
    return received


run = _C.unless_watched(_C.collectives.run_in_ops, _run_watched)


compat.substitute_in_dynamo(run, _run_watched)
compat.keep_out_of_graphs("symmem's collectives run in place", _run_eagerly)
