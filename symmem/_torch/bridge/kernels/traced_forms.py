"""What becomes of those of torch's ops that write an argument, when a graph holds them.

torch can neither fake nor functionalize the sums, so on the CPU they become ``torch.ops.symmem``'s.
Inductor gives the others copies of what they write, and turns their splits into floats. So a graph
with one of those runs uncompiled.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...._api import graph_order
from ...._base import compat

#: Each of these ops takes the input, the reduction and the group, and then perhaps an output.
_SUMS = (
    "multimem_all_reduce_",
    "multimem_one_shot_all_reduce_out",
    "one_shot_all_reduce_out",
    "two_shot_all_reduce_",
    "two_shot_all_reduce_out",
)
#: The schemas of these ops do not say that they write, order accesses, or return peer views.
_UNDECLARED = (
    "get_remote_tensors",
    "nvshmem_put_with_signal",
    "nvshmem_wait_for_signal",
    "one_shot_all_reduce_copy",
)


@functools.cache  # Once these ops have our fakes, they can no longer be told from the others.
def _sums_without_fakes() -> list[str]:
    present = (name for name in _SUMS if hasattr(torch.ops.symm_mem, name))
    return [name for name in present if not compat.has_meta_kernel(f"symm_mem::{name}")]


def register(library: torch.library.Library) -> None:
    for name in _sums_without_fakes():
        operator = getattr(torch.ops.symm_mem, name).default
        torch.library.register_fake(operator, _faker(operator), lib=library)
        torch.library.register_torch_dispatch(
            operator, compat.FunctionalMode, _functionally, lib=library
        )


def keep_from_compilers(names: Iterable[str]) -> None:
    for name in names:
        if hasattr(torch.ops.symm_mem, name) and name not in _sums_without_fakes():
            writes = compat.written_by(getattr(torch.ops.symm_mem, name).default)
            if writes or name in _UNDECLARED:
                graph_order.miscompiled.add(f"symm_mem::{name}")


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
