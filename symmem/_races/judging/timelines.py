"""The actors that run the user's code: a rank's host, its streams, and its kernels' programs."""

import copy
from collections.abc import Collection, Hashable
from typing import NamedTuple, TypeAlias

from ..events import ACQUIRES, ALL_RANKS, ONE_PROGRAM, ONE_RANK, RELEASES, SEQUENTIAL, Label
from .clocks import NOTHING, Agent, Clock, Stamp, merged

#: What a strong read has found released: by its own rank's actors, and to all.
Released: TypeAlias = tuple[Clock | None, Clock | None]


def scope_between(rank: int, other: int) -> int:
    """The narrowest scope that includes two different actors of these ranks."""
    return ONE_RANK if rank == other else ALL_RANKS


class SyncPoint(NamedTuple):
    """An operation through which one rank came after another, for reports."""

    #: This number counts up through the replay.
    serial: int
    rank: int
    label: Label


class Place(NamedTuple):
    """Tells an actor from the others of its rank, for reports. The host has none of the three."""

    stream: str | None = None
    launch: int | None = None
    program: Hashable = None


class Timeline:
    """A host or a stream."""

    __slots__ = (
        "accesses",
        "agent",
        "clock",
        "collectives",
        "last_wait",
        "orders",
        "place",
        "rank",
    )

    def __init__(self, rank: int, place: Place) -> None:
        self.rank, self.place = rank, place
        self.agent = Agent(rank)
        self.clock = Clock({self.agent: 1})
        #: The latest sync point with each rank. Accesses share the dict, so it is never changed.
        self.orders: dict[int, SyncPoint] = {}
        #: How far the actor is in its code: so many collectives, and so many accesses since.
        self.collectives = self.accesses = 0
        #: The last poll of a program, for reports.
        self.last_wait: Label | None = None

    def now(self) -> Stamp:
        return self.agent, self.clock.ticks[self.agent]

    def release(self) -> Clock:
        """Returns a clock that covers all that this actor has done, and nothing that it will do."""
        released = self.clock.copy()
        self.clock.ticks[self.agent] += 1
        return released

    def acquire(self, released: Clock, order: SyncPoint) -> None:
        if released is not NOTHING and (news := self._merge(released)):
            self.orders = self.orders | {agent.rank: order for agent in news}

    def take(self, released: Released, scope: int, order: SyncPoint) -> None:
        """Acquires what a read has found, as far as its ``scope`` reaches."""
        for each in filter(None, released[:scope]):
            self.acquire(each, order)

    def _merge(self, released: Clock) -> list[Agent]:
        return self.clock.merge_flat(released)

    def follow(self, snapshot: "Timeline") -> None:
        self._merge(snapshot.clock)
        self.take_place_of(snapshot)

    def take_place_of(self, other: "Timeline") -> None:
        """Takes on what reports say of an actor that this one comes after."""
        if other.orders is not self.orders:
            later = {
                rank: order
                for rank, order in other.orders.items()
                if rank not in self.orders or self.orders[rank].serial < order.serial
            }
            self.orders = self.orders | later if later else self.orders
        self.collectives, self.accesses = max(
            (self.collectives, self.accesses), (other.collectives, other.accesses)
        )

    def snapshot(self) -> "Timeline":
        """Returns an actor that stays where this one is now, and can stand in for it."""
        other = Timeline(self.rank, self.place)
        other.agent, other.clock = self.agent, self.release()
        other.take_place_of(self)
        return other

    def join(self, programs: Collection["ProgramTimeline"]) -> None:
        """Waits for a kernel's end, which acquires what its programs have only loaded."""
        together = Clock()
        for program in programs:
            program.acquire_what_was_loaded(ALL_RANKS)
            program.agent.successor = program.copies.successor = self.now()
            self.take_place_of(program)
            together.merge(Clock(None, program.clock.bases))
        ticks = together.ticks
        for program in programs:
            for agent, tick in program.clock.ticks.items():
                ticks[agent] = max(ticks.get(agent, 0), tick)
        self._merge(together)


class Reach:
    """How widely a strong access orders its actor's other accesses, for reports. A read's widens
    at a later fence, and holds ``since`` then.
    """

    __slots__ = ("fence", "scope", "since")

    def __init__(self, scope: int, fence: Label | None = None) -> None:
        self.scope, self.fence = scope, fence
        self.since: Stamp | None = None


class ScFence(NamedTuple):
    """PTX's ``fence.sc``, with all that came before it."""

    stamp: Stamp
    scope: int
    past: Clock


class ProgramTimeline(Timeline):
    """A program, whose relaxed accesses order others only with the help of fences."""

    __slots__ = (
        "copies",
        "fenced",
        "last_fence",
        "last_put",
        "loaded",
        "overwritten",
        "reaches",
        "releases",
        "sc_fence",
        "visible",
    )

    def __init__(self, launch: Timeline, place: Place) -> None:
        super().__init__(launch.rank, place)
        self.take_place_of(launch)
        start = Clock(None, {launch.agent: launch.clock.ticks})
        self.clock.bases = start.bases
        #: What a relaxed write releases to the rank's own actors, and to all.
        self.fenced = start, start
        #: The same, for the words to which the program has made a release.
        self.releases: dict[Hashable, tuple[Clock, Clock]] = {}
        #: The fence since which the program has done nothing that a fence would release.
        self.last_fence = Reach(ALL_RANKS)
        #: What reads have found but not acquired, from the rank's own actors and from all.
        self.loaded: tuple[dict[Clock, SyncPoint], dict[Clock, SyncPoint]] = {}, {}
        self.reaches: list[Reach] = []
        #: The agent of the reads that NVSHMEM's copies complete before they return. Those need no
        #: fence before a signal.
        self.copies = Agent(launch.rank)
        self.last_put = NOTHING
        #: The program's last ``fence.sc``, and those of the readers that have missed its writes.
        self.sc_fence: ScFence | None = None
        self.overwritten: dict[Agent, ScFence] = {}
        #: Its strong reads cannot miss the writes that this covers. That orders no other access.
        self.visible = NOTHING

    def _merge(self, released: Clock) -> list[Agent]:
        if news := self.clock.merge(released):
            self.needs_a_fence()
        return news

    def take(self, released: Released, scope: int, order: SyncPoint) -> None:
        """The rest is left for a fence."""
        super().take(released, scope, order)
        for loaded, each in zip(self.loaded[scope:], released[scope:], strict=True):
            if each:
                loaded.setdefault(each, order)
                self.needs_a_fence()

    def fork(self) -> "ProgramTimeline":
        """Returns a copy that acquires apart from this program from now on."""
        other = copy.copy(self)
        other.go_back_to(self)
        other.reaches = []
        return other

    def go_back_to(self, fork: "ProgramTimeline") -> None:
        """Knows of the other actors only what the fork does."""
        self.clock, own = fork.clock.copy(), self.now()
        self.clock.ticks.update([own])
        self.orders, self.loaded = fork.orders, (fork.loaded[0].copy(), fork.loaded[1].copy())

    def needs_a_fence(self) -> None:
        self.last_fence = _NO_FENCE

    def fence(self, label: Label, effect: int, scope: int) -> None:
        if effect & ACQUIRES:
            self.acquire_what_was_loaded(scope, label)
        if effect & RELEASES and scope > ONE_PROGRAM:
            stamp, released = self.now(), self.release()
            if effect & SEQUENTIAL:
                self._follow_fences(ScFence(stamp, scope, released))
            self.fenced = released, released if scope == ALL_RANKS else self.fenced[1]
        if effect & RELEASES and scope >= self.last_fence.scope:
            self.last_fence = Reach(scope, label)

    def _follow_fences(self, own: ScFence) -> None:
        """All ``fence.sc`` are in one order. A reader that missed a write made before this one must
        have had its own earlier. Any other order among them is chance, and counts for nothing.
        """
        self.sc_fence = own
        for reader, other in list(self.overwritten.items()):
            if min(own.scope, other.scope) >= scope_between(self.rank, reader.rank):
                self.visible = merged(self.visible, self.overwritten.pop(reader).past)

    def acquire_what_was_loaded(self, scope: int, fence: Label | None = None) -> None:
        for loaded in self.loaded[:scope]:
            for released, order in loaded.items():
                self.acquire(released, order)
            loaded.clear()
        for reach in self.reaches:
            if reach.scope < scope or not reach.since:
                reach.scope, reach.fence, reach.since = scope, fence, self.now()
        if scope == ALL_RANKS:
            self.reaches.clear()

    def stamp_a_copy(self) -> Stamp:
        tick = self.clock.ticks[self.copies] = self.clock.ticks.get(self.copies, 0) + 1
        return self.copies, tick

    def released_by_write(
        self, word: Hashable, now: Clock, release_scope: int
    ) -> tuple[Clock, Clock]:
        """What a strong write releases to the rank's own actors, and to all."""
        if release_scope == ALL_RANKS:
            self.releases[word] = now, now
            return now, now
        to_own, to_all = self.fenced
        earlier = self.releases.get(word, (NOTHING, NOTHING))
        if release_scope == ONE_RANK:
            earlier = self.releases[word] = now, earlier[1]
        tick = now.ticks.get(self.copies)
        copies = Clock({self.copies: tick}) if tick else NOTHING
        widest = merged(to_all, earlier[1], copies)
        if to_own is to_all and earlier[0] is earlier[1]:
            return widest, widest
        return merged(to_own, earlier[0], copies), widest


_NO_FENCE = Reach(ONE_PROGRAM)
