"""Describes allocations, as records and in words. It never communicates or keeps memory alive."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator

import torch

from .._base import _C, dtypes
from .._base.units import count_of, format_bytes

_LINES_IN_A_LISTING = 20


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
    """Active, pending and cached allocations alike, oldest first."""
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
        torch.device(device),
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
