"""What symmem's calls mean to autograd, eager or traced. docs/compiling.md states the rules.

Backward is made of operators of ``torch.ops.symmem``, so one rule serves eager code and compilers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base import _C, compat
from .._base.errors import InvalidArgumentError, SymmemError
from . import reverse

Grad: TypeAlias = Literal["sum", "replicated"] | None
GRADS = _C.collectives.GRADS

#: These give every rank the same result, so their gradient depends on what the ranks do with it.
TAKE_GRAD = [call for call, spec in _C.collectives.TABLE.items() if spec.replicates]

_CHOICES = (
    'grad="sum" if each rank has a loss of its own, or grad="replicated" if all ranks compute one '
    "and the same loss, as in tensor parallelism"
)

#: A backward function takes the gradient of a call's result, and gives those of its operands.
_Backward: TypeAlias = Callable[[Tensor], Sequence[Tensor]]


def is_known(grad: object) -> bool:
    """The type is tested first, since comparing an array would raise on this rank alone."""
    return grad is None or (isinstance(grad, str) and grad in GRADS)


def bad_grad(grad: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"grad is {grad!r}; pass {_CHOICES}")


@dataclasses.dataclass(frozen=True)
class Forward:
    """What backward must know of a collective. It holds no operand, so it keeps no block alive."""

    call: str
    #: The shape of the call's argument ``tensor``.
    size: Sequence[int]
    needs_gradient: bool
    group: str | None
    site: str
    op: str = "sum"
    root: int = 0
    grad: Grad = None
    #: How many rounds its group had made by its end, or -1 if it was traced.
    number: int = -1

    def backward(self, gradient: Tensor, *counts: Tensor) -> list[Tensor]:
        """Returns the gradients of what ``out`` held, if there is an ``out``, and of ``tensor``.

        ``counts`` is the rows that ``all_to_all_v`` sent and received.
        """
        of_tensor = self._of_tensor(gradient, counts)
        if _C.collectives.TABLE[self.call].in_place:
            return [of_tensor]
        if not counts:
            return [torch.zeros_like(gradient), of_tensor]
        spare = torch.arange(gradient.shape[0], device=gradient.device) >= counts[1].sum()
        is_spare_row = spare.view(-1, *[1] * (gradient.dim() - 1))
        return [gradient.where(is_spare_row, 0), of_tensor]

    def _of_tensor(self, gradient: Tensor, counts: Sequence[Tensor]) -> Tensor:
        op = self.op.strip().lower()
        if not self.needs_gradient:
            return gradient.new_zeros(self.size)
        if op not in ("sum", "avg"):
            return no_gradient(gradient, self.size, f'{self.call} with "{op}"', self.site)
        if self.call not in reverse.CALLS or (self.call in TAKE_GRAD and self.grad is None):
            return no_gradient(gradient, self.size, self.call, self.site)
        replicated = self.grad == "replicated"
        if replicated and (self.call, op) == ("all_reduce", "sum") and not torch.is_grad_enabled():
            return gradient  # This saves a copy in each layer of a tensor-parallel model.
        result: Tensor = torch.ops.symmem.reverse.default(
            *(gradient, self.size, *(counts or (None, None))),
            *(self.call, op, self.root, replicated, self.number, self.group, self.site),
        )
        return result


def no_gradient(gradient: Tensor, size: Sequence[int], call: str, site: str) -> Tensor:
    """Refuses a gradient when backward runs. A compiler traces backward even if it never will."""
    zeros: Tensor = torch.ops.symmem.no_gradient.default(gradient, size, call, site)
    return zeros


def refuse_unless_zero(gradient: Tensor, size: Sequence[int], call: str, site: str) -> Tensor:
    """Raises for any gradient but zeros, which compiled code sends for an output that is unused."""
    if gradient.any():
        why = (
            f"whose gradient depends on what the ranks do with its result; pass {_CHOICES}"
            if call in TAKE_GRAD and call in reverse.CALLS
            else "which has no gradient; detach its operands, or use a collective of symmem.ops "
            "that has one"
        )
        name = call if call.startswith("torch.") else f"symmem.ops.{call}"
        raise SymmemError(f"backward reached {name} at {site or 'an unknown line'}, {why}")
    return gradient.new_zeros(size)


def is_parameter(tensor: Tensor) -> bool:
    """Whether a tensor is or views a ``Parameter``. Compilers guard on that, but not on leaves."""
    return tensor.requires_grad and isinstance(compat.base_of(tensor), torch.nn.Parameter)


def are_needed(*operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


def refuse_tangents(call: str, *operands: Tensor) -> None:
    """Raises for a forward-mode gradient. A collective runs first, so no peer is left waiting."""
    if any(forward_ad.unpack_dual(each).tangent is not None for each in operands):
        raise SymmemError(f"{call} has no forward-mode gradient; detach the tensor first")


def refuse_to_send(call: str, src: Tensor) -> None:
    """Raises if ``src`` needs a gradient: the peer makes no call that could send one back."""
    refuse_tangents(f"symmem.ops.{call}", src)
    if are_needed(src) and not is_parameter(src):
        raise SymmemError(
            f"the input of symmem.ops.{call} needs a gradient, but none can come back from the "
            "peer; detach the input, or use a collective of symmem.ops"
        )


def record_collective(forward: Forward, operands: Sequence[Tensor], *counts: Tensor) -> None:
    """Gives autograd the history of an eager collective whose operands need gradients."""
    out, *inputs = operands
    if inputs and compat.base_of(inputs[0]) is compat.base_of(out):
        if not (out.requires_grad or compat.base_of(out).requires_grad):
            # The buffer's history would hold the leaf, and the leaf its buffer, for good.
            raise SymmemError(
                f"the input of symmem.ops.{forward.call} is a leaf that needs a gradient, and lies "
                "in the buffer of out; give the call a copy of it"
            )
        inputs = [_with_history(inputs[0])]
    elif inputs and not counts and compat.base_of(out) is out and not out.is_leaf:
        # Nothing that ``out`` held is left. Detaching it keeps a buffer that every step reuses from
        # leading backward into the graphs of earlier steps.
        out.detach_()
    kept = [each.clone() for each in counts]
    _record(out, inputs, lambda gradient: forward.backward(gradient, *kept), forward.call)


def refuse_through(written: Tensor, inputs: Sequence[Tensor], call: str) -> None:
    """Has backward raise at ``written``, which a call with no gradient has made from ``inputs``."""
    if are_needed(written, *inputs):
        _record(written, inputs, _refusing([written, *inputs], call), call)


def refusing_result(result: Tensor, inputs: Sequence[Tensor], call: str) -> Tensor:
    """Acts as ``refuse_through`` for a new tensor. The tensor returned replaces ``result``."""
    refusing: Tensor = _NewResult.apply([result], _refusing(inputs, call), *inputs)  # type: ignore[no-untyped-call]
    return refusing


def _refusing(operands: Sequence[Tensor], call: str) -> _Backward:
    forms, site = [(each.shape, each.dtype) for each in operands], user_site()
    return lambda gradient: [no_gradient(gradient, size, call, site).to(to) for size, to in forms]


def user_site() -> str:
    return as_text(_C.find_site() or "")


def as_text(site: str) -> str:
    """An operator's string must be valid UTF-8, and a file's name need not be."""
    return site.encode(errors="replace").decode()


def _record(written: Tensor, inputs: Sequence[Tensor], backward: _Backward, call: str) -> None:
    """Gives ``written`` a new history, unless it is a leaf, to which torch would refuse one."""
    if not (written.requires_grad and compat.base_of(written).is_leaf):
        _Overwritten.apply(_with_history(written), backward, *inputs)  # type: ignore[no-untyped-call]
    elif compat.backward_pass() != -1 and not is_parameter(written):
        # Reentrant checkpointing runs the call again in backward, on activations that it detaches.
        raise SymmemError(
            f"backward reached {call} at {user_site()}, which overwrites an input of a reentrant "
            "checkpoint; give the call a copy"
        )


def _with_history(tensor: Tensor) -> Tensor:
    """Remakes a view from chunk, unbind or no_grad, since torch gives those no new history."""
    base = compat.base_of(tensor)
    if base is tensor or base.dtype != tensor.dtype:
        return tensor
    if compat.is_custom_view(tensor) or (tensor.requires_grad and not base.requires_grad):
        return tensor  # The view has a history that its base lacks.
    return base.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: Tensor, backward: _Backward, *_inputs: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        ctx.gradients_from = backward
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_written, *of_inputs = ctx.gradients_from(gradients[0])
        return of_written, None, *of_inputs


class _NewResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], backward: _Backward, *_inputs: Tensor) -> Tensor:
        ctx.gradients_from = backward
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_from(gradients[0])
