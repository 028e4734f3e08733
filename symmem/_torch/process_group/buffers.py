"""The communication buffers that DDP and FSDP2 take from the backend, when they are told to."""

import collections
import contextlib
import weakref

import torch
import torch.distributed as dist

from ..._api import tensors
from ..._api.pool import MemPool, using
from ..._base import devices
from ..._base.settings import Settings
from ..._runtime.context import Service, context

# DDP asks for a size once or twice, and FSDP2 in every step. Only FSDP2's should be cached.
_REQUESTS_BEFORE_CACHING = 2


class BufferPools:
    """The pools from which one process group's DDP and FSDP2 buffers come."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._pools: dict[torch.device, MemPool] = {}
        self._requests: collections.Counter[tuple[int, torch.dtype]] = collections.Counter()
        context.service(_AllBufferPools).living.add(self)

    def are_possible(self, device: torch.device) -> bool:
        """Where allocation is collective, only a group of the whole world can allocate."""
        if self._ranks == dist.get_world_size():
            return True
        options = context.heaps.of(devices.CPU).options
        strict = options.collective if options else Settings().or_environment().strict
        return device.type == "cpu" and not strict

    def allocate(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        device = devices.for_allocating(device)
        self._requests[count, dtype] += 1
        with contextlib.ExitStack() as pooling:
            if self._requests[count, dtype] > _REQUESTS_BEFORE_CACHING:
                if device not in self._pools:
                    self._pools[device] = MemPool(device)
                pooling.enter_context(using(self._pools[device]))
            return tensors.allocate([count], dtype, device)

    def empty_cache(self) -> None:
        for pool in list(self._pools.values()):
            pool.empty_cache()


class _AllBufferPools(Service):
    def __init__(self) -> None:
        self.living: weakref.WeakSet[BufferPools] = weakref.WeakSet()

    def empty_caches(self) -> None:
        for buffers in list(self.living):
            buffers.empty_cache()
