"""Keeps torch's CUDA allocator from reusing a captured block that peers can reach.

torch asks symmem only for new segments. It gives a dropped tensor's segment to its next tensor by
itself, with no vote and no fence. That is harmless until a rendezvous makes sharers. So a torch
pool is *retired* at the first rendezvous of one of its segments: nothing is allocated from it
again. Once its tensors are gone, its segments go back to symmem, which reclaims them as any others.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .._api.pool import MemPool
from .._base import _C, cuda
from .._base.errors import SymmemError
from .._bootstrap import consensus
from .._runtime.context import Service, context


class _TorchPools:
    """The ``torch.cuda.MemPool`` objects that hold one symmem pool's segments."""

    def __init__(self, device: torch.device, capture: "_CudaCapture") -> None:
        self.device = device
        #: The pool that allocates. It is ``None`` at first, and after a pool has been retired.
        self.current: Any = None
        self.retired: list[Any] = []
        self._capture = capture

    def __del__(self) -> None:
        self._capture.discard([self.current, *self.retired])

    def allocating(self) -> Any:
        from .bridge import loader

        if self.current is None:
            functions = "symmem_bridge_cuda_allocate", "symmem_bridge_cuda_free"
            self.current = cuda.new_pool(loader.path(), *functions, self.device)
        return self.current

    def may_reuse(self, address: int) -> bool:
        return self.current is not None and any(
            0 <= address - segment["address"] < segment["total_size"]
            for segment in _segments(self.current)
        )

    def drop_unused(self) -> None:
        self.retired = [
            pool for pool in self.retired if any(each["active_size"] for each in _segments(pool))
        ]


def _segments(pool: Any) -> list[dict[str, int]]:
    return list(pool.snapshot(include_traces=False))


@dataclass(eq=False)
class _OpenContext:
    pools: _TorchPools
    thread: int = field(default_factory=threading.get_ident)
    #: While this stack is open, torch sends the thread's allocations to the current pool.
    routing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def route(self) -> None:
        self.routing.enter_context(cuda.use_pool(self.pools.allocating(), self.pools.device))


class _CudaCapture(Service):
    """Keeps torch's pools until none is in use, since torch 2.11 aborts if one goes earlier."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._all: weakref.WeakSet[_TorchPools] = weakref.WeakSet()
        #: The open contexts of all threads, outermost first.
        self._open: list[_OpenContext] = []
        self._discarded: list[object] = []
        #: Whether queued work may still use a block's earlier tenant, of which symmem never heard.
        self._must_drain = False

    def discard(self, pools: list[object]) -> None:
        with self._lock:
            self._must_drain = True
            if self._open:
                self._discarded += pools

    def _destroy_unused(self) -> None:
        self._discarded.clear()
        for pools in list(self._all):
            pools.drop_unused()

    @contextlib.contextmanager
    def capturing(self, pool: MemPool) -> Iterator[None]:
        with self._lock:
            if not isinstance(pools := pool._of_torch, _TorchPools):
                pools = pool._of_torch = _TorchPools(pool.device, self)
                self._all.add(pools)
            if not self._open:
                self._destroy_unused()
            opened = _OpenContext(pools)
            opened.route()
            self._open.append(opened)
        try:
            yield
        finally:
            with self._lock:
                opened.routing.close()
                self._open.remove(opened)
                if not self._open:
                    self._discarded.clear()

    def before_sharing(self, address: int, group: _C.Group) -> None:
        gpu = context.nvshmem.running
        assert gpu is not None
        try:
            with self._lock:
                for pools in [each for each in self._all if each.may_reuse(address)]:
                    self._retire(pools)
            if self._must_drain:
                gpu.session.drain(gpu.timeout)
                self._must_drain = False
        except SymmemError as error:
            consensus.refuse(group, "rendezvous", error, gpu.timeout)

    def _retire(self, pools: _TorchPools) -> None:
        own = [each for each in self._open if each.thread == threading.get_ident()]
        if any(each.pools is pools and each not in own for each in self._open):
            raise SymmemError(
                "another thread is still capturing with this tensor's MemPool; call rendezvous on "
                "that thread, or after its use_mem_pool context"
            )
        # All of this thread's contexts are closed and opened again, so the innermost still decides.
        for each in reversed(own):
            each.routing.close()
        if len(own) == len(self._open):
            self._destroy_unused()
        pools.retired.append(pools.current)
        pools.current = None
        self._must_drain = True
        for each in own:
            each.route()


def capturing(pool: MemPool) -> contextlib.AbstractContextManager[None]:
    """Within the context, torch takes this thread's CUDA tensors from ``pool``."""
    return context.service(_CudaCapture).capturing(pool)
