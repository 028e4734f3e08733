"""Starts the host back end, which is local and needs no process group."""

from .._base import _C, machine
from .._base.settings import Settings


def open_heap(heap: _C.Heap, endpoint: _C.Endpoint, settings: Settings) -> None:
    memory = machine.usable_memory()
    endpoint.open_heap(heap, settings.heap_options(memory), memory)
    # symmem.empty has a fast path in C, for a heap on which allocation is local.
    _C.set_local_cpu_heap(None if settings.strict else heap)


def heap_closed() -> None:
    _C.set_local_cpu_heap(None)
