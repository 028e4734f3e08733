"""The stretches of memory to which a kernel's pointers are bound, and which one has an address."""

import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..._base import _C, devices
from ..._base.errors import InvalidArgumentError, StaleHandleError
from ..._runtime import multicast
from ..._runtime.context import context
from ..._runtime.mappings import Mapping

_POINTER_SIZE = 8
_libc = ctypes.CDLL(None)


def here() -> str:
    """The line of the kernel that is running."""
    return _C.find_site() or "an unknown line"


def invalid(call: str, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{call} at {here()} {what}")


@dataclass(frozen=True)
class Region:
    """A counterpart's data or signal pad, an array of pointers to those, or a storage."""

    start: int
    nbytes: int
    #: Words such as "the tensor allocated at train.py:12".
    name: str
    #: This returns something that keeps the memory valid, or ``None`` if it has been released.
    hold: Callable[[], object] = lambda: None
    is_symmetric: bool = False
    #: The handle, if the allocation has had its rendezvous in the world.
    handle: _C.Handle | None = None
    #: A handle in any group, if it has had a rendezvous at all.
    sharing: _C.Handle | None = None
    is_pad: bool = False
    #: The world's rank whose copy this is, if it was reached as a peer's. One that was given to
    #: ``ptr`` need not exist.
    pe: int | None = None
    is_released: bool = False
    #: If no memory is here, but only names for the buffers of a group, this is their handle.
    multicast: _C.Handle | None = None

    @property
    def full_name(self) -> str:
        return self.name if self.pe is None else f"{self.name} on rank {self.pe}"

    def check_active(self, call: str) -> None:
        if self.is_released:
            raise StaleHandleError(
                f"{call} at {here()} touches {self.name}, which has been released; an address "
                "does not keep it alive, so keep the tensor"
            )
        if self.multicast:
            raise invalid(call, f"touches {self.name}, which only multimem instructions can use")

    def check(self, call: str, first: int, end: int) -> None:
        """Raises unless the bytes from ``first`` to ``end`` are inside the region."""
        self.check_active(call)
        if self.handle and self.pe is not None:
            self.check_rank(call, self.pe)
        if first < 0 or end > self.nbytes:
            raise invalid(
                call,
                f"reaches bytes {first} to {end} of {self.full_name}, which has {self.nbytes}",
            )

    def check_rank(self, call: str, pe: int) -> None:
        assert self.handle
        if not 0 <= pe < self.handle.world_size:
            raise invalid(
                call,
                f"names rank {pe} for {self.name}, but the world has ranks 0 to "
                f"{self.handle.world_size - 1}",
            )

    def shared(self, call: str) -> _C.Handle:
        """Raises unless the region can name its counterparts."""
        if not self.is_symmetric:
            raise invalid(call, f"needs this rank's symmetric memory, but was given {self.name}")
        if self.handle is None:
            raise invalid(call, f"was given {self.name}, which has had no rendezvous in the world")
        if self.pe not in (None, self.handle.rank):
            raise invalid(
                call, f"needs this rank's own pointer to {self.name}, not one to rank {self.pe}'s"
            )
        return self.handle

    def on_rank(self, call: str, pe: int) -> "Region":
        """The region's counterpart on ``pe``. If that is no rank, any access to it raises."""
        handle = self.shared(call)
        starts = handle.pads if self.is_pad else handle.buffers
        return replace(self, start=starts[pe] if 0 <= pe < len(starts) else 0, pe=pe)


@dataclass(frozen=True)
class ByteRange:
    """Bytes that are known to be inside their region."""

    region: Region
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.region.start + self.offset

    def as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        """Views the bytes, which must be in this rank's own symmetric memory."""
        handle, shape = self.region.handle, [self.nbytes // dtype.itemsize]
        assert handle
        return handle.view(self.region.is_pad, handle.rank, shape, dtype, self.offset)


def is_mapped(address: int) -> bool:
    """Whether this process has any memory there. An access would otherwise end it."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return bool(_libc.mincore(page, ctypes.c_size_t(1), ctypes.create_string_buffer(1)) == 0)


def of_tensor(tensor: torch.Tensor, parameter: str) -> Region:
    storage = tensor.untyped_storage()
    start, nbytes, alive = storage.data_ptr(), storage.nbytes(), weakref.ref(storage)

    def hold() -> object:
        now = alive()
        same = now is not None and (now.data_ptr(), now.nbytes()) == (start, nbytes)
        return now if same else None

    if _C.is_in_a_cpu_heap(start) and (region := _own(start) or _of_a_peer(start)):
        return replace(region, hold=hold)
    name = f"{'the ordinary' if nbytes else 'the empty or freed'} tensor {parameter}"
    return Region(start, nbytes, name, hold)


def find(address: int) -> Region | None:
    """The active data or pad that has the address, or the multicast or array of pointers there."""
    if _C.is_in_a_cpu_heap(address):
        return _own(address) or _of_a_peer(address)
    if found := multicast.find(address):
        return _of_a_multicast(found)
    mapping = context.mappings.with_array_at(address)
    if mapping is None or not mapping.handle.is_valid:
        return None
    array = "buffer_ptrs_dev" if address == mapping.buffer_ptrs_dev else "signal_pad_ptrs_dev"
    name = f"the {array} of {_tensor_at(mapping.handle.site)}"
    hold = functools.partial(_hold, mapping.handle)
    return Region(address, _POINTER_SIZE * len(mapping.buffers), name, hold, is_symmetric=True)


def find_released(address: int, *, may_be_an_array: bool) -> Region | None:
    """A region that refuses every access, if the address is known to have been a symmetric one.

    An ordinary tensor may since have been put where an array of pointers was. So that address
    counts only if the kernel reads it as 64-bit integers.
    """
    site = None
    if may_be_an_array and (mapping := context.mappings.with_array_at(address)):
        site = mapping.handle.site
    elif _C.is_in_a_cpu_heap(address) or not is_mapped(address):
        mappings = context.mappings.newest_first()
        of_peers = (each.handle.site for each in mappings if _counterpart_in(each, address))
        site = context.heaps.of(devices.CPU).released_at(address) or next(of_peers, None)
    return Region(address, 0, _tensor_at(site), is_released=True) if site else None


def counterpart(region: Region, address: int) -> Region | None:
    """Another rank's copy of the region, if that has the address."""
    found = find(address) if region.sharing else None
    if not (found and found.sharing and region.sharing):
        return None
    same = found.sharing.id == region.sharing.id and found.is_pad == region.is_pad
    return found if same and found.start != region.start else None


def _tensor_at(site: str) -> str:
    return f"the tensor allocated at {site}"


def _hold(handle: _C.Handle | None) -> object:
    valid = handle and handle.is_valid
    return handle.view(False, handle.rank, [0], torch.uint8, 0) if handle and valid else None


def _of_a_multicast(found: multicast.Multicast) -> Region:
    handle = found.handle
    name, hold = f"the multicast of {_tensor_at(handle.site)}", functools.partial(_hold, handle)
    region = Region(found.start, handle.buffer_size, name, hold, True, multicast=handle)
    return replace(region, is_released=not handle.is_valid)


def _own(address: int) -> Region | None:
    found = _C.one_sided.find_in_world(address)
    if found is None:
        return None
    in_any_group = (
        each.handle
        for each in context.mappings.newest_first()
        if each.buffers[each.handle.rank] == found.address and each.handle.is_valid
    )
    sharing = found.handle or next(in_any_group, None)
    name, hold = _tensor_at(found.site), functools.partial(_hold, sharing)
    data = Region(found.address, found.nbytes, name, hold, True, found.handle, sharing)
    if address < (pad := found.address + found.pad_offset) or address == found.address:
        return data
    name = f"the signal pad of {name}"
    return replace(data, start=pad, nbytes=found.pad_size, name=name, is_pad=True)


def _counterpart_in(mapping: Mapping, address: int) -> tuple[int, int] | None:
    """The rank whose data or pad has the address, and the offset from the start of its data."""
    for rank, (start, pad) in enumerate(zip(mapping.buffers, mapping.pads, strict=True)):
        if start <= address < pad + mapping.handle.pad_size:
            return rank, address - start
    return None


def _of_a_peer(address: int) -> Region | None:
    for mapping in context.mappings.newest_first():
        if not (place := _counterpart_in(mapping, address)) or not mapping.handle.is_valid:
            continue
        rank, offset = place
        if own := _own(mapping.buffers[mapping.handle.rank] + offset):
            start = (mapping.pads if own.is_pad else mapping.buffers)[rank]
            if own.handle and mapping.buffers[rank] in (in_world := own.handle.buffers):
                return replace(own, start=start, pe=in_world.index(mapping.buffers[rank]))
            return replace(own, start=start, name=f"{own.name} on its group's rank {rank}")
    return None
