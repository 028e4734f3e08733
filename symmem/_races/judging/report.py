"""Writes the text of a ``RaceError``."""

from collections.abc import Sequence

from ..._base.units import name_ranks
from ..events import ATOMIC, READ, WRITE, Label
from . import advice
from .accesses import Access, Race
from .timelines import SyncPoint

_MOST_LISTED = 10
_THREADS = (
    "a rank's threads are ordered only by start, join, futures, locks, queues, events and the "
    "like; the check cannot see a plain variable, a pipe, or a lock's method bound before it began"
)
_KINDS = {READ: "read", WRITE: "write", ATOMIC: "atomic read", ATOMIC | WRITE: "atomic write"}


def describe(entries: Sequence[str]) -> str:
    count = "1 race" if len(entries) == 1 else f"{len(entries)} races"
    more = [f"  and {len(entries) - _MOST_LISTED} more"] if len(entries) > _MOST_LISTED else []
    return "\n".join([f"{count} in symmetric memory:", *entries[:_MOST_LISTED], *more])


def unjudged(reasons: dict[str, set[int]]) -> str:
    lines = [f"  {name_ranks(sorted(ranks))}: {reason}" for reason, ranks in reasons.items()]
    return "\n".join(["the race check cannot judge this program:", *lines[:_MOST_LISTED]])


def unpaired(call: Label) -> str:
    return (
        f"the {call[0]} at {call[1]} has no partner inside the check, which pairs calls by "
        "counting; start and end the check where no call or message is under way"
    )


def entry(race: Race, special_advice: str | None, *, has_threads: bool) -> str:
    first, second = race.one, race.other
    orders = [first.context.orders.get(second.rank), second.context.orders.get(first.rank)]
    last, is_one_rank = max(filter(None, orders), default=None), first.rank == second.rank
    if not (special_advice or is_one_rank):
        first, second = sorted((first, second), key=lambda each: _intended_place(each, last))
        if advice.awaits(first, second) and not second.context.last_wait:
            first, second = second, first
    return "\n    ".join(
        [
            f"  {_bytes(race)}",
            *(_access(each, names_program=is_one_rank) for each in (first, second)),
            *([] if is_one_rank else [_order(last)]),
            f"to mend it: {special_advice or advice.in_general(first, second)}",
            *([_THREADS] if has_threads and not is_one_rank else []),
        ]
    )


def _intended_place(access: Access, last: SyncPoint | None) -> tuple[object, ...]:
    """Ranks mostly run the same code, so the access that is less far into it was meant to be first.
    Failing that, a line above the last barrier is in a loop's next round. Then a write is first.
    """
    file, _, line = access.label[1].rpartition(":")
    same, _, other = last.label[1].rpartition(":") if last else ("", "", "")
    is_above = file == same and (len(line), line) < (len(other), other)
    return access.context.position, is_above, not access.kind & WRITE


def _bytes(race: Race) -> str:
    owner = race.one.buffer[0]
    _, _, site, pad = (race.other if race.other.rank == owner else race.one).buffer
    what, start = ("signal pad", pad) if race.start >= pad else ("copy", 0)
    return (
        f"bytes {race.start - start} to {race.end - start} of rank {owner}'s {what} of the tensor "
        f"allocated at {site}"
    )


def _access(access: Access, *, names_program: bool) -> str:
    (name, site, lasts), (stream, _, program) = access.label, access.context.place
    details = [name, lasts, f"in program {program}" if names_program and program else ""]
    operation = ", ".join(filter(None, [*details, stream and f"on {stream}"]))
    return f"{_KINDS[access.kind & (ATOMIC | WRITE)]} by rank {access.rank} at {site} ({operation})"


def _order(last: SyncPoint | None) -> str:
    if last is None:
        return "last ordered by the start of the check"
    return f"last ordered by {last.label[0]} at {last.label[1]}, on rank {last.rank}"
