"""Writes the text of a ``RaceError``."""

from collections.abc import Collection

from ..._base.units import name_ranks
from ..events import ATOMIC, READ, UNTIL_QUIET, UNTIL_WAITED, WHILE_EXPORTED, WRITE, Label
from .clocks import SyncPoint
from .shadow import Access, Race

_MOST_LISTED = 10
_KINDS = {READ: "read", WRITE: "write", ATOMIC: "atomic read", ATOMIC | WRITE: "atomic write"}


def describe(races: Collection[Race]) -> str:
    count = "1 race" if len(races) == 1 else f"{len(races)} races"
    entries = [_entry(race) for race in list(races)[:_MOST_LISTED]]
    if len(races) > _MOST_LISTED:
        entries.append(f"  and {len(races) - _MOST_LISTED} more")
    return "\n".join([f"{count} in symmetric memory:", *entries])


def unjudged(reasons: dict[str, set[int]]) -> str:
    lines = [f"  {name_ranks(sorted(ranks))}: {reason}" for reason, ranks in reasons.items()]
    return "\n".join(["the race check cannot judge this program:", *lines[:_MOST_LISTED]])


def unpaired(call: Label) -> str:
    return (
        f"the {call[0]} at {call[1]} has no partner inside the check, which pairs calls by "
        "counting; start and end the check where no call or message is under way"
    )


def _entry(race: Race) -> str:
    orders = [race.one.orders.get(race.other.rank), race.other.orders.get(race.one.rank)]
    last = max(filter(None, orders), default=None)
    first, second = sorted((race.one, race.other), key=lambda each: _intended_place(each, last))
    return "\n    ".join(
        [
            f"  {_bytes(race)}",
            *map(_access, (first, second)),
            *([] if first.rank == second.rank else [_order(last)]),
            f"to mend it: {_mend(first, second)}",
        ]
    )


def _intended_place(access: Access, last: SyncPoint | None) -> tuple[object, ...]:
    """Ranks mostly run the same code, so the access that is less far into it was meant to be first.
    Failing that, a line above the last barrier is in a loop's next round. Then a write is first.
    """
    file, _, line = access.label[1].rpartition(":")
    same, _, other = last.label[1].rpartition(":") if last else ("", "", "")
    is_above = file == same and (len(line), line) < (len(other), other)
    return access.position, is_above, not access.kind & WRITE


def _bytes(race: Race) -> str:
    owner = race.one.buffer[0]
    _, _, site, pad = (race.other if race.other.rank == owner else race.one).buffer
    what, start = ("signal pad", pad) if race.start >= pad else ("copy", 0)
    return (
        f"bytes {race.start - start} to {race.end - start} of rank {owner}'s {what} of the tensor "
        f"allocated at {site}"
    )


def _access(access: Access) -> str:
    name, site, lasts = access.label
    operation = f"{name}, {lasts}" if lasts else name
    return f"{_KINDS[access.kind]} by rank {access.rank} at {site} ({operation})"


def _order(last: SyncPoint | None) -> str:
    if last is None:
        return "last ordered by the start of the check"
    return f"last ordered by {last.label[0]} at {last.label[1]}, on rank {last.rank}"


def _mend(first: Access, second: Access) -> str:
    for name, site, lasts in (first.label, second.label):
        if lasts == WHILE_EXPORTED:
            return (
                f"the check cannot see when the {name} export from {site} is used, so export a "
                "clone(), or drop the export before the ranks next synchronize"
            )
    if first.rank == second.rank:
        call, other = (first, second) if first.label[2] == UNTIL_WAITED else (second, first)
        return f"wait for the {call.label[0]} before {other.label[1]}"
    name, site, lasts = first.label
    moment = f"waiting for the {name} at {site}" if lasts == UNTIL_WAITED else site
    barrier = "barrier_all(), or quiet() and a signal," if lasts == UNTIL_QUIET else "a barrier"
    if site == second.label[1]:
        return f"{barrier} between the two ranks' turns at {site}, or bytes of its own for each"
    return f"{barrier} after {moment} and before {second.label[1]}"
