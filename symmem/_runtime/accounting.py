"""Describes allocations, as records and in words. It never communicates or keeps memory alive."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from .._base import _C, dtypes
from .._base.units import count_of, format_bytes

#: The site of an allocation whose line is not known.
NO_SITE = "<unknown>"

_ENTRIES_IN_A_LISTING = 10
_device_named = functools.cache(torch.device)


@dataclasses.dataclass(frozen=True)
class AllocationRecord:
    """A description of one allocation."""

    __module__ = "symmem"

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


def count_active(heaps: Iterable[_C.Heap]) -> int:
    return sum(heap.active_allocations() for heap in heaps)


def active(heaps: Iterable[_C.Heap]) -> list[AllocationRecord]:
    return [record for record, snapshot in snapshots(heaps) if snapshot.state == "active"]


def snapshots(heaps: Iterable[_C.Heap]) -> Iterator[tuple[AllocationRecord, _C.Snapshot]]:
    """Yields the active, pending and cached allocations alike, oldest first."""
    found = [(each, heap) for heap in heaps for each in heap.snapshot()]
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
        _device_named(device),
        of.site,
        of.phase or None,
        tuple(of.stack.splitlines()),
    )


def headline(record: AllocationRecord) -> str:
    return (
        f"{format_bytes(record.nbytes)} {dtypes.name_of(record.dtype)}{list(record.shape)} "
        f"on {record.device}, allocated at {record.site}"
        f"{f' in phase {record.phase!r}' if record.phase else ''}"
    )


def alike(records: Iterable[AllocationRecord]) -> list[list[AllocationRecord]]:
    """Groups the allocations that differ only in their ids, largest group first."""
    groups = collections.defaultdict(list)
    for each in records:
        key = each.nbytes, each.shape, each.dtype, each.device, each.site, each.phase, each.stack
        groups[key].append(each)
    return sorted(groups.values(), key=lambda group: -group[0].nbytes * len(group))


def entry(group: Sequence[AllocationRecord]) -> list[str]:
    """Returns the lines that describe one group from ``alike``."""
    first = f"{f'{len(group)} x ' if len(group) > 1 else ''}{headline(group[0])}"
    return [first, *(f"    called from {site}" for site in group[0].stack[1:])]


def describe(records: Iterable[AllocationRecord]) -> str:
    """Lists the allocations as indented text, largest first."""
    groups = alike(records)
    lines = [line for group in groups[:_ENTRIES_IN_A_LISTING] for line in entry(group)]
    if rest := sum(map(len, groups[_ENTRIES_IN_A_LISTING:])):
        lines.append(f"and {count_of(rest, 'smaller allocation')}")
    return "\n".join(f"  {line}" for line in lines)
