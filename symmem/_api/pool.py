"""``MemPool``, which is the only part of symmem that caches blocks."""

import contextlib
from collections.abc import Iterator

import torch

from .._base import _C, devices
from .._base.devices import DeviceLike
from .._runtime.accounting import NO_SITE
from .._runtime.context import context


class MemPool:
    """Keeps the blocks of its released tensors, and hands them out again as new allocations.

    Dropping the pool empties its cache; its live tensors stay valid.
    """

    __module__ = "symmem"

    def __init__(self, device: DeviceLike = None) -> None:
        self._device = devices.for_allocating(device)
        self._native = _C.MemPool(context.heaps.of(self._device))
        self._site = _C.find_site() or NO_SITE
        #: Once this pool has captured CUDA tensors, this holds torch's pools for their segments.
        self._of_torch: object | None = None
        context.pools[self._native.id] = self

    def __repr__(self) -> str:
        return f"<symmem.MemPool on {self._device} from {self._site}>"

    @property
    def device(self) -> torch.device:
        return self._device

    def empty_cache(self) -> None:
        """Gives up the cached blocks, and those that still wait for a peer. Local, like release."""
        self._of_torch = None
        self._native.empty_cache()


@contextlib.contextmanager
def using(pool: MemPool) -> Iterator[None]:
    """Within the context, this thread's symmetric allocations on its device come from ``pool``."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"pool must be a symmem.MemPool, not {type(pool).__name__}")
    _C.enter_pool(pool._native)
    try:
        yield
    finally:
        _C.leave_pool(pool._native)
