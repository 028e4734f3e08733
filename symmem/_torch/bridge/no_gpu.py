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

_ABOUT_CUDA = ("cuda", "nccl", "nvidia")


def _advising(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def call(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return usual(*arguments, **keywords)
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            text = str(error)
            if cuda.EMULATE not in text and any(word in text.lower() for word in _ABOUT_CUDA):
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
        setattr(owner, name, staticmethod(wrapper) if inspect.isclass(owner) else wrapper)
