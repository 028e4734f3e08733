"""Where each CPU allocation's counterparts are mapped, for kernels, which have only addresses.

The heap forgets a rendezvous with its allocation. These records keep nothing alive and last a
little longer, so that an address which has gone stale can be named. Making one costs nearly as
much as the rendezvous, so none is made until a process starts to interpret kernels.
"""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from .._base import _C
from .._base.errors import StaleHandleError

_RELEASED_REMEMBERED = 256


@dataclass(eq=False, slots=True)
class Mapping:
    """One allocation's rendezvous in one group. It has the handle's addresses, even once stale."""

    handle: _C.Handle
    buffers: list[int]
    pads: list[int]
    #: The addresses of those two arrays.
    buffer_ptrs_dev: int
    signal_pad_ptrs_dev: int


class Mappings:
    #: This belongs to the class, so that it lasts into a forked child, which has a new context.
    is_on: ClassVar[bool] = False

    def __init__(self) -> None:
        #: The keys are the addresses of the arrays, which a later rendezvous may reuse.
        self._by_array: dict[int, Mapping] = {}
        self._all: list[Mapping] = []
        self._prune_at = 2 * _RELEASED_REMEMBERED
        self._lock = threading.RLock()

    def turn_on(self, heaps: Iterable[_C.Heap]) -> None:
        """Records the rendezvous of the active allocations. The context adds all later ones."""
        with self._lock:
            if Mappings.is_on:
                return
            Mappings.is_on = True
            for each in [each for heap in heaps for each in heap.snapshot()]:
                for handle in _C.handles_at(each.address):
                    self.add(handle)

    def add(self, handle: _C.Handle) -> None:
        if handle.device == "cpu":
            with self._lock, contextlib.suppress(StaleHandleError):  # Another thread released it.
                self._record(handle)

    def _record(self, handle: _C.Handle) -> None:
        array = handle.buffers_on_device
        if (known := self._by_array.get(array)) and known.handle.id == handle.id:
            return
        mapping = Mapping(handle, handle.buffers, handle.pads, array, handle.pads_on_device)
        self._all.append(mapping)
        self._by_array[array] = self._by_array[mapping.signal_pad_ptrs_dev] = mapping
        if len(self._all) >= self._prune_at:
            self._forget_old_ones()

    def _forget_old_ones(self) -> None:
        released = [each for each in self._all if not each.handle.is_valid]
        old = set(released[:-_RELEASED_REMEMBERED])
        self._all = [each for each in self._all if each not in old]
        self._by_array = {array: each for array, each in self._by_array.items() if each not in old}
        self._prune_at = 2 * max(len(self._all), _RELEASED_REMEMBERED)

    def with_array_at(self, address: int) -> Mapping | None:
        return self._by_array.get(address)

    def newest_first(self) -> list[Mapping]:
        return self._all[::-1]
