"""The process's heaps, one for each device."""

import threading

import torch

from .._backends import host
from .._base import _C, compat, cuda, devices
from .._base.settings import DEFAULT_TIMEOUT, Settings
from .._bootstrap.topology import PeerMonitor

_DLPACK_CPU = 1


class Heaps:
    def __init__(self, peer_monitor: PeerMonitor) -> None:
        self._peer_monitor = peer_monitor
        self._lock = threading.RLock()
        self._by_device: dict[torch.device, _C.Heap] = {}

    def of(self, device: torch.device) -> _C.Heap:
        """Returns the device's heap, which may be closed."""
        with self._lock:
            if device not in self._by_device:
                compat.note_heap()
                kind = _DLPACK_CPU if device.type == "cpu" else cuda.DLPACK_DEVICE_TYPE
                self._by_device[device] = _C.Heap(str(device), kind, device.index or 0)
            return self._by_device[device]

    def matching(self, device: object = None) -> list[_C.Heap]:
        """Lists the heaps that ``device`` covers, in the same order on every rank."""
        asked = None if device is None else devices.parse(device)
        heaps = [heap for at, heap in self._by_device.copy().items() if devices.covers(asked, at)]
        return sorted(heaps, key=lambda heap: heap.device)

    def timeout(self) -> float:
        """Returns the shortest configured timeout, for a wait that concerns no particular heap."""
        if configured := [options.timeout for heap in self.matching() if (options := heap.options)]:
            return min(configured)
        return Settings().or_environment().timeout or DEFAULT_TIMEOUT

    def open_cpu(self, settings: Settings) -> _C.Heap:
        """Opens the CPU heap, or checks that it is open with these settings."""
        heap = self.of(devices.CPU)
        with self._lock:
            if heap.options is None:
                settings = settings.or_environment()
                host.open_heap(heap, self._peer_monitor.endpoint(), settings)
            else:
                settings.check_unchanged(heap)
        return heap

    def close(self, heap: _C.Heap, *, together: bool) -> None:
        """Pass ``together`` only if all ranks do: the back end may then make collective calls."""
        with self._lock:
            heap.close(together)
            if heap.device == "cpu":
                host.heap_closed()
