"""Lets a whole graph hold those of torch's sums that write an argument.

torch can neither fake nor functionalize them, so on the CPU they become ``torch.ops.symmem``'s.
"""

from typing import Any

import torch
from torch import Tensor

from ...._base import compat

#: Each takes the input, the reduction and the group, and then perhaps an output.
_SUMS = (
    "multimem_all_reduce_",
    "multimem_one_shot_all_reduce_out",
    "one_shot_all_reduce_out",
    "two_shot_all_reduce_",
    "two_shot_all_reduce_out",
)


def register(library: torch.library.Library) -> None:
    for name in _SUMS:
        if hasattr(torch.ops.symm_mem, name) and not compat.has_meta_kernel(f"symm_mem::{name}"):
            operator = getattr(torch.ops.symm_mem, name).default
            torch.library.register_fake(operator, _faker(operator), lib=library)
            torch.library.register_torch_dispatch(
                operator, compat.FunctionalMode, _functionally, lib=library
            )


def _faker(operator: Any) -> Any:
    def fake(input: Tensor, reduce_op: str, group_name: str, *out: Tensor) -> Tensor:
        # As for symmem.ops, a graph that may break does, and the call stays in place.
        if not input.is_cpu or reduce_op != "sum" or compat.graph_may_break():
            raise compat.UnsupportedOperator(operator)
        return out[0] if out else input

    return fake


def _functionally(mode: Any, _operator: Any, _types: Any, given: Any, _keywords: Any) -> Tensor:
    input, reduce_op, group_name, *out = given
    written: Tensor = out[0] if out else input
    with mode:
        return written.copy_(torch.ops.symmem.all_reduce.default(input, reduce_op, group_name))
