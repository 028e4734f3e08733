"""Replaces the methods of torch's ``_SymmetricMemory`` that an allocator cannot override."""

import functools
import threading
from typing import Any

import torch

from ..._api.handle import Handle
from ..._base import _C, compat
from ..._runtime.context import Service, context


@functools.cache
def replace() -> None:
    for name in ("get_buffer", "get_remote_tensor", "get_signal_pad"):
        _give_symmems_view(name)
    _allocate_persistently_in_turn()


class _PersistentAllocations(Service):
    def __init__(self) -> None:
        self.lock = threading.RLock()


def _allocate_persistently_in_turn() -> None:
    """torch holds a lock while it serves an ``alloc_id``, and waits for it with the GIL held. The
    thread that has that lock needs the GIL to allocate. So threads wait here, where they drop it.
    """
    usual = compat.SymmetricMemory.empty_strided_p2p

    @functools.wraps(usual)
    def empty_strided_p2p(*given: Any, **named: Any) -> Any:
        if named.get("alloc_id", given[5] if len(given) > 5 else None) is None:
            return usual(*given, **named)
        with context.service(_PersistentAllocations).lock:
            return usual(*given, **named)

    compat.keep_out_of_graphs("symmetric tensors stay where they are allocated", empty_strided_p2p)
    compat.SymmetricMemory.empty_strided_p2p = staticmethod(empty_strided_p2p)


def _give_symmems_view(name: str) -> None:
    """Replaces a method whose views torch makes from a bare pointer, unowned and half checked."""
    usual = getattr(compat.SymmetricMemory, name)

    def view(self: Any, *given: Any, **named: Any) -> torch.Tensor:
        own = self.buffer_ptrs[self.rank]
        native = _C.bridge.handle_behind(own, self.buffer_ptrs_dev, self.offset)
        if native is None:  # torch's own allocator still serves that device.
            return usual(self, *given, **named)  # type: ignore[no-any-return]
        if name == "get_signal_pad":
            _ = self.signal_pad_ptrs  # It raises if the pad is smaller than torch now believes.
        return getattr(Handle(native), name)(*given, **named)  # type: ignore[no-any-return]

    view.__name__, view.__doc__ = name, usual.__doc__
    compat.keep_out_of_graphs("a handle's views reach memory that a compiler cannot see", view)
    setattr(compat.SymmetricMemory, name, view)
