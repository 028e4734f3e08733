"""An access as the judge remembers it, and which two may not be left unordered."""

from collections.abc import Hashable
from typing import NamedTuple

from ..events import ADD, ATOMIC, POLL, POLLABLE, SET, WRITE, Buffer, Label
from .clocks import Stamp
from .timelines import Place, SyncPoint, scope_between


class AccessContext(NamedTuple):
    """Where an actor was when it made an access, for reports. ``Timeline`` explains the fields."""

    place: Place
    position: tuple[int, int]
    orders: dict[int, SyncPoint]
    last_wait: Label | None
    #: When a transfer was issued. For any other access, this is its stamp.
    issued: Stamp


class Access(NamedTuple):
    stamp: Stamp
    #: This number counts up through the replay.
    serial: int
    rank: int
    kind: int
    scope: int
    label: Label
    #: The group, for a collective. A group's collectives run in order, even with no wait between.
    group: Hashable
    buffer: Buffer
    context: AccessContext


class Race(NamedTuple):
    #: This access was played first.
    one: Access
    other: Access
    start: int
    end: int


def needs_only_scope(one: Access, other: Access) -> bool:
    """Whether the two may be unordered, given that the scope of each includes the other."""
    either = one.kind | other.kind
    if one.kind & other.kind & ATOMIC:
        return not (either & SET and either & ADD)
    return bool(either & POLL and either & POLLABLE)


def conflict(one: Access, other: Access) -> bool:
    if not (one.kind | other.kind) & WRITE:
        return False
    if one.rank == other.rank and one.group is not None and one.group == other.group:
        return False
    in_scope = min(one.scope, other.scope) >= scope_between(one.rank, other.rank)
    return not (in_scope and needs_only_scope(one, other))
