"""Multicast addresses for CPU handles, on which interpreted ``multimem`` instructions work.

No memory is behind such an address. It is reserved and inaccessible, so nothing else can have it,
and it only names the same byte of every rank's buffer.
"""

import mmap
import threading
from dataclasses import dataclass

import numpy as np

from .._base import _C
from .._base.errors import InvalidArgumentError
from .context import Service, context

#: This much is reserved on either side too, so that an overrun is blamed on the right tensor.
_MARGIN = 64 << 20
_NO_ACCESS = 0


@dataclass(frozen=True)
class Multicast:
    """The addresses that stand for one allocation's buffers in one group."""

    handle: _C.Handle
    start: int
    reservation: mmap.mmap

    def reserves(self, address: int) -> bool:
        return 0 <= address - (self.start - _MARGIN) < len(self.reservation)


class _Multicasts(Service):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        #: The dictionary is replaced rather than changed, so that any thread can read it.
        self.by_rendezvous: dict[tuple[int, int], Multicast] = {}

    def finalize(self) -> None:
        self.by_rendezvous = {}


def address_of(handle: _C.Handle) -> int:
    """The multicast address of the allocation's first byte. The call is local.

    All handles of one allocation and group get the same one, which does not keep it alive.
    """
    if handle.device != "cpu":
        raise InvalidArgumentError(f"a handle on {handle.device} has its own multicast_ptr")
    state, key = context.service(_Multicasts), (handle.id, handle.buffers_on_device)
    with state.lock:
        if key not in state.by_rendezvous:
            nbytes = handle.buffer_size + 2 * _MARGIN
            reservation = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE, prot=_NO_ACCESS)
            start = np.frombuffer(reservation, np.uint8).ctypes.data + _MARGIN
            valid = {at: each for at, each in state.by_rendezvous.items() if each.handle.is_valid}
            state.by_rendezvous = {**valid, key: Multicast(handle, start, reservation)}
        return state.by_rendezvous[key].start


def find(address: int) -> Multicast | None:
    """The multicast that the address is in or near. Its allocation may have been released."""
    known = context.service(_Multicasts).by_rendezvous.values()
    return next((each for each in known if each.reserves(address)), None)
