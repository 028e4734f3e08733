"""``use_mem_pool``, which can also make torch's own allocations symmetric."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._api.pool import MemPool, using
from .._base import _C, compat
from .._base.units import parse_switch
from .._runtime.context import context
from . import cuda_capture


class _ThreadCapture(threading.local):
    def __init__(self) -> None:
        #: For each open context of a CPU pool, innermost last: whether it captures.
        self.contexts: dict[object, bool] = {}
        self.capturing = False

    def follow_innermost(self) -> None:
        innermost = next(reversed(self.contexts.values()), False)
        if innermost != self.capturing:
            self.capturing = innermost
            _bridge().symmem_bridge_capture(innermost)


_thread = _ThreadCapture()


def _bridge() -> Any:
    from .bridge import loader

    return loader.load()


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, *, capture: bool = False) -> Iterator[None]:
    """Within the context, this thread's symmem factories use ``pool`` on its device.

    With ``capture``, so does torch: the tensors that it allocates on this thread and that device
    are symmetric. That needs the library that ``install`` does. On CUDA, and with ``strict``,
    each allocation that torch then makes is collective over the world.

    Where contexts nest, the innermost decides on the CPU, but does not suspend a capture on CUDA.
    There, only this thread may rendezvous a captured tensor while the context is open. torch 2.11
    aborts if the context lies inside ``torch.cuda.use_mem_pool``.
    """
    capture = parse_switch(capture, "capture")
    with using(pool), contextlib.ExitStack() as capturing:
        if capture:
            capturing.enter_context(_serving_torch(pool))
        if pool.device.type == "cpu":
            capturing.enter_context(_on_cpu(capture=capture))
        elif capture:
            capturing.enter_context(cuda_capture.capturing(pool))
        yield


@contextlib.contextmanager
def _serving_torch(pool: MemPool) -> Iterator[None]:
    """Does now whatever needs Python, since torch may hold a lock when it asks for memory."""
    follow_sites, thread = _bridge().symmem_bridge_follow_sites, threading.current_thread()
    _C.bridge.capture_from(*context.prepare_to_allocate(pool.device))
    follow_sites(True)
    try:
        yield
    finally:
        if threading.current_thread() is thread:
            follow_sites(False)


@contextlib.contextmanager
def _on_cpu(*, capture: bool) -> Iterator[None]:
    """Sets whether this thread captures. Generators end contexts in any order, on any thread."""
    contexts, key = _thread.contexts, object()
    if capture:
        _capture_storages()
    contexts[key] = capture
    try:
        _thread.follow_innermost()
        yield
    finally:
        del contexts[key]
        _thread.follow_innermost()


@functools.cache
def _capture_storages() -> None:
    """Captures ``UntypedStorage(n)``, which deep copies use, and which skips torch's allocator."""
    usual = torch.UntypedStorage.__new__

    def new(cls: type[torch.UntypedStorage], *given: Any, **named: Any) -> torch.UntypedStorage:
        storage = usual(cls, *given, **named)
        captured = _thread.capturing and cls is torch.UntypedStorage and "allocator" not in named
        if not (captured and storage.device.type == "cpu" and storage.nbytes()):
            return storage
        with compat.without_torch_function(), compat.without_torch_dispatch():
            made = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
            has_contents = not isinstance(given[0] if given else named.get("size"), int)
            return made.copy_(storage) if has_contents else made

    compat.hide_from_compiler(new)
    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment]
