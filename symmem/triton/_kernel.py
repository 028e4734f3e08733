"""``requires_nvshmem``, and the launch of a kernel on a GPU."""

import functools
from typing import Any

import torch
import triton

from .._api import tracing
from .._backends.nvshmem import device_library
from .._base import _C, compat
from .._base.errors import InvalidArgumentError, SymmemError
from .._runtime.context import context
from . import _rules

if _rules.INTERPRETED:
    from ._interpreter import launch as interpreter

#: A module has this global only if its kernel calls NVSHMEM.
_STATE = b"nvshmemi_device_state_d"


def requires_nvshmem(jit_func: Any) -> "Kernel":
    """Goes directly above ``@triton.jit``, on a kernel that uses this module's functions."""
    kind = type(jit_func).__name__
    if kind not in ("JITFunction", "InterpretedFunction"):
        raise TypeError(f"requires_nvshmem goes directly above @triton.jit, but was given a {kind}")
    if (kind == "InterpretedFunction") != _rules.INTERPRETED:
        raise SymmemError(
            "TRITON_INTERPRET has changed since symmem.triton was imported; set it before "
            "importing Triton"
        )
    return Kernel(jit_func)


class Kernel(triton.KernelInterface):
    """Stands for the ``triton.jit`` function in ``fn``, also under ``triton.autotune``."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn

    def __getattr__(self, name: str) -> Any:
        if name == "fn":  # It is missing while the kernel is being copied.
            raise AttributeError(name)
        return getattr(self.fn, name)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _C.is_plain():
            tracing.refuse_tracing("a kernel that calls NVSHMEM")
        if kwargs.get("num_ctas", 1) != 1:
            raise InvalidArgumentError(
                "num_ctas must be 1, or each of a program's blocks would make its calls to NVSHMEM"
            )
        if _rules.INTERPRETED:
            if not warmup:
                interpreter.launch(self.fn, args, kwargs, grid, has_nvshmem=True)
            return None
        tensors = list(_rules.tensors_in([*args, *kwargs.values()]))
        compiled = _launch(self.fn, args, kwargs, grid, tensors, warmup=warmup)
        context.note_use(*tensors)
        return compiled


_extern_libs = functools.cache(device_library.extern_libs)


def _launch(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    grid: Any,
    tensors: list[torch.Tensor],
    *,
    warmup: bool,
) -> Any:
    if (gpu := context.nvshmem.running) is None:
        raise SymmemError(
            "symmem is not running on CUDA, so this kernel has no NVSHMEM to call. Allocate its "
            'tensors with symmem.empty(..., device="cuda"); or, to run it on the CPU, set '
            "TRITON_INTERPRET=1 before importing Triton"
        )
    gpu.check_device(torch.device("cuda"))
    gpu.check_world()
    ours = _extern_libs(gpu.capability, gpu.without_atomics)
    kwargs["extern_libs"] = ours | dict(kwargs.get("extern_libs") or {})
    # NVSHMEM must see the module between its loading and its first launch.
    compiled = fn.run(*args, grid=grid, warmup=True, **kwargs)
    if compiled is None:  # One of Triton's hooks has declined it.
        return None
    compiled.run  # noqa: B018 - This property loads the module.
    linked = context.nvshmem.linked
    if compiled.module in linked or _STATE in compiled.asm["cubin"]:
        linked[compiled.module] = compiled
        _C.nvshmem.before_kernel(compiled.module, [each.data_ptr() for each in tensors])
    return compiled if warmup else fn.run(*args, grid=grid, warmup=False, **kwargs)


compat.keep_out_of_graphs(tracing.ORDERS_ACCESSES, Kernel.run)
