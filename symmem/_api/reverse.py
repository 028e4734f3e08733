"""The kernel of ``torch.ops.symmem.reverse``, which is the backward of every collective.

It finds this rank's place when it runs, so that a graph which one rank has traced serves all.
"""

from collections.abc import Sequence

from torch import Tensor

from .._base import _C
from .._base.errors import AsymmetryError
from .._runtime.context import context

#: The collectives whose backward is here. A gradient that reaches any other raises.
CALLS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "all_to_all_v")


def run(
    gradient: Tensor,
    size: Sequence[int],
    received: Tensor | None,
    call: str,
    op: str,
    root: int,
    replicated: bool,
    number: int,
    group: str | None,
    **_: object,
) -> Tensor:
    """Returns the gradient of the call's ``tensor``, of shape ``size``, from that of its result."""
    members, rules = context.groups.resolve(group), _C.collectives.OperandRules.TRACED
    gradient, result = gradient.contiguous(), gradient.new_empty(size)

    def communicate(collective: str, *arguments: object) -> None:
        if gradient.is_cpu:
            _agree(members, call, number)
        context.call(_C.collectives.run, collective, members, (result, *arguments), rules)

    if call == "all_to_all_v":
        result.zero_()  # The rows that were not sent have no gradient.
        communicate("all_to_all_v", gradient, received)
    elif call == "all_to_all":
        communicate("all_to_all", gradient)
    elif call == "reduce_scatter":
        communicate("all_gather", gradient)
    elif call == "all_gather" and replicated:
        result.copy_(gradient.view(members.size, *size)[members.rank])
    elif call == "all_gather":
        communicate("reduce_scatter", gradient, "sum")
    else:
        result.copy_(gradient)
        if not replicated:
            communicate("all_reduce", op)
            op = "sum"  # Any average has been taken.
        if call == "broadcast" and members.rank != root:
            result.zero_()
    return result.div_(members.size) if op == "avg" else result


def _agree(members: _C.Group, call: str, number: int) -> None:
    """Checks that all ranks are in the backward of the same call. A rank whose loss does not depend
    on the call never gets here, and without this round its next collective could pass for this one.
    """
    name = f"backward of {call} (every rank's loss must depend on the call)"
    own = b"" if number < 0 else str(number).encode()
    if len(set(members.gather(name, own, context.heaps.timeout())) - {b""}) > 1:
        raise AsymmetryError(
            f"the ranks are in the backward of different calls of symmem.ops.{call}, this one in "
            f"that of {_C.find_site()}; every rank's loss must depend on the same calls"
        )
