"""What ``torch.cuda`` says of its memory, and the pool from which symmetric tensors come."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._api.pool import MemPool as SymmetricPool
from .._base import machine
from .._torch.capture import use_mem_pool
from . import card, compat, patches
from .placement import usage


class SymmetricAllocator:
    """What ``get_mempool_allocator`` returns. A pool that is given it is symmetric."""


class MemPool:
    """``torch.cuda.MemPool``. An ordinary one changes nothing that a program can see."""

    _ids = itertools.count(1)

    def __init__(
        self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if not (allocator is None or isinstance(allocator, SymmetricAllocator)):
            raise patches.cannot("a pool with a compiled allocator")
        self.id = 0, next(self._ids)
        self.allocator = allocator
        self.symmetric = None if allocator is None else SymmetricPool("cpu")
        self.users = 0

    def use_count(self) -> int:
        return 1 + self.users

    snapshot = patches.refusal("MemPool.snapshot")


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The open contexts of ``use_mem_pool``, innermost last, with their GPUs.
        self.pools: list[tuple[int, MemPool]] = []


_thread = _Thread()


@contextlib.contextmanager
def _use_mem_pool(pool: MemPool, device: object = None) -> Iterator[None]:
    entry = card.gpu(device), pool
    _thread.pools.append(entry)
    pool.users += 1
    try:
        yield
    finally:
        pool.users -= 1
        _thread.pools.remove(entry)


def in_current_pool(index: int, run: Callable[[], Any]) -> Any:
    """Runs an operator on a GPU. What it allocates is symmetric if that GPU's pool is."""
    __tracebackhide__ = True
    pool = next((pool for gpu, pool in reversed(_thread.pools) if gpu == index), None)
    if pool is None or pool.symmetric is None:
        return run()
    with use_mem_pool(pool.symmetric, capture=True):
        return run()


def _stats(device: object = None) -> dict[str, Any]:
    """Nothing is cached, so all four counts are the bytes of the live tensors."""
    used = usage[card.gpu(device)]
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    counts = {kind: {"all": {"current": used.current, "peak": used.peak}} for kind in kinds}
    return counts | {"num_alloc_retries": 0, "num_ooms": 0}


def _reset_peak(device: object = None) -> None:
    used = usage[card.gpu(device)]
    used.peak = used.current


def _free_and_total(device: object = None) -> tuple[int, int]:
    total = card.properties(device).total_memory
    unused = max(total - usage[card.gpu(device)].current, 0)
    return min(unused, machine.available_memory() // len(card.GPUS)), total


def _nothing_is_cached() -> None:
    pass


def install() -> None:
    compat.replace("blas_workspaces", _nothing_is_cached)
    patches.export(
        torch.cuda,
        MemPool=MemPool,
        use_mem_pool=_use_mem_pool,
        memory_stats_as_nested_dict=_stats,
        reset_peak_memory_stats=_reset_peak,
        mem_get_info=_free_and_total,
        empty_cache=_nothing_is_cached,
        ipc_collect=_nothing_is_cached,
        get_allocator_backend=lambda: "native",
    )
    patches.export(
        torch.accelerator,
        memory_stats=torch.cuda.memory_stats,
        reset_peak_memory_stats=_reset_peak,
        get_memory_info=_free_and_total,
        empty_cache=_nothing_is_cached,
        empty_host_cache=_nothing_is_cached,
    )
