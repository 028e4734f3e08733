"""Which tensor each of a kernel's pointers belongs to, and whether an access stays inside it.

An address cannot tell: a pointer that overruns one tensor may land in the next. So the kernel gets
*tagged* pointers, whose top 16 bits number a region. Arithmetic keeps the tag, and each access is
checked against that region and then translated. A cast to an integer gives the real address, and a
cast from one takes the tag of the region in which its base lies (``bases``).
"""

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray

from ..._base import _C
from ..._base.errors import InvalidArgumentError
from . import bases, regions
from .compat import Addresses
from .regions import ByteRange, Region, invalid

_TAG_SHIFT = 48
_MOST_REGIONS = (1 << 15) - 1  # The top bit stays clear, since some casts are signed.
#: A tensor of 64-bit integers that is no longer than this is searched for symmetric addresses.
_LONGEST_ARRAY_OF_POINTERS = 256


def tags_of(pointers: Addresses) -> Addresses:
    return pointers >> np.uint64(_TAG_SHIFT)


def _by_tag(pointers: Addresses) -> list[tuple[int, NDArray[np.bool_] | slice]]:
    """Each tag, with an index that selects its pointers. Nearly always there is just one."""
    if not pointers.size:
        return []
    if (lowest := int(pointers.min()) >> _TAG_SHIFT) == int(pointers.max()) >> _TAG_SHIFT:
        return [(lowest, slice(None))]
    tags = tags_of(pointers)
    return [(int(tag), tags == tag) for tag in np.unique(tags)]


class Memory:
    """The regions of one launch, which stay valid until ``close``."""

    def __init__(self, *, is_guarded: bool) -> None:
        #: Bounds are enforced once the kernel is known to reach symmetric memory.
        self.is_guarded = is_guarded
        #: This describes the first access that left its tensor before then.
        self._overrun: str | None = None
        self._regions: list[Region] = []
        self._tags: dict[tuple[int, int, int | None, str], int] = {}
        self._tag_by_base: dict[int, int] = {}
        self._held: list[object] = []

    def close(self) -> None:
        self._held.clear()

    def _guard(self) -> None:
        self.is_guarded = True
        if self._overrun:
            raise InvalidArgumentError(self._overrun)

    def _origin(self, tag: int) -> int:
        """The tagged pointer to a region's start: as aligned, with room for offsets either way."""
        return (tag << _TAG_SHIFT) + (1 << _TAG_SHIFT - 1) + self._regions[tag - 1].start % 4096

    def _shift(self, tag: int) -> np.uint64:
        """What tagging adds to a real address."""
        return np.uint64(self._origin(tag) - self._regions[tag - 1].start)

    def _tag_of(self, region: Region) -> int:
        key = (region.start, region.nbytes, region.pe, region.name)
        if key not in self._tags:
            if len(self._regions) == _MOST_REGIONS:
                raise invalid("a kernel", f"reaches more than {_MOST_REGIONS} tensors")
            self._regions.append(region)
            self._held.append(region.hold())
            self._tags[key] = len(self._regions)
            if region.is_symmetric or region.is_released:
                self._guard()
        return self._tags[key]

    def pointer_to(self, tensor: torch.Tensor, parameter: str) -> int:
        """Takes a tensor that is an argument, and returns its tagged pointer."""
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise InvalidArgumentError(
                f"{parameter} is a {tensor.layout} tensor on {tensor.device}, but under "
                "TRITON_INTERPRET a kernel that calls NVSHMEM takes dense CPU tensors"
            )
        region, storage = regions.of_tensor(tensor, parameter), tensor.untyped_storage()
        address = storage.data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
        pointer = self._origin(self._tag_of(region)) + address - region.start
        if not self.is_guarded and tensor.dtype in (torch.int64, torch.uint64):
            count = min(tensor.numel(), (region.start + region.nbytes - address) // 8)
            if 0 < count <= _LONGEST_ARRAY_OF_POINTERS:
                words = np.frombuffer(ctypes.string_at(address, 8 * count), np.uint64)
                for each in bases.own(words).tolist():
                    self.note_integer(each)
        return pointer

    def note_integer(self, argument: int) -> None:
        """Guards the kernel from its start if an argument is a symmetric address."""
        if 0 < argument < 1 << _TAG_SHIFT and (region := regions.find(argument)):
            self._tag_of(region)

    def _tag_at(self, address: int, *, may_be_an_array: bool = False) -> int:
        """The tag of the region that has a real address, or 0."""
        if not 0 < address < 1 << _TAG_SHIFT:
            return 0
        if tag := self._tag_by_base.get(address):
            return tag
        known = (each for each in self._regions if 0 <= address - each.start < each.nbytes)
        region = (
            next(known, None)
            or regions.find(address)
            or regions.find_released(address, may_be_an_array=may_be_an_array)
        )
        if region is None:
            return 0
        tag = self._tag_by_base[address] = self._tag_of(region)
        return tag

    def from_integers(
        self, addresses: Addresses, their_bases: Addresses, *, may_be_an_array: bool = True
    ) -> Addresses:
        """Tags real addresses by their bases, or failing that by themselves.

        An address that is in no region stays as it is, and so does a pointer that has a tag.
        """
        pointers = np.array(addresses, np.uint64)
        left = tags_of(pointers) == 0
        for keys in (np.broadcast_to(their_bases, pointers.shape), addresses):
            for key in np.unique(keys[left]).tolist():
                if tag := self._tag_at(key, may_be_an_array=may_be_an_array):
                    chosen = left & (keys == key)
                    pointers[chosen] += self._shift(tag)
                    left &= ~chosen
        return pointers

    def _region_of(self, call: str, tag: int) -> Region:
        if tag > len(self._regions):
            raise invalid(call, "was given a pointer that is far outside every tensor")
        return self._regions[tag - 1]

    def locate(self, call: str, pointer: int) -> tuple[Region, int]:
        """The region, and the pointer's offset in it, which has not been checked."""
        if tag := pointer >> _TAG_SHIFT:
            region, offset = self._region_of(call, tag), pointer - self._origin(tag)
        elif tag := self._tag_at(pointer):
            region = self._regions[tag - 1]
            offset = pointer - region.start
        else:
            raise _nowhere(call, pointer)
        region.check_active(call)
        return region, offset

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
            there = self._origin(self._tag_of(region.on_rank("ptr", int(pe)))) + offset
            if one_rank:
                region.check_rank("ptr", int(pe))
            result[chosen] = pointers[chosen] - np.uint64(first) + np.uint64(there)
        return result

    def real(self, pointer: int) -> int:
        tag = pointer >> _TAG_SHIFT
        if not 0 < tag <= len(self._regions):
            return pointer
        return pointer - self._origin(tag) + self._regions[tag - 1].start

    def to_real(self, pointers: Addresses) -> Addresses:
        real = pointers.copy()
        for tag, chosen in _by_tag(pointers):
            if 0 < tag <= len(self._regions):
                real[chosen] -= self._shift(tag)
        return real

    def starts_of(self, pointers: Addresses) -> Addresses:
        """The bases that the pointers have as integers."""
        starts = bases.own(pointers)
        for tag, chosen in _by_tag(pointers):
            if 0 < tag <= len(self._regions):
                starts[chosen] = self._regions[tag - 1].start
        return starts

    def region_at(self, pointer: int) -> tuple[Region, int] | None:
        """The region and the offset of a pointer that ``check_access`` has returned."""
        tag = pointer >> _TAG_SHIFT
        if not 0 < tag <= len(self._regions):
            return None
        return self._regions[tag - 1], pointer - self._origin(tag)

    def check_access(self, verb: str, pointers: Addresses, itemsize: int) -> Addresses:
        """Checks the unmasked pointers of one access. Returns them with their regions' tags."""
        checked = pointers.flatten()
        for tag, chosen in _by_tag(checked):
            if not tag:
                checked[chosen] = self._check_untagged(verb, checked[chosen], itemsize)
                continue
            try:
                checked[chosen] = self._check_tagged(verb, tag, checked[chosen], itemsize)
            except InvalidArgumentError as error:
                if self.is_guarded:
                    raise
                self._overrun = self._overrun or str(error)
        return checked

    def _check_tagged(self, verb: str, tag: int, pointers: Addresses, itemsize: int) -> Addresses:
        region, origin = self._region_of(verb, tag), self._origin(tag)
        first, end = int(pointers.min()) - origin, int(pointers.max()) - origin + itemsize
        if region.sharing and (first < 0 or end > region.nbytes):
            return self._in_counterparts(verb, tag, pointers, itemsize)
        region.check(verb, first, end)
        return pointers

    def _in_counterparts(
        self, verb: str, tag: int, pointers: Addresses, itemsize: int
    ) -> Addresses:
        """A kernel may reach a peer by adding the distance between two ranks' copies."""
        region, real = self._regions[tag - 1], pointers - self._shift(tag)
        offsets = (pointers - np.uint64(self._origin(tag))).view(np.int64)
        result, outside = pointers.copy(), (offsets < 0) | (offsets > region.nbytes - itemsize)
        while outside.any():
            other = regions.counterpart(region, int(real[outside].min()) % (1 << _TAG_SHIFT))
            if other is None:
                break
            chosen = (
                outside & (real >= other.start) & (real <= other.start + other.nbytes - itemsize)
            )
            if not chosen.any():
                break
            result[chosen] = real[chosen] + self._shift(self._tag_of(other))
            outside &= ~chosen
        if outside.any():
            region.check(verb, int(offsets.min()), int(offsets.max()) + itemsize)
        return result

    def _check_untagged(self, verb: str, addresses: Addresses, itemsize: int) -> Addresses:
        """An ordinary tensor that is no argument has no known bounds, but it must be mapped."""
        ends = int(addresses.min()), int(addresses.max())
        if any(self._tag_at(each) for each in ends):
            pointers = self.from_integers(addresses, addresses, may_be_an_array=False)
            if not (tagged := tags_of(pointers) != 0).all():
                self._check_untagged(verb, addresses[~tagged], itemsize)
            pointers[tagged] = self.check_access(verb, pointers[tagged], itemsize)
            return pointers
        for each in ends:
            if (self.is_guarded and _C.is_in_a_cpu_heap(each)) or not regions.is_mapped(each):
                raise _nowhere(verb, each)
        return addresses


def _nowhere(call: str, address: int) -> InvalidArgumentError:
    return invalid(
        call,
        f"was given the address {address:#x}, which is in no active symmetric tensor and in none "
        "of the kernel's arguments",
    )
