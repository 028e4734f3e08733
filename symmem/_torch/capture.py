"""``use_mem_pool``, which can also make torch's own allocations symmetric."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .._api.pool import MemPool, using
from .._base import cuda
from .._base.settings import Settings
from .._base.units import parse_switch
from .._runtime.context import context


class _Thread(threading.local):
    def __init__(self) -> None:
        #: For each open context of a CPU pool, innermost last: the bridge's switch if it captures.
        self.contexts: dict[object, Callable[[bool], object] | None] = {}


_thread = _Thread()


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, *, capture: bool = False) -> Iterator[None]:
    """Within the context, this thread's symmem factories use ``pool`` on its device.

    With ``capture``, so does torch: the tensors that it allocates on this thread and that device
    are symmetric. That needs the library that ``install`` does. On CUDA, and with ``strict``,
    each allocation that torch then makes is collective over the world.
    """
    capture = parse_switch(capture, "capture")
    with using(pool), contextlib.ExitStack() as capturing:
        if pool.device.type == "cpu":
            capturing.enter_context(_on_cpu(capture=capture))
        elif capture:
            capturing.enter_context(_capturing_cuda(pool))
        yield


@contextlib.contextmanager
def _on_cpu(*, capture: bool) -> Iterator[None]:
    """Generators can end their contexts in any order."""
    contexts, key, switch = _thread.contexts, object(), None
    if capture:
        from .bridge import loader

        switch = loader.load().symmem_bridge_capture

    def follow_innermost() -> None:
        if flip := switch or next(filter(None, contexts.values()), None):
            flip(any(list(contexts.values())[-1:]))

    contexts[key] = switch
    try:
        follow_innermost()
        yield
    finally:
        del contexts[key]
        if contexts is _thread.contexts:
            follow_innermost()


def _capturing_cuda(pool: MemPool) -> contextlib.AbstractContextManager[None]:
    from .bridge import loader

    loader.load()
    # Now, since torch's allocator holds its lock while it asks for memory.
    context.open_heap(pool.device, Settings())
    if pool._of_torch is None:
        pool._of_torch = cuda.new_pool(
            loader.path(), "symmem_bridge_cuda_allocate", "symmem_bridge_cuda_free", pool.device
        )
    return cuda.use_pool(pool._of_torch, pool.device)
