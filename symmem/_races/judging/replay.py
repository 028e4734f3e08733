"""Plays the events, which must come in an order in which they could have happened."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .. import regions
from ..events import (
    ACQUIRES,
    ATOMIC,
    LOADS,
    ORDINARY,
    READ,
    RELEASES,
    REPLACES,
    STORES,
    WRITE,
    Buffer,
    Change,
    Condition,
    Event,
    Label,
    Program,
    Ticket,
    Touch,
)
from .clocks import Clock, Stamp, SyncPoint, Timeline, merged
from .matching import CallMatcher, Match
from .shadow import Access, Race, Shadow
from .transfers import Transfers
from .words import WordHistories, WordHistory, test_of

#: A sweep visits all that is remembered, so it comes after that many events and this many more.
_EVENTS_BETWEEN_SWEEPS = 1000


@dataclass(slots=True)
class _BegunCall:
    """A collective or a message that has begun."""

    began: Clock
    position: tuple[int, int]
    orders: dict[int, SyncPoint]
    group: Hashable
    match: Match


@dataclass(slots=True)
class _RankState:
    timeline: Timeline
    #: While a kernel runs: the moment of its launch, what only its end acquires, and the programs
    #: that have acted.
    launch: Timeline | None = None
    landing: Timeline | None = None
    programs: dict[Program, Timeline] = field(default_factory=dict)
    calls: dict[int, _BegunCall] = field(default_factory=dict)
    transfers: Transfers = field(default_factory=Transfers)


class Replay:
    def __init__(self, size: int, report: Callable[[Race], None]) -> None:
        self._ranks = [_RankState(Timeline(rank)) for rank in range(size)]
        self._report = report
        #: Why the check cannot judge, with the ranks that said so. The judge empties this.
        self.reasons: dict[str, set[int]] = {}
        self._shadow = Shadow()
        self._words = WordHistories()
        self._matcher = CallMatcher()
        self._next_tickets: dict[int, int] = {}
        self._serials = itertools.count()
        self._until_sweep = _EVENTS_BETWEEN_SWEEPS

    def is_ready(self, rank: int, event: Event) -> bool:
        """Whether the other ranks' events that this event depends on have been played."""
        if event[0] == "end":
            return self._ranks[rank].calls[event[3]].match.has(event[4])
        if event[0] == "atomic" and (ticket := event[3]):
            return bool(ticket[1] <= self._next_tickets.get(ticket[0], 0))
        return True

    def play(self, rank: int, event: Event) -> None:
        state, program = self._ranks[rank], event[2]
        actor = state.timeline
        if program is not None:
            if program not in state.programs:
                state.programs[program] = Timeline(rank, state.launch)
            actor = state.programs[program]
        getattr(self, event[0])(actor, *event[3:])
        self._until_sweep -= 1
        if not self._until_sweep:
            self._sweep()

    def order_all(self, labels: list[Label]) -> None:
        timelines = [each.timeline for each in self._ranks]
        released = merged({}, *(each.release() for each in timelines))
        for timeline, label in zip(timelines, labels, strict=True):
            self._acquire(timeline, released, label)
            timeline.collectives = timeline.accesses = 0

    # Each of these methods plays the event of its name.

    def access(self, actor: Timeline, label: Label, touches: list[Touch]) -> None:
        self._touch(actor, label, touches, actor.now())

    def unseen(self, actor: Timeline, reason: str) -> None:
        self.reasons.setdefault(reason, set()).add(actor.rank)

    def begin(
        self,
        actor: Timeline,
        number: int,
        channel: Hashable,
        members: int,
        group: Hashable,
        label: Label,
        reads: list[Touch],
    ) -> None:
        """A receive from any source begins twice, the second time when its channel is known."""
        self._touch(actor, label, reads, actor.now(), group)
        calls, released = self._ranks[actor.rank].calls, actor.release()
        match = self._matcher.begin(channel, members, actor.rank, released)
        position = actor.collectives, actor.accesses
        calls.setdefault(number, _BegunCall(released, position, actor.orders, group, match))
        calls[number].match = match

    def end(
        self,
        actor: Timeline,
        number: int,
        sources: tuple[int, ...],
        label: Label,
        parts: list[tuple[Touch, list[tuple[int, ...]]]],
    ) -> None:
        """Ends a call, so that the rank comes after ``sources``. Each part may have been touched as
        soon as the rank, and all the ranks in one of the part's sets, had begun.
        """
        call = self._ranks[actor.rank].calls.pop(number)
        self._acquire(actor, call.match.released_by(sources), label)
        for touch, enablers in parts:
            access = Access(
                *(actor.now(), actor.rank, touch[0], label, call.group),
                *(touch[1], call.position, call.orders),
            )
            for ranks in enablers:
                self._check(access, touch, merged(call.began, call.match.released_by(ranks)))
            self._shadow.add(access, touch, actor.clock)
        if call.group is not None:
            actor.collectives, actor.accesses = actor.collectives + 1, 0

    def atomic(
        self,
        actor: Timeline,
        ticket: Ticket | None,
        label: Label,
        buffer: Buffer,
        size: int,
        changes: list[Change],
        effect: int,
        condition: Condition | None,
    ) -> None:
        """Plays one operation on words of ``size`` bytes, or a wait for a ``condition``."""
        if ticket:
            self._next_tickets[ticket[0]] = max(self._next_tickets.get(ticket[0], 0), ticket[1] + 1)
        words = [(self._words.at(buffer, at, old), old, new) for at, old, new in changes]
        if effect & (LOADS | ACQUIRES):
            found = [
                word.released
                if old != new
                else word.released_to(actor.clock, test_of(condition or ("==", old, False), size))
                for word, old, new in words
            ]
            later = None if effect & ACQUIRES else self._ranks[actor.rank].landing
            for released in {id(each): each for each in found}.values():
                self._acquire(later or actor, released, label)
        if buffer[1] != ORDINARY:
            touched = regions.of_runs([at for at, _, _ in changes], [size] * len(changes))
            kind = ATOMIC | (WRITE if effect & STORES else READ)
            self._touch(actor, label, [(kind, buffer, touched)], actor.now())
        if effect & STORES:
            self._store(actor, buffer[0], words, effect)

    def launch(self, actor: Timeline) -> None:
        state = self._ranks[actor.rank]
        state.launch, state.landing = actor.fork(), actor.fork()

    def land(self, actor: Timeline) -> None:
        """The kernel has ended."""
        state = self._ranks[actor.rank]
        for program in (*state.programs.values(), *filter(None, [state.launch, state.landing])):
            actor.join(program)
        state.launch, state.landing, state.programs = None, None, {}
        state.transfers.retire(actor)

    def transfer(
        self, actor: Timeline, label: Label, touches: list[Touch], to: int | None, signalled: bool
    ) -> None:
        """Plays a put ``to`` a rank, or a get, that is not complete on return."""
        stamp = self._ranks[actor.rank].transfers.issue(actor, to, signalled=signalled)
        self._touch(actor, label, touches, stamp)

    def fence(self, actor: Timeline) -> None:
        self._ranks[actor.rank].transfers.fence(actor)

    def quiet(self, actor: Timeline) -> None:
        self._ranks[actor.rank].transfers.quiet(actor)

    def _touch(
        self,
        actor: Timeline,
        label: Label,
        touches: list[Touch],
        stamp: Stamp,
        group: Hashable = None,
    ) -> None:
        actor.accesses += 1
        position = actor.collectives, actor.accesses
        for touch in touches:
            kind, buffer, _ = touch
            access = Access(stamp, actor.rank, kind, label, group, buffer, position, actor.orders)
            self._check(access, touch, actor.clock)
            self._shadow.add(access, touch, actor.clock)

    def _check(self, access: Access, touch: Touch, clock: Clock) -> None:
        for race in self._shadow.races_of(access, touch, clock):
            self._report(race)

    def _acquire(self, actor: Timeline, released: Clock, label: Label) -> None:
        actor.acquire(released, SyncPoint(next(self._serials), actor.rank, label))

    def _store(
        self, actor: Timeline, owner: int, words: list[tuple[WordHistory, int, int]], effect: int
    ) -> None:
        stamp, state = actor.now(), self._ranks[actor.rank]
        own = state.transfers.arriving_before(actor, owner)
        if effect & RELEASES:
            own = merged(actor.release(), own)
        elif state.launch:
            own = merged(state.launch.clock, own)
        # The words of a block mostly have one past, and then share one clock.
        pasts = {id(word.released): word.released for word, _, _ in words}
        futures = {
            key: own if effect & REPLACES else merged(past, own) for key, past in pasts.items()
        }
        for word, _, new in words:
            word.write(new, stamp, futures[id(word.released)])

    def _sweep(self) -> None:
        """Forgets what comes before everything that is still to be played."""
        horizon = []
        for state in self._ranks:
            horizon.append((state.launch or state.timeline).clock)
            horizon += [call.began for call in itertools.islice(state.calls.values(), 1)]
        left = self._shadow.forget(horizon) + self._words.forget(horizon)
        self._until_sweep = left + _EVENTS_BETWEEN_SWEEPS
