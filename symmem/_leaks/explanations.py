"""explain(): what holds an allocation, in words."""

import torch

from .._api.handle import Handle
from .._base import compat
from .._base.errors import InvalidArgumentError
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from . import inventory, reports, storages, watching


def explain(allocation: AllocationRecord | torch.Tensor | Handle | int | None = None) -> str:
    """Says what holds this memory, or each active and pending allocation. Local.

    It searches all of the interpreter's objects, so it is for a failure rather than for each step.

    Args:
        allocation: any tensor, a handle, a record, or a symmetric allocation's ``id``.
    """
    symmetric = {
        record.id: record
        for record, snapshot in accounting.snapshots(context.heaps.matching())
        if snapshot.state != "cached"
    }
    if allocation is None:
        records, nothing = list(symmetric.values()), "No allocation is active or pending."
    elif isinstance(allocation, torch.Tensor):
        records = _records_of(allocation, symmetric)
        nothing = "This tensor has no storage to look for."
    else:
        wanted = _id_of(allocation)
        records, nothing = [], f"Nothing holds allocation {wanted}."
        if wanted in symmetric:
            records = [symmetric[wanted]]
        elif isinstance(allocation, AllocationRecord) and wanted in storages.ordinary_ids():
            records = [allocation]
    return reports.explanation(records) if records else nothing


def _records_of(
    tensor: torch.Tensor, symmetric: dict[int, AllocationRecord]
) -> list[AllocationRecord]:
    lives = {
        life.id: life for watcher in watching.open_watchers() for life in watcher.summary().lives()
    }
    records = {}
    with compat.without_torch_function(), compat.without_torch_dispatch():
        for part, storage in storages.all_parts_of(tensor):
            inventory.adopt(storage, part)
            if not (place := storages.identify(storage)):
                continue
            if place.buffer in symmetric:
                records[place.buffer] = symmetric[place.buffer]
            elif place.buffer in lives:
                records[place.buffer] = accounting.record_of(lives[place.buffer])
            elif place.buffer < 0 and (known := watching.known_storage(storage)):
                records[place.buffer] = inventory.record_of(known, part)
    return list(records.values())


def _id_of(allocation: object) -> int:
    if isinstance(allocation, AllocationRecord):
        return allocation.id
    if isinstance(allocation, Handle):
        return allocation._native.id
    if not isinstance(allocation, int) or isinstance(allocation, bool):
        raise TypeError(
            "allocation must be a record, an id, a handle or a tensor, "
            f"not {type(allocation).__name__}"
        )
    if allocation <= 0:
        raise InvalidArgumentError(
            f"allocation is {allocation}, which is no symmetric allocation's id; "
            "for an ordinary tensor, pass the tensor or its record"
        )
    return allocation
