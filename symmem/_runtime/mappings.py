"""Where each CPU allocation's counterparts are mapped, for kernels, which have only addresses.

The heap forgets a rendezvous with its allocation. These records keep nothing alive and last a
little longer, so that an address which has gone stale can be named. Making one costs nearly as
much as the rendezvous, so until Triton's interpreter is loaded only the handle is kept.
"""

import contextlib
import sys
import threading
from dataclasses import dataclass

from .._base import _C, imports
from .._base.errors import StaleHandleError

_RELEASED_REMEMBERED = 256
_FIRST_SWEEP = 64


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
    def __init__(self) -> None:
        #: The keys are the addresses of the arrays, which a later rendezvous may reuse.
        self._by_array: dict[int, Mapping] = {}
        self._all: list[Mapping] = []
        self._prune_at = 2 * _RELEASED_REMEMBERED
        self._unrecorded: dict[tuple[int, int], _C.Handle] = {}
        self._sweep_at = _FIRST_SWEEP
        self._lock = threading.RLock()

    def add(self, handle: _C.Handle, group: _C.Group) -> None:
        self._unrecorded[handle.id, id(group)] = handle
        if imports.TRITON_INTERPRETER in sys.modules:
            self._catch_up()
        elif len(self._unrecorded) >= self._sweep_at:
            for key, each in self._unrecorded.copy().items():
                if not each.is_valid:
                    self._unrecorded.pop(key, None)
            self._sweep_at = 2 * len(self._unrecorded) + _FIRST_SWEEP

    def _catch_up(self) -> None:
        with self._lock:
            while self._unrecorded:
                with contextlib.suppress(KeyError, StaleHandleError):  # Another thread came first.
                    _, handle = self._unrecorded.popitem()
                    if handle.device == "cpu":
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
        self._catch_up()
        return self._by_array.get(address)

    def newest_first(self) -> list[Mapping]:
        self._catch_up()
        return self._all[::-1]
