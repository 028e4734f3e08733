"""What this rank has allocated. Nothing here communicates, or keeps memory alive."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

import torch

from . import _C, _dtypes, _groups, _heaps
from ._devices import DeviceLike
from ._units import count_of, format_bytes

_LINES_IN_A_LISTING = 20


@dataclasses.dataclass(frozen=True)
class MemoryStats:
    """This rank's figures. Only ``active_bytes`` and its peak leave out pads and rounding."""

    active_allocations: int
    pending_allocations: int
    active_bytes: int
    peak_active_bytes: int
    pending_bytes: int
    cached_bytes: int
    internal_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    heap_bytes: int


@dataclasses.dataclass(frozen=True)
class AllocationRecord:
    """A description of one allocation."""

    id: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    #: ``"file:line"`` of the call that made it, outside symmem and torch.
    site: str
    #: The innermost ``report_peak_memory`` phase in which it was made.
    phase: str | None


def num_active_allocations(device: DeviceLike = None) -> int:
    """The allocations that tensors on this rank refer to at this instant."""
    return sum(heap.active_allocations() for heap in _heaps.matching(device))


def memory_stats(device: DeviceLike = None) -> MemoryStats:
    """This rank's figures for one device, or added up over all of them."""
    _groups.forget_destroyed()
    each = [heap.stats() for heap in _heaps.matching(device)]
    names = [field.name for field in dataclasses.fields(MemoryStats)]
    return MemoryStats(*(sum(getattr(stats, name) for stats in each) for name in names))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Lowers the two peaks to the current figures."""
    for heap in _heaps.matching(device):
        heap.reset_peaks()


def active_allocations(device: DeviceLike = None) -> list[AllocationRecord]:
    """This rank's active allocations, oldest first."""
    return [record for record, snapshot in snapshots(device) if snapshot.state == "active"]


def snapshots(device: DeviceLike = None) -> Iterator[tuple[AllocationRecord, _C.Snapshot]]:
    """Active, pending and cached allocations alike, oldest first."""
    found = [(each, heap) for heap in _heaps.matching(device) for each in heap.snapshot()]
    for each, heap in sorted(found, key=lambda pair: pair[0].id):
        dtype = getattr(torch, each.dtype)
        where = torch.device(heap.device)
        shape = tuple(each.shape)
        yield (
            AllocationRecord(
                each.id, each.nbytes, shape, dtype, where, each.site, each.phase or None
            ),
            each,
        )


def describe(records: Iterable[AllocationRecord]) -> str:
    """Indented lines, largest first; allocations that are alike share one."""
    alike = collections.Counter(dataclasses.replace(record, id=0) for record in records)
    ranked = sorted(alike.items(), key=lambda pair: -pair[0].nbytes * pair[1])
    lines = [
        f"  {f'{count} x ' if count > 1 else ''}{format_bytes(record.nbytes)} "
        f"{_dtypes.name_of(record.dtype)}{list(record.shape)} on {record.device}, "
        f"allocated at {record.site}{f' in phase {record.phase!r}' if record.phase else ''}"
        for record, count in ranked[:_LINES_IN_A_LISTING]
    ]
    if rest := sum(count for _, count in ranked[_LINES_IN_A_LISTING:]):
        lines.append(f"  and {count_of(rest, 'smaller allocation')}")
    return "\n".join(lines)
