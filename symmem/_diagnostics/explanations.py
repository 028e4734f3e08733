"""explain(): what holds an allocation, in words."""

from collections.abc import Sequence

import torch

from .._api.handle import Handle
from .._api.tensors import not_symmetric
from .._base import _C, compat
from .._base.errors import InvalidArgumentError
from .._base.units import count_of
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from . import holders, storages

_HOLDERS_IN_A_GROUP = 4
_UNSEEN = (
    "held by something that Python cannot see: native code such as autograd, "
    "an unfinished collective or a DLPack consumer"
)


def explain(allocation: AllocationRecord | torch.Tensor | Handle | int | None = None) -> str:
    """Says what holds this allocation, or each active and pending one. Local.

    It searches all of the interpreter's objects, so it is for a failure rather than for each step.

    Args:
        allocation: a record or its ``id``, a handle, or a symmetric tensor.
    """
    found = [
        pair for pair in accounting.snapshots(context.heaps.matching()) if pair[1].state != "cached"
    ]
    if allocation is None:
        records = [record for record, _ in found]
        return listing(records, indent="") if found else "No allocation is active or pending."
    wanted = _id_of(allocation)
    records = [record for record, _ in found if record.id == wanted]
    if isinstance(allocation, AllocationRecord) and wanted in _ordinary_ids():
        records = [allocation]
    return listing(records, indent="") if records else f"Nothing holds allocation {wanted}."


def _id_of(allocation: object) -> int:
    if isinstance(allocation, AllocationRecord):
        return allocation.id
    if isinstance(allocation, Handle):
        return allocation._native.id
    if isinstance(allocation, torch.Tensor):
        if (found := buffer_of(allocation)) is None or found < 0:
            raise not_symmetric("allocation")
        return found
    if not isinstance(allocation, int) or isinstance(allocation, bool):
        raise TypeError(
            "allocation must be a record, an id, a handle or a tensor, "
            f"not {type(allocation).__name__}"
        )
    if allocation <= 0:
        raise InvalidArgumentError(
            f"allocation is {allocation}, which is no symmetric allocation's id; "
            "for an ordinary tensor, pass its record"
        )
    return allocation


def _ordinary_ids() -> set[int]:
    return {known.id for known in storages.tracked.copy().values() if known.id < 0}


def buffer_of(tensor: torch.Tensor) -> int | None:
    """The id of the allocation or followed ordinary storage that ``tensor`` holds."""
    storage = storages.storage_of(tensor)
    place = None if storage is None else storages.identify(storage)
    return place.buffer if place else None


def listing(records: Sequence[AllocationRecord], indent: str = "  ") -> str:
    """As ``accounting.describe``, with the holders under each line."""
    snapshots = {
        record.id: snapshot for record, snapshot in accounting.snapshots(context.heaps.matching())
    }
    sampled = [record.id for group in accounting.listed(records) for record in _sample(group)]
    active = [each for each in sampled if each < 0 or _state(snapshots.get(each)) == "active"]
    found = holders.find(active) if active else {}

    def notes(group: list[AllocationRecord]) -> list[str]:
        causes = [
            cause
            for record in _sample(group)
            for cause in _causes(record.id, snapshots.get(record.id), found.get(record.id))
        ]
        return [line for cause in dict.fromkeys(causes) for line in cause.splitlines()]

    return accounting.describe(records, notes, indent)


def _sample(group: list[AllocationRecord]) -> list[AllocationRecord]:
    return group[:_HOLDERS_IN_A_GROUP]


def _state(snapshot: _C.Snapshot | None) -> str:
    return snapshot.state if snapshot else "freed"


def _causes(buffer: int, snapshot: _C.Snapshot | None, found: holders.Holders | None) -> list[str]:
    if found is None:
        return [why_unfreed(snapshot) if snapshot else "released a moment ago"]
    causes = [
        f"held by {first}" + "".join(f"\n  -> {line}" for line in rest)
        for first, *rest in found.paths
    ]
    if found.more:
        causes.append("and by more")
    unwaited = compat.count_unwaited_works()
    collectives = [
        f"collective never waited on: {known.unwaited}\n"
        "  torch's work registry keeps its tensor until wait_tensor() is called"
        for known in storages.tracked.copy().values()
        if known.id == buffer and known.unwaited and unwaited
    ]
    if not collectives and (not causes or (snapshot and snapshot.leases > len(found.leases))):
        causes.append(_UNSEEN)
        if unwaited:
            causes.append(
                f"torch's work registry has {count_of(unwaited, 'collective')} never waited on; "
                'assert_no_leaks(track="all") gives the line if one of them is the holder'
            )
    return collectives + causes


def why_unfreed(snapshot: _C.Snapshot) -> str:
    """For an allocation that this rank has released."""
    if snapshot.state == "cached":
        return f"cached by {context.pools.get(snapshot.pool, 'a MemPool')}; call its empty_cache()"
    if snapshot.works:
        where = _lines(snapshot.works)
        return f"pending: it has the result of the Work from {where}; wait for that, or drop it"
    if snapshot.graphs:
        where = _lines(snapshot.graphs)
        return f"pending: a CUDA graph captured it at {where}; it is freed once that is destroyed"
    if snapshot.holders:
        return f"pending: released here, and still held by {name_ranks(snapshot.holders)}"
    if snapshot.was_lent:
        return "pending: it was sent to another process, which holds it or has yet to receive it"
    return "pending: released here; the next collective allocation or collect() asks the peers"


def _lines(sites: list[str]) -> str:
    return " and ".join(dict.fromkeys(site or "an unknown line" for site in sites))


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as ``"rank 1, rank 2"``; many become ``"ranks 0-511, 600"``."""
    if len(ranks) <= 4:
        return ", ".join(f"rank {rank}" for rank in ranks)
    members = set(ranks)
    firsts = [rank for rank in sorted(members) if rank - 1 not in members]
    lasts = [rank for rank in sorted(members) if rank + 1 not in members]
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"ranks {', '.join(runs)}"
