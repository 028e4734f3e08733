"""After ``install()`` on a machine with no GPU, torch's errors about CUDA say what would work.

The wrappers change nothing but the text of an error that is raised anyway.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._base import compat, cuda

#: torch's errors about a missing GPU have these words, and those about a bad argument do not.
_ABOUT_CUDA = ("CUDA", "NCCL", "NVIDIA", "_cuda_", "device type cuda")


def _advising(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def call(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return usual(*arguments, **keywords)
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            text = str(error)
            is_about_cuda = any(word in text for word in _ABOUT_CUDA)
            if is_about_cuda and error.args == (text,) and cuda.EMULATE not in text:
                error.args = (f"{text.rstrip('. ')}. {cuda.EMULATE}",)
            raise

    return call


@functools.cache
def point_to_emulation() -> None:
    for owner, name in (
        compat.place_of("start_cuda"),
        (torch.cuda, "set_device"),
        (dist, "init_process_group"),
        (compat.SymmetricMemory, "get_mempool_allocator"),
    ):
        wrapper = _advising(getattr(owner, name))
        if inspect.ismodule(owner):  # pickle finds a function through its module.
            wrapper.__module__ = owner.__name__
        setattr(owner, name, staticmethod(wrapper) if inspect.isclass(owner) else wrapper)
