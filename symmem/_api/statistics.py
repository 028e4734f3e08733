"""What this rank has allocated. Nothing here communicates, or keeps memory alive."""

import dataclasses

from .._base.devices import DeviceLike
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context


@dataclasses.dataclass(frozen=True)
class MemoryStats:
    """This rank's figures. Only ``active_bytes`` and its peak leave out pads and rounding."""

    __module__ = "symmem"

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
    #: What NVSHMEM took from the GPU for itself, besides ``heap_bytes``.
    nvshmem_bytes: int = 0


def num_active_allocations(device: DeviceLike = None) -> int:
    """The allocations that tensors on this rank refer to at this instant."""
    return accounting.count_active(context.heaps.matching(device))


def active_allocations(device: DeviceLike = None) -> list[AllocationRecord]:
    """This rank's active allocations, oldest first."""
    return accounting.active(context.heaps.matching(device))


def memory_stats(device: DeviceLike = None) -> MemoryStats:
    """This rank's figures for one device, or added up over all of them."""
    context.groups.forget_destroyed()
    heaps, gpu = context.heaps.matching(device), context.nvshmem.running
    each = [heap.stats() for heap in heaps]
    *of_heaps, _ = (field.name for field in dataclasses.fields(MemoryStats))
    return MemoryStats(
        **{name: sum(getattr(stats, name) for stats in each) for name in of_heaps},
        nvshmem_bytes=context.nvshmem.own_bytes if gpu and gpu.heap in heaps else 0,
    )


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Lowers the two peaks to the current figures."""
    for heap in context.heaps.matching(device):
        heap.reset_peaks()
