"""``use_mem_pool``, which can also make torch's own allocations symmetric."""

import contextlib
import threading
from collections.abc import Iterator

from .._api.pool import MemPool, using
from .._base import cuda
from .._base.settings import Settings
from .._base.units import parse_switch
from .._runtime.context import context


class _Thread(threading.local):
    captures_cpu = False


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
        if pool.device.type == "cpu" and capture != _thread.captures_cpu:
            _capture_cpu(wanted=capture)
            capturing.callback(_capture_cpu, wanted=not capture)
        elif pool.device.type == "cuda" and capture:
            capturing.enter_context(_capturing_cuda(pool))
        yield


def _capture_cpu(*, wanted: bool) -> None:
    from .bridge import loader

    loader.load().symmem_bridge_capture(wanted)
    _thread.captures_cpu = wanted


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
