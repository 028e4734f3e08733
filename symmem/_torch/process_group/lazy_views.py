"""Lets negated and conjugated views reach the native backend as they are.

For an operator that does not declare what it writes, as c10d's do not, torch's dispatcher replaces
such a view with a copy. A result would go into the copy, and be lost. Calls on other backends still
get torch's own treatment.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ..._base import compat, devices
from ..._base.arguments import tensors_in
from ..._runtime.groups import BACKEND

_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "gather_into_tensor_", "recv_", "recv_any_source_"),
)


@functools.cache
def register() -> torch.library.Library:
    """Registers the kernels, which last as long as the result. The cache keeps that alive."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        if packet := getattr(torch.ops.c10d, name, None):  # Not every torch has them all.
            for key in (compat.DispatchKey.Negative, compat.DispatchKey.Conjugate):
                usual = torch.library.get_kernel(packet.default, key)
                kernel = functools.partial(_dispatch, packet.default, key, usual)
                library.impl(name, kernel, key.name, with_keyset=True)
    return library


def _dispatch(operator: Any, key: Any, usual: Any, keys: Any, *args: Any, **keywords: Any) -> Any:
    group = next(each for each in args if isinstance(each, torch.ScriptObject))
    if all(tensor.is_cpu for tensor in tensors_in(args)) and _is_ours(group):
        return operator.redispatch(keys.remove(key), *args, **keywords)
    return usual.call_boxed(keys, *args, **keywords)


def _is_ours(boxed: torch.ScriptObject) -> bool:
    backend_of = compat.backend_of  # The error for a lost name must not be caught below.
    try:
        return bool(backend_of(dist.ProcessGroup.unbox(boxed), devices.CPU).name() == BACKEND)
    except RuntimeError:  # The group has no backend for the CPU.
        return False
