"""Takes over Triton's interpreter, for every kernel of the process from now on."""

import functools
from typing import Any

import torch
import triton

from .. import _rules
from . import (
    atomics,
    attempts,
    bases,
    callees,
    comparisons,
    compat,
    elements,
    halves,
    launch,
    needs,
    numbers,
    polls,
    ptx,
    regions,
    spinning,
)
from .compat import Method


@functools.cache
@compat.naming_the_version()
def install() -> None:
    # The rewrite that is installed last sees a kernel's source first.
    compat.override_source(ptx.branches.rewrite, ptx.branches.GLOBALS)
    compat.override_source(callees.rewrite, callees.GLOBALS)
    numbers.install()
    atomics.install()
    ptx.install()
    compat.override_source(polls.rewrite, polls.GLOBALS)
    compat.override_source(comparisons.rewrite, needs.GLOBALS)
    compat.override_source(spinning.MarkLoops().visit, spinning.GLOBALS)
    compat.override_source(attempts.rewrite, attempts.GLOBALS)
    compat.rewrite_before_calls()
    compat.override_memory(elements.masked_load, elements.store)
    compat.override_builder(bases.OVERRIDES)
    compat.override_builder(halves.OVERRIDES)
    compat.override_launch(_run, _benchmark)
    if triton.knobs.runtime.interpret:  # torch imports the interpreter in programs for GPUs too.
        regions.record_mappings()


def _is_on_the_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    tensors = _rules.tensors_in([*args, *kwargs.values()])
    return all(each.is_cpu and each.layout is torch.strided for each in tensors)


def _run(usual: Method, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """Triton's own launch is left with the kernels whose tensors it must copy from a device."""
    if warmup or not _is_on_the_cpu(args, kwargs):
        return usual(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    return launch.launch(kernel, args, kwargs, grid, has_nvshmem=False)


def _benchmark(usual: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Timing needs a GPU. With equal times, every rank takes the first configuration."""
    return [0.0, 0.0, 0.0] if _is_on_the_cpu(args, kwargs) else usual(tuner, *args, **kwargs)
