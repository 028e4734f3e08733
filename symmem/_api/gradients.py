"""What symmem's calls mean to autograd, eager or traced. docs/models.md states the rules."""

import enum
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._base import compat
from .._base.errors import SymmemError

_INSTEAD = "use the differentiable collectives of torch.distributed.nn.functional"

#: Each call and line that has been warned about.
_warned: set[tuple[str, str]] = set()


class Rule(enum.Enum):
    """For the tensor that a call writes."""

    PASSES = "its gradient passes through"
    CONSTANT = "it is a constant"
    REFUSES = "backward raises"


def rule_of(call: str, op: object, *, in_place: bool) -> Rule:
    if not in_place:
        return Rule.CONSTANT
    summing = call == "all_reduce" and isinstance(op, str) and op.strip().lower() == "sum"
    return Rule.PASSES if summing else Rule.REFUSES


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one. It has no history for a call to falsify, and torch would refuse it one."""
    base = compat.base_of(tensor)
    # Dynamo reuses a graph for leaves and others alike, but not for another type.
    leaf = isinstance(base, torch.nn.Parameter) if is_dynamo_compiling() else base.is_leaf
    return tensor.requires_grad and leaf


def _refuse(call: str, site: str) -> NoReturn:
    raise SymmemError(
        f"backward reached symmem.ops.{call} at {site or 'an unknown line'}, which has no "
        f"gradient; {_INSTEAD}, or detach the tensor first"
    )


def refuse_backward(gradient: Tensor, call: str, site: str) -> None:
    """Zeros pass, since compiled code sends them for an output that the loss does not use."""
    if gradient.any():
        _refuse(call, site)


def refuse_tangents(call: str, *operands: Tensor) -> None:
    """After the call, so that no peer is left waiting."""
    if any(forward_ad.unpack_dual(each).tangent is not None for each in operands):
        raise SymmemError(
            f"symmem.ops.{call} has no forward-mode gradient; detach the tensor first"
        )


def warn_of_constant(call: str, site: str) -> None:
    if (call, site) in _warned:
        return
    file, _, line = site.rpartition(":")
    warnings.warn_explicit(
        f"the input of symmem.ops.{call} needs a gradient, but the result is a constant; "
        f"{_INSTEAD}, or detach the input",
        UserWarning,
        file or "symmem",
        int(line or 0),
    )
    _warned.add((call, site))


def note_overwritten(tensor: Tensor, rule: Rule, call: str, site: str) -> None:
    """After an eager call, with gradients enabled."""
    if rule is Rule.PASSES or not tensor.requires_grad:
        return
    base = compat.base_of(tensor)
    if base.is_leaf:
        # Reentrant checkpointing runs the call again in backward, on activations that it detaches.
        if compat.backward_pass() != -1 and not isinstance(base, torch.nn.Parameter):
            _refuse(call, site)
        return
    # torch gives no history to a view from chunk, unbind or no_grad, but does to an equal one.
    if base is not tensor and base.dtype == tensor.dtype:
        tensor = base.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())
    _Overwritten.apply(tensor, rule, call, site)  # type: ignore[no-untyped-call]


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *how: object) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.how = how
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        rule, call, site = ctx.how
        if rule is Rule.REFUSES:
            refuse_backward(gradients[0], call, site)
        return torch.zeros_like(gradients[0]), None, None, None
