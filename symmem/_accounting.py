"""What this rank has allocated. Nothing here communicates, or keeps memory alive."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator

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
    #: Under ``capture_stacks``: ``site``, and then the sites of its callers.
    stack: tuple[str, ...] = ()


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


def reserved_bytes() -> int:
    return sum(heap.stats().reserved_bytes for heap in _heaps.matching(None))


def snapshots(device: DeviceLike = None) -> Iterator[tuple[AllocationRecord, _C.Snapshot]]:
    """Active, pending and cached allocations alike, oldest first."""
    found = [(each, heap) for heap in _heaps.matching(device) for each in heap.snapshot()]
    for each, heap in sorted(found, key=lambda pair: pair[0].id):
        yield _record(each, heap.device), each


def record_of(life: _C.diagnostics.Lifetime) -> AllocationRecord:
    return _record(life, life.device)


def _record(of: _C.Snapshot | _C.diagnostics.Lifetime, device: str) -> AllocationRecord:
    return AllocationRecord(
        of.id,
        of.nbytes,
        tuple(of.shape),
        getattr(torch, of.dtype),
        torch.device(device),
        of.site,
        of.phase or None,
        tuple(of.stack.splitlines()),
    )


def headline(record: AllocationRecord) -> str:
    return (
        f"{format_bytes(record.nbytes)} {_dtypes.name_of(record.dtype)}{list(record.shape)} "
        f"on {record.device}, allocated at {record.site}"
        f"{f' in phase {record.phase!r}' if record.phase else ''}"
    )


def listed(records: Iterable[AllocationRecord]) -> list[list[AllocationRecord]]:
    """The groups of alike allocations that ``describe`` gives a line, largest first."""
    alike = collections.defaultdict(list)
    for record in records:
        alike[dataclasses.replace(record, id=0)].append(record)
    ranked = sorted(alike.values(), key=lambda group: -group[0].nbytes * len(group))
    return ranked[:_LINES_IN_A_LISTING]


def describe(
    records: Iterable[AllocationRecord],
    notes: Callable[[list[AllocationRecord]], list[str]] = lambda _: [],
    indent: str = "  ",
) -> str:
    """Indented lines, largest first. Allocations that are alike share one, with its ``notes``."""
    records = list(records)
    groups = listed(records)
    lines = []
    for group in groups:
        lines.append(f"{f'{len(group)} x ' if len(group) > 1 else ''}{headline(group[0])}")
        lines += [f"    called from {site}" for site in group[0].stack[1:]]
        lines += [f"  {note}" for note in notes(group)]
    if rest := len(records) - sum(map(len, groups)):
        lines.append(f"and {count_of(rest, 'smaller allocation')}")
    return "\n".join(indent + line for line in lines)
