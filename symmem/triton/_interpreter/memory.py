"""Which tensor each of a kernel's pointers belongs to, and whether an access stays inside it.

An address cannot tell: a pointer that overruns one tensor may land in the next. So the kernel gets
*tagged* pointers, whose top 16 bits number a region. Arithmetic keeps the tag, and each access is
checked against that region and then translated. A cast to an integer gives the real address, and a
pointer made from an integer is looked up in the heap if NVSHMEM's functions get it.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ..._base import _C, devices
from ..._base.errors import InvalidArgumentError, StaleHandleError
from ..._runtime.context import context
from .compat import Addresses

_TAG_SHIFT = 48
_MOST_REGIONS = (1 << 15) - 1  # The top bit stays clear, since some casts are signed.


def here() -> str:
    """The line of the kernel that is running."""
    return _C.find_site() or "an unknown line"


def tags_of(pointers: Addresses) -> Addresses:
    return pointers >> np.uint64(_TAG_SHIFT)


def invalid(call: str, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{call} at {here()} {what}")


@dataclass(frozen=True)
class Region:
    """One rank's copy of an allocation's data or signal pad, or an ordinary tensor's storage."""

    start: int
    nbytes: int
    #: Words such as "the tensor allocated at train.py:12".
    name: str
    #: This returns something that keeps the memory valid, or ``None`` if it has been released.
    hold: Callable[[], object] = lambda: None
    is_symmetric: bool = False
    #: The handle, if the allocation has had its rendezvous in the world.
    handle: _C.Handle | None = None
    is_pad: bool = False
    #: The ``pe`` that ``ptr`` was given, if that made the region. It need not be a valid rank.
    pe: int | None = None

    def check(self, call: str, first: int, end: int) -> None:
        """Raises unless the bytes from ``first`` to ``end`` are inside the region."""
        if self.handle and self.pe is not None:
            self.check_rank(call, self.pe)
        if first < 0 or end > self.nbytes:
            where = "" if self.pe is None else f" on rank {self.pe}"
            raise invalid(
                call,
                f"reaches bytes {first} to {end} of {self.name}{where}, which has {self.nbytes}",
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


def _symmetric_region(address: int, hold: Callable[[], object] | None = None) -> Region | None:
    found = _C.one_sided.find_in_world(address)
    if found is None or (found.handle and found.handle.device != "cpu"):
        return None
    handle = found.handle

    def hold_by_handle() -> object:
        valid = handle and handle.is_valid
        return handle.view(False, handle.rank, [0], torch.uint8, 0) if handle and valid else None

    name = f"the tensor allocated at {found.site}"
    data = Region(found.address, found.nbytes, name, hold or hold_by_handle, True, handle)
    if address < (pad := found.address + found.pad_offset) or address == found.address:
        return data
    name = f"the signal pad of {name}"
    return replace(data, start=pad, nbytes=found.pad_size, name=name, is_pad=True)


class Memory:
    """The regions of one launch, which stay valid until ``close``."""

    def __init__(self) -> None:
        self._regions: list[Region] = []
        self._tags: dict[tuple[int, int, int | None, str], int] = {}
        self._held: list[object] = []

    def close(self) -> None:
        self._held.clear()

    def _origin(self, tag: int) -> int:
        """The tagged pointer to a region's start: as aligned, with room for offsets either way."""
        return (tag << _TAG_SHIFT) + (1 << _TAG_SHIFT - 1) + self._regions[tag - 1].start % 4096

    def _tagged(self, region: Region) -> int:
        key = (region.start, region.nbytes, region.pe, region.name)
        if key not in self._tags:
            if len(self._regions) == _MOST_REGIONS:
                raise invalid("a kernel", f"reaches more than {_MOST_REGIONS} tensors")
            self._regions.append(region)
            self._held.append(region.hold())
            self._tags[key] = len(self._regions)
        return self._origin(self._tags[key])

    def pointer_to(self, tensor: torch.Tensor, parameter: str) -> int:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise InvalidArgumentError(
                f"{parameter} is a {tensor.layout} tensor on {tensor.device}, but under "
                "TRITON_INTERPRET a kernel that calls NVSHMEM takes dense CPU tensors"
            )
        storage = tensor.untyped_storage()
        start, nbytes, alive = storage.data_ptr(), storage.nbytes(), weakref.ref(storage)

        def hold() -> object:
            now = alive()
            same = now is not None and (now.data_ptr(), now.nbytes()) == (start, nbytes)
            return now if same else None

        name = f"{'the ordinary' if nbytes else 'the empty or freed'} tensor {parameter}"
        region = _symmetric_region(start, hold) or Region(start, nbytes, name, hold)
        offset = start - region.start + int(tensor.storage_offset()) * tensor.itemsize
        return self._tagged(region) + offset

    def _region_of(self, call: str, tag: int) -> Region:
        if tag > len(self._regions):
            raise invalid(call, "was given a pointer that is far outside every tensor")
        return self._regions[tag - 1]

    def locate(self, call: str, pointer: int) -> tuple[Region, int]:
        """The region, and the pointer's offset in it, which has not been checked."""
        if tag := pointer >> _TAG_SHIFT:
            return self._region_of(call, tag), pointer - self._origin(tag)
        if region := _symmetric_region(pointer):
            self._tagged(region)
            return region, pointer - region.start
        if site := context.heaps.of(devices.CPU).released_at(pointer):
            raise StaleHandleError(
                f"{call} at {here()} touches the tensor allocated at {site}, which has been "
                "released; an address does not keep it alive, so keep the tensor"
            )
        for region in self._regions:
            if 0 <= pointer - region.start < region.nbytes:
                return region, pointer - region.start
        raise invalid(
            call,
            f"was given the address {pointer:#x}, which is in no active symmetric tensor and in "
            "none of the kernel's arguments",
        )

    def range_at(self, call: str, pointer: int, nbytes: int, alignment: int = 1) -> ByteRange:
        region, offset = self.locate(call, pointer)
        if nbytes:
            region.check(call, offset, offset + nbytes)
        if (region.start + offset) % alignment:
            raise invalid(
                call,
                f"is misaligned: byte {offset} of {region.name} is not a multiple of {alignment}",
            )
        return ByteRange(region, offset if nbytes else 0, nbytes)

    def on_ranks(self, pointers: Addresses, pes: NDArray[np.int64]) -> Addresses:
        """Does ``ptr``. A block's elements may be masked later, so only accesses check those."""
        one_rank, pes = pes.size == 1, np.broadcast_to(pes, pointers.shape)
        result = np.empty(pointers.shape, np.uint64)
        tags = tags_of(pointers)
        for tag, pe in set(zip(tags.flat, pes.flat, strict=True)):
            chosen = (tags == tag) & (pes == pe)
            first = int(pointers[chosen].min())
            region, offset = self.locate("ptr", first)
            there = self._tagged(region.on_rank("ptr", int(pe))) + offset
            if one_rank:
                region.check_rank("ptr", int(pe))
            result[chosen] = pointers[chosen] - np.uint64(first) + np.uint64(there)
        return result

    def to_real(self, pointers: Addresses) -> Addresses:
        real, tags = pointers.copy(), tags_of(pointers)
        for tag in map(int, np.unique(tags)):
            if 0 < tag <= len(self._regions):
                real[tags == tag] -= np.uint64(self._origin(tag) - self._regions[tag - 1].start)
        return real

    def check_access(self, verb: str, pointers: Addresses, itemsize: int) -> Region | None:
        """Checks the unmasked pointers of one access, and returns one of their regions."""
        region, tags = None, tags_of(pointers)
        for tag in map(int, np.unique(tags[tags != 0])):
            region, chosen = self._region_of(verb, tag), pointers[tags == tag]
            origin = self._origin(tag)
            region.check(verb, int(chosen.min()) - origin, int(chosen.max()) - origin + itemsize)
        return region
