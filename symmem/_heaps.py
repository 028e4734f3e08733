"""The process's heaps, one for each device, and the node that its host back end stands on."""

import os
import threading

import torch

from . import _C, _devices, _machine
from ._cuda import platform
from ._errors import InvalidArgumentError
from ._settings import DEFAULT_TIMEOUT, Settings

_DLPACK_CPU = 1

_lock = threading.RLock()
_heaps: dict[torch.device, _C.Heap] = {}
_node: _C.Endpoint | None = None


def node() -> _C.Endpoint:
    global _node
    with _lock:
        if _node is None:
            _node = _C.Endpoint()
        return _node


def of(device: torch.device) -> _C.Heap:
    """The device's heap, which may be closed."""
    with _lock:
        if device not in _heaps:
            kind = _DLPACK_CPU if device.type == "cpu" else platform.DLPACK_DEVICE_TYPE
            _heaps[device] = _C.Heap(str(device), kind, device.index or 0)
        return _heaps[device]


def matching(device: object) -> list[_C.Heap]:
    """The heaps that a question about ``device`` covers, in the same order on every rank."""
    asked = None if device is None else _devices.parse(device)
    heaps = [heap for known, heap in _heaps.copy().items() if _devices.covers(asked, known)]
    return sorted(heaps, key=lambda heap: heap.device)


def open_cpu(settings: Settings) -> _C.Heap:
    """Opens the CPU heap, or checks that it is open with these settings."""
    heap = of(_devices.CPU)
    with _lock:
        if heap.options is None:
            settings = settings.or_environment()
            memory = _machine.usable_memory()
            limit = min(settings.heap_limit or memory, _C.MAX_BYTES)
            options = _C.HeapOptions(
                limit, settings.timeout or DEFAULT_TIMEOUT, bool(settings.strict)
            )
            node().open_heap(heap, options, memory)
            _C.set_local_cpu_heap(None if settings.strict else heap)
        else:
            check_unchanged(heap, heap.options, settings)
    return heap


def check_unchanged(heap: _C.Heap, options: _C.HeapOptions, settings: Settings) -> None:
    for name, asked, current in [
        (
            "heap_limit",
            settings.heap_limit and min(settings.heap_limit, _C.MAX_BYTES),
            options.limit,
        ),
        ("timeout", settings.timeout, options.timeout),
        ("strict", settings.strict, options.collective),
    ]:
        if asked is not None and asked != current:
            raise InvalidArgumentError(
                f"{name} is {asked}, but symmem is already running on {heap.device} with "
                f"{name}={current}; call init() before the first use, or finalize() first"
            )


def timeout() -> float:
    """For a wait that concerns no heap in particular: the shortest that is configured."""
    configured = [options.timeout for heap in matching(None) if (options := heap.options)]
    return min(configured) if configured else Settings().or_environment().timeout or DEFAULT_TIMEOUT


def close(heap: _C.Heap, *, together: bool) -> None:
    with _lock:
        heap.close(together)
        if heap.device == "cpu":
            _C.set_local_cpu_heap(None)


def drop_node() -> None:
    global _node
    _node = None


def _start_afresh() -> None:
    """A forked child gets heaps of its own; the inherited ones ignore it."""
    global _lock
    _lock = threading.RLock()
    _heaps.clear()
    _C.set_local_cpu_heap(None)
    drop_node()


os.register_at_fork(after_in_child=_start_afresh)
