"""Where each CPU allocation's counterparts are mapped, for kernels, which have only addresses.

The heap forgets a rendezvous with its allocation. These records keep nothing alive and last a
little longer, so that an address which has gone stale can be named.
"""

from dataclasses import dataclass

from .._base import _C

_RELEASED_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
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
        self._by_rendezvous: dict[tuple[int, int], Mapping] = {}
        self._prune_at = 2 * _RELEASED_REMEMBERED

    def add(self, handle: _C.Handle) -> None:
        key = handle.id, handle.buffers_on_device
        if key in self._by_rendezvous:
            return
        self._by_rendezvous[key] = Mapping(
            handle, handle.buffers, handle.pads, key[1], handle.pads_on_device
        )
        if len(self._by_rendezvous) >= self._prune_at:
            self._forget_old_ones()

    def _forget_old_ones(self) -> None:
        known = self._by_rendezvous.copy()  # Another thread may be adding one.
        released = [key for key, each in known.items() if not each.handle.is_valid]
        for key in released[:-_RELEASED_REMEMBERED]:
            self._by_rendezvous.pop(key, None)
        self._prune_at = 2 * max(len(self._by_rendezvous), _RELEASED_REMEMBERED)

    def newest_first(self) -> list[Mapping]:
        return list(self._by_rendezvous.values())[::-1]
