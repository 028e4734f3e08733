"""Triton's kernels run in its interpreter, and its driver answers for the emulated GPU."""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from .._base import imports
from .._base.arguments import tensors_in
from .._runtime.context import context
from . import card, compat, deadlocks, patches, placement, streams
from .patches import Function

#: Each is called for every kernel that the program launches.
on_launch: list[Callable[[], None]] = []


class _Driver:
    """What ``triton.runtime.driver.active`` is. It answers questions, and launches nothing."""

    get_current_device = staticmethod(card.current)
    set_current_device = staticmethod(card.exchange)

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=_properties)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise patches.cannot(f"{name} of Triton's driver")

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        gpu = card.properties()
        return GPUTarget("cuda", gpu.major * 10 + gpu.minor, gpu.warp_size)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def get_current_stream(self, device: Any = None) -> int:
        return streams.current_stream(device).cuda_stream

    def get_active_torch_device(self) -> torch.device:
        return card.device_at(card.current())

    def get_device_interface(self) -> Any:
        return torch.cuda


def _properties(device: int) -> dict[str, int]:
    gpu = card.properties(device)
    return {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "multiprocessor_count": gpu.multi_processor_count,
        "warpSize": gpu.warp_size,
        "sm_clock_rate": gpu.clock_rate,
        "mem_clock_rate": gpu.memory_clock_rate,
        "mem_bus_width": gpu.memory_bus_width,
    }


def _launch(
    usual: Function, kernel: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
) -> Any:
    __tracebackhide__ = True
    for name, value in [*zip(kernel.arg_names, args, strict=False), *kwargs.items()]:
        for tensor in tensors_in([getattr(value, "base", value)]):
            if placement.is_on_host(tensor) and not placement.label_of(tensor).is_pinned:
                raise ValueError(
                    f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
                )
    for callback in on_launch:
        callback()
    with streams.on_the_current_gpu(), streams.explaining_timeouts():
        return usual(kernel, args, kwargs, *rest, **options)


def _with_a_deadline(usual: Function, programs: Any, grid: Any, timeout: Function) -> None:
    """Outside emulation, a kernel that touches no symmetric memory has none."""
    seconds = context.heaps.timeout()
    usual(programs, grid, lambda: seconds)


def _patch_triton() -> None:
    import triton
    import triton.testing

    triton.runtime.driver.set_active(_Driver())
    for name in [name for name in vars(triton.testing) if name.startswith("do_bench")]:
        what = f"triton.testing.{name}, which measures the time of a GPU"
        setattr(triton.testing, name, patches.refusal(what))
    imports.after_import(imports.TRITON_INTERPRETER, _patch_interpreter)


def _patch_interpreter() -> None:
    from ..triton._interpreter import launch, programs

    patches.wrap(launch, "launch", _launch, for_symmem=True)
    patches.wrap(programs.Programs, "__init__", _with_a_deadline, for_symmem=True)
    programs.Programs.watch_stall = deadlocks.Stall


def _patch_torchs_functions() -> None:
    """torch's functions for NVSHMEM are declarations of external code. symmem's can run."""
    from .. import triton as ours

    module = sys.modules[compat.NVSHMEM_FOR_TRITON]
    for name in list(vars(module)):
        if name in ours.__all__:
            setattr(module, name, getattr(ours, name))
        elif name.endswith("_extern_wrapper"):
            setattr(module, name, patches.refusal(f"{name}, which calls NVSHMEM's bitcode"))
    vars(module)["enable_triton"] = lambda lib_dir=None: {}


def install() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    imports.after_import("triton", _patch_triton)
    imports.after_import(compat.NVSHMEM_FOR_TRITON, _patch_torchs_functions)
