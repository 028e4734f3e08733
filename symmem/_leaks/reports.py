"""Writes a report: a summary by holder, then the largest allocations with their paths."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from .._base import _C, compat
from .._base.units import count_of, format_bytes, name_ranks
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from . import holders, storages

_HOLDERS_IN_A_SUMMARY = 5
_ENTRIES_FOR_A_HOLDER = 3
#: The lines for entries under a summary, and without one. The first entry is always shown.
_LINES_OF_DETAIL, _LINES_IN_ALL = 22, 32
_HOLDERS_NAMED_IN_A_TRACE = 200
_UNSEEN = (
    f"held by {holders.UNSEEN}: native code such as autograd, "
    "an unfinished collective or a DLPack consumer"
)
_UNTRACED = "not traced, as there are so many that no variable leads to"

Records = Sequence[AllocationRecord]


def _amount(records: Records) -> str:
    total = format_bytes(sum(record.nbytes for record in records))
    return f"{total} in {count_of(len(records), 'allocation')}"


@dataclasses.dataclass(frozen=True)
class Measure:
    """How a summary ranks its holders, and what it says of each one's allocations."""

    weight: Callable[[AllocationRecord], int] = lambda record: record.nbytes
    words: Callable[[Records], str] = _amount


_SIZE = Measure()
#: A function such as ``listing``.
Lister = Callable[..., str]


def listing(records: Records, measure: Measure = _SIZE) -> str:
    """Lists allocations and holders for an error: indented, and summarized if there are several."""
    return listing_and_blame(records, measure)[0]


def listing_and_blame(records: Records, measure: Measure = _SIZE) -> tuple[str, bool]:
    """Gives ``listing``, and whether the user's variables or cycles are known to be at fault."""

    def read(found: _Findings) -> tuple[list[str], bool]:
        return found.lines(measure, True), found.blames_the_user

    lines, blames_the_user = _investigate(records, read, False)
    return "\n".join(f"  {line}" for line in lines), blames_the_user


def explanation(records: Records) -> str:
    """Lists allocations with all of their holders. It summarizes only what is too long to show."""
    return "\n".join(_investigate(records, lambda found: found.lines(_SIZE, False), True))


def holder_of_each(records: Records) -> dict[int, str]:
    """Maps the ids of what the largest holders hold to a line such as "held by local x"."""

    def read(found: _Findings) -> dict[int, str]:
        named = [
            (share.cause(), share.records)
            for share in found.shares(_SIZE)[:_HOLDERS_NAMED_IN_A_TRACE]
            if share.records[0].id in found.active
        ]
        return {record.id: cause for cause, held in named for record in held}

    return _investigate(records, read, False)


def _investigate(
    records: Records, read: Callable[["_Findings"], holders.T], thorough: bool
) -> holders.T:
    snapshots = {
        record.id: snapshot for record, snapshot in accounting.snapshots(context.heaps.matching())
    }
    alive = storages.ordinary_ids()
    alive.update(key for key, snapshot in snapshots.items() if snapshot.state == "active")
    active = {record.id for record in records if record.id in alive}
    # With several leases, only a search of everything shows that none of them is native.
    thorough |= any(snapshots[each].leases > 1 for each in active if each > 0)
    return holders.search(
        active, lambda found: read(_Findings(records, snapshots, active, found)), thorough=thorough
    )


@dataclasses.dataclass
class _Holding:
    """The allocations that one holder, or one other cause, keeps."""

    cause: Callable[[], str]
    records: list[AllocationRecord]


class _Findings:
    def __init__(
        self,
        records: Records,
        snapshots: Mapping[int, _C.Snapshot],
        active: set[int],
        search: holders.HolderSearch,
    ) -> None:
        self._records = {record.id: record for record in records}
        self._snapshots = snapshots
        self.active = active
        self._search = search
        self.blames_the_user = search.blames_the_user and len(active) == len(records)
        self._works = compat.count_unwaited_works()
        self._unwaited = {
            known.id: f"collective never waited on: {known.unwaited}"
            for known in storages.tracked.copy().values()
            if known.unwaited and self._works and known.id in active
        }

    def shares(self, measure: Measure) -> list[_Holding]:
        """Divides the allocations among their causes, largest first."""
        rest = self._records.copy()
        wanted = [each for each in rest if each in self.active and each not in self._unwaited]
        shares = [
            _Holding(
                lambda name=holder.name: f"held by {name()}",  # type: ignore[misc]
                [rest.pop(buffer) for buffer in holder.buffers],
            )
            for holder in self._search.holders(wanted)
        ]
        by_cause = collections.defaultdict(list)
        for buffer, record in rest.items():
            if buffer in self._unwaited:
                cause = f"held by a {self._unwaited[buffer]}"
            elif buffer in self.active:
                cause = _UNTRACED if self._search.is_sampled else f"held by {holders.UNSEEN}"
            else:
                cause = self._why_inactive(buffer)
            by_cause[cause].append(record)
        shares += [_Holding(cause.__str__, held) for cause, held in by_cause.items()]
        return sorted(
            shares, key=lambda share: (-sum(map(measure.weight, share.records)), _age(share))
        )

    def lines(self, measure: Measure, in_error: bool) -> list[str]:
        count = len(self._records)
        may_show_each = measure is _SIZE and (count == 1 or not in_error)
        if may_show_each and len(groups := accounting.alike(self._records.values())) == count:
            lines, shown = self._entries(groups, _LINES_IN_ALL, 4)
            if shown == count:
                return lines

        shares = self.shares(measure)
        shares.sort(key=lambda share: share.cause == _UNTRACED.__str__)
        largest, others = shares[:_HOLDERS_IN_A_SUMMARY], shares[_HOLDERS_IN_A_SUMMARY:]
        lines = [f"{measure.words(share.records)} {share.cause()}" for share in largest]
        if others:
            held = [record for share in others for record in share.records]
            lines.append(f"{measure.words(held)} with {count_of(len(others), 'other holder')}")
        # Each holder's largest entry comes before any holder's second.
        ranked = [accounting.alike(share.records)[:_ENTRIES_FOR_A_HOLDER] for share in largest]
        groups = [each for row in itertools.zip_longest(*ranked) for each in row if each]
        details, shown = self._entries(groups, _LINES_OF_DETAIL, 2)
        if count > shown:
            details.append(f"and {count_of(count - shown, 'more allocation')}")
        return [*lines, "The largest of them:", *(f"  {line}" for line in details)]

    def _entries(
        self, groups: Sequence[Records], room: int, most_paths: int
    ) -> tuple[list[str], int]:
        """Returns the lines of as many groups as fit, and the number of allocations in those."""
        lines: list[str] = []
        shown = 0
        for group in groups:
            entry = accounting.entry(group)
            for cause in self._causes(group[0].id, most_paths, room - len(entry)):
                entry += [f"  {line}" for line in cause]
            if lines and len(lines) + len(entry) > room:
                break
            lines += entry
            shown += len(group)
        return lines, shown

    def _causes(self, buffer: int, most_paths: int, room: int) -> list[list[str]]:
        if buffer not in self.active:
            return [[self._why_inactive(buffer)]]
        found, snapshot = self._search.paths(buffer), self._snapshots.get(buffer)
        causes: list[list[str]] = []
        for first, *rest in found.paths[:most_paths]:
            room -= 1 + len(rest)
            if room >= 0 or not causes:
                causes.append([f"held by {first}", *(f"  -> {line}" for line in rest)])
        if found.more or len(causes) < len(found.paths):
            causes.append(["and by more"])
        if buffer in self._unwaited:
            advice = "  torch's work registry keeps its tensor until wait_tensor() is called"
            return [[self._unwaited[buffer], advice], *causes]
        if not causes and self._search.is_sampled:
            return [[_UNTRACED]]
        if not causes or (snapshot and snapshot.leases > found.leases):
            causes.append([_UNSEEN])
            if self._works:
                causes[-1].append(
                    f"torch's work registry has {count_of(self._works, 'collective')} never waited "
                    'on; assert_no_leaks(track="all") gives the line if one of them is the holder'
                )
        return causes

    def _why_inactive(self, buffer: int) -> str:
        snapshot = self._snapshots.get(buffer)
        return why_unfreed(snapshot) if snapshot else "released a moment ago"


def _age(share: _Holding) -> int:
    return min(abs(record.id) for record in share.records)


def why_unfreed(snapshot: _C.Snapshot) -> str:
    """Says why an allocation that this rank has released is not yet free."""
    if snapshot.state == "cached":
        return f"cached by {context.pools.get(snapshot.pool, 'a MemPool')}; call its empty_cache()"
    if snapshot.works:
        where = _lines(snapshot.works)
        return f"pending: it has the result of the Work from {where}; wait for that, or drop it"
    if snapshot.graphs:
        where = _lines(snapshot.graphs)
        return f"pending: a CUDA graph captured it at {where}; it is freed once that is destroyed"
    if snapshot.only_children:
        return f"pending: released here, and still held by {_name_children(snapshot.children)}"
    if snapshot.holders:
        return f"pending: released here, and still held by {name_ranks(snapshot.holders)}"
    if snapshot.was_lent:
        return "pending: it was sent to another process, which holds it or has yet to receive it"
    return "pending: released here; the next collective allocation or collect() asks the peers"


def _name_children(process_ids: list[int]) -> str:
    """A child that has not run yet has not told its id."""
    known = ", ".join(f"pid {each}" for each in sorted(process_ids) if each)
    who = "a forked child" if len(process_ids) == 1 else f"{len(process_ids)} forked children"
    return f"{who} ({known})" if known else who


def _lines(sites: list[str]) -> str:
    return " and ".join(dict.fromkeys(site or "an unknown line" for site in sites))
