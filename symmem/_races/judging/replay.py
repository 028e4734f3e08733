"""Plays the events, which must come in an order in which they could have happened."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from ..._runtime.observers import Attempt, Condition
from .. import regions
from ..events import (
    ACQUIRES,
    ADD,
    ADDS,
    ALL_RANKS,
    ATOMIC,
    FROM_FIRST_CALL,
    LOADS,
    ONE_PROGRAM,
    ORDINARY,
    POLL,
    POLLS,
    PUTS,
    READ,
    RELEASES,
    REPLACES,
    SET,
    STORES,
    UNTIL_WAITED,
    WRITE,
    Buffer,
    Change,
    Event,
    Label,
    Ticket,
    Touch,
    has_changed,
)
from . import advice, report
from .accesses import Access, AccessContext, Race
from .actors import Actors
from .clocks import NOTHING, Clock, Stamp, merged
from .flags import Flags
from .matching import CallMatcher, Match
from .observations import Observation
from .shadow import Shadow
from .timelines import ProgramTimeline, Reach, SyncPoint, Timeline
from .transfers import Transfers
from .words import StrongAccess, WordHistories

#: A sweep visits all that is remembered, so it comes after that many events and this many more.
_EVENTS_BETWEEN_SWEEPS = 1000
_REACHES = [Reach(scope) for scope in range(ALL_RANKS + 1)]


@dataclass(slots=True)
class _BegunCall:
    """A collective or a message that has begun."""

    began: Clock
    #: What the rank's other threads had done by then.
    of_threads: Clock
    context: AccessContext
    group: Hashable
    match: Match


@dataclass(slots=True)
class _RankState:
    actors: Actors
    calls: dict[int, _BegunCall] = field(default_factory=dict)
    transfers: Transfers = field(default_factory=Transfers)


class Replay:
    """``note`` is given each race, with a function that writes its entry for a report."""

    def __init__(self, size: int, note: Callable[[Race, Callable[[], str]], None]) -> None:
        self._ranks = [_RankState(Actors(rank)) for rank in range(size)]
        self._note = note
        #: Why the check cannot judge, with the ranks that said so. The judge empties this.
        self.reasons: dict[str, set[int]] = {}
        self._shadow = Shadow()
        self._words = WordHistories()
        self._flags = Flags(self.unseen)
        self._matcher = CallMatcher()
        self._next_tickets: dict[int, int] = {}
        self._next_serial = itertools.count().__next__
        self._until_sweep = _EVENTS_BETWEEN_SWEEPS

    def is_ready(self, rank: int, event: Event) -> bool:
        """Whether the other ranks' events that this event depends on have been played."""
        if event[0] == "end":
            return self._ranks[rank].calls[event[3]].match.has(event[4])
        if event[0] in ("atomic", "turn") and (ticket := event[3]):
            return bool(ticket[1] <= self._next_tickets.get(ticket[0], 0))
        return True

    def play(self, rank: int, event: Event) -> None:
        getattr(self, event[0])(self._ranks[rank].actors.named(event[2]), *event[3:])
        self._until_sweep -= 1
        if not self._until_sweep:
            self._sweep()

    def order_all(self, labels: list[Label]) -> None:
        for state in self._ranks:
            state.actors.threads.synchronize()
        hosts = [host for each in self._ranks for host in each.actors.hosts()]
        released = merged(*(each.release() for each in hosts))
        for host in hosts:
            host.acquire(released, self._sync_point(host, labels[host.rank]))

    # Each of these methods plays the event of its name.

    def access(
        self, actor: Timeline, label: Label, touches: list[Touch], scope: int = ALL_RANKS
    ) -> None:
        self._touch(actor, label, touches, actor.now(), None, scope)
        if isinstance(actor, ProgramTimeline):
            actor.needs_a_fence()

    def unseen(self, actor: Timeline, reason: str) -> None:
        self.reasons.setdefault(reason, set()).add(actor.rank)

    def threads(self, actor: Timeline, action: str, number: int) -> None:
        getattr(self._ranks[actor.rank].actors.threads, action)(number)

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
        self._ranks[actor.rank].actors.note_release(actor, self._next_serial(), label)
        of_threads = self._in_rank(actor, NOTHING)
        calls, context, released = self._ranks[actor.rank].calls, _context(actor), actor.release()
        match = self._matcher.begin(channel, members, actor.rank, released)
        calls.setdefault(number, _BegunCall(released, of_threads, context, group, match))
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
        soon as the rank, and all the ranks in one of the part's sets, had begun. NVSHMEM's
        collectives do not even wait for the rank itself.
        """
        call = self._ranks[actor.rank].calls.pop(number)
        actor.acquire(call.match.released_by(sources), self._sync_point(actor, label))
        if actor.agent is not call.context.issued[0]:  # Another stream or thread has waited.
            actor.acquire(call.began, self._sync_point(actor, label))
        is_nvshmems = isinstance(actor, ProgramTimeline) or label[2] == FROM_FIRST_CALL
        for (kind, buffer, touched), enablers in parts:
            access = Access(
                *(actor.now(), self._next_serial(), actor.rank, kind, ALL_RANKS, label),
                *(call.group, buffer, call.context._replace(issued=actor.now())),
            )
            for ranks in enablers:
                clock = merged(call.began, call.match.released_by(ranks))
                if label[2] == UNTIL_WAITED:
                    self._check(access, touched, clock, merged(clock, call.of_threads))
                else:
                    self._check(access, touched, clock, self._in_rank(actor, actor.clock))
                if is_nvshmems and ranks:
                    early = access._replace(label=(*label[:2], FROM_FIRST_CALL))
                    clock = call.match.released_by(ranks)
                    self._check(early, touched, clock, clock)
            self._shadow.add(access, touched, actor.clock)
        if call.group is not None:
            actor.collectives, actor.accesses, actor.last_wait = actor.collectives + 1, 0, None

    def turn(self, actor: Timeline, ticket: Ticket) -> None:
        """Takes a place in the order of atomics, so that a write is played before polls see it."""
        self._next_tickets[ticket[0]] = max(self._next_tickets.get(ticket[0], 0), ticket[1] + 1)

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
        scope: int,
        attempt: Attempt | None = None,
    ) -> None:
        """Plays one operation on words of ``size`` bytes, or a wait for a ``condition``."""
        if effect & PUTS:
            changes = _also_as_64_bits(changes)
        if ticket:
            self.turn(actor, ticket)
        reach = _REACHES[scope if effect & RELEASES else ONE_PROGRAM]
        strong = StrongAccess(actor.agent, scope, label, effect, buffer[0], reach)
        words = [(self._words.at(buffer, at, size, old), old, new) for at, old, new in changes]
        stamp, offsets = actor.now(), [at for at, _, _ in changes]
        is_access = buffer[1] != ORDINARY and not effect & PUTS and bool(changes)

        def touch() -> None:
            touched = regions.of_runs(offsets, [size] * len(changes))
            kind = _kind_of(effect, changes)
            self._touch(actor, label, [(kind, buffer, touched)], stamp, None, scope)

        # What an update happens to find does not make up for its own lack of order. A poll's does.
        if is_access and not effect & POLLS:
            touch()
        if effect & LOADS:
            order = self._sync_point(actor, label)
            pasts = self._flags.read(actor, strong, words, size, condition, order, attempt)
            if is_access:
                seen = zip(offsets, pasts, strict=True)
                self._observe(buffer, size, seen, stamp, scope if effect & POLLS else None)
        if is_access and effect & POLLS:
            touch()
        if effect & POLLS and isinstance(actor, ProgramTimeline):
            actor.last_wait = label
        if not (attempt and effect & LOADS) or has_changed(changes):
            self._flags.waits.end(actor)
        if effect & STORES and changes:
            if effect & RELEASES and not isinstance(actor, ProgramTimeline):
                self._ranks[actor.rank].actors.note_release(actor, self._next_serial(), label)
            transfers = self._ranks[actor.rank].transfers
            arriving = transfers.arriving_before(actor, buffer[0])
            own_put = NOTHING if effect & PUTS else transfers.signalled_by(actor)
            place = buffer[:2], *offsets
            self._flags.write(actor, strong, place, words, merged(arriving, own_put))

    def launch(self, actor: Timeline, number: int) -> None:
        self._ranks[actor.rank].actors.launch(actor, number)

    def land(self, actor: Timeline, number: int) -> None:
        """The kernel has ended."""
        state = self._ranks[actor.rank]
        state.actors.land(number)
        state.transfers.retire(state.actors)

    def record_event(self, actor: Timeline, event: Hashable) -> None:
        self._ranks[actor.rank].actors.record(actor, event)

    def wait_event(self, actor: Timeline, event: Hashable) -> None:
        self._ranks[actor.rank].actors.wait(actor, event)

    def copy(self, actor: ProgramTimeline, label: Label, read: Touch) -> None:
        """Plays the read of a put or a get, which is complete on return."""
        self._touch(actor, label, [read], actor.stamp_a_copy())

    def transfer(
        self,
        actor: ProgramTimeline,
        label: Label,
        touches: list[Touch],
        to: int | None,
        signalled: bool,
    ) -> None:
        """Plays a put ``to`` a rank, or a get, that is not complete on return."""
        stamp = self._ranks[actor.rank].transfers.issue(actor, to, signalled=signalled)
        self._touch(actor, label, touches, stamp)
        actor.last_put = Clock(dict([stamp]))
        if not signalled:
            actor.needs_a_fence()

    def memory_fence(self, actor: ProgramTimeline, label: Label, effect: int, scope: int) -> None:
        actor.fence(label, effect, scope)
        if effect & ACQUIRES and (wait := self._flags.waits.of(actor)):
            wait.note_fence(scope)

    def fence(self, actor: ProgramTimeline, label: Label, completes: bool) -> None:
        """Plays NVSHMEM's ``fence``, or its ``quiet``. Both include a fence of the widest scope."""
        self.memory_fence(actor, label, ACQUIRES, ALL_RANKS)
        transfers, wait = self._ranks[actor.rank].transfers, self._flags.waits.of(actor)
        for clock in (actor.clock, wait.without.clock) if wait else (actor.clock,):
            transfers.quiet(clock) if completes else transfers.fence(clock)
        actor.fence(label, RELEASES, ALL_RANKS)

    def quiet(self, actor: Timeline) -> None:
        """Plays the ``quiet`` with which a call on the host begins."""
        state = self._ranks[actor.rank]
        state.transfers.quiet(actor.clock)
        state.transfers.retire(state.actors)

    def _touch(
        self,
        actor: Timeline,
        label: Label,
        touches: list[Touch],
        stamp: Stamp,
        group: Hashable = None,
        scope: int = ALL_RANKS,
    ) -> None:
        actor.accesses += 1
        context, transfers = _context(actor), self._ranks[actor.rank].transfers
        for kind, buffer, touched in touches:
            serial, clock = self._next_serial(), actor.clock
            access = Access(stamp, serial, actor.rank, kind, scope, label, group, buffer, context)
            if kind & WRITE:
                clock = merged(clock, transfers.arriving_before(actor, buffer[0]))
            self._check(access, touched, clock, self._in_rank(actor, clock))
            self._shadow.add(access, touched, actor.clock)

    def _in_rank(self, actor: Timeline, clock: Clock) -> Clock:
        return self._ranks[actor.rank].actors.threads.as_one_sequence(clock, actor.place.stream)

    def _check(
        self, access: Access, touched: list[regions.Region], clock: Clock, own_clock: Clock
    ) -> None:
        def explain() -> str:
            actors = [self._ranks[each.rank].actors for each in (race.one, race.other)]
            on_flags = advice.on_flags(race, clock, self._flags.handovers)
            on_streams = advice.on_streams(race, clock, *actors)
            has_threads = any(each.threads.have_acted for each in actors)
            return report.entry(race, on_flags or on_streams, has_threads=has_threads)

        for race in self._shadow.races_of(access, touched, clock, own_clock):
            self._note(race, explain)

    def _observe(
        self,
        buffer: Buffer,
        size: int,
        seen: Iterable[tuple[int, Clock]],
        stamp: Stamp,
        poll_scope: int | None,
    ) -> None:
        serial = self._next_serial()
        for at, past in seen:
            if past is not NOTHING or poll_scope is not None:
                observation = Observation(stamp, serial, past, poll_scope)
                self._shadow.observations.add(buffer, at, size, observation)

    def _sync_point(self, actor: Timeline, label: Label) -> SyncPoint:
        return SyncPoint(self._next_serial(), actor.rank, label)

    def _sweep(self) -> None:
        """Forgets what comes before everything that is still to be played."""
        horizon: list[Clock] = []
        for state in self._ranks:
            horizon += [*state.actors.horizon(), *(call.began for call in state.calls.values())]
        left = self._shadow.forget(horizon) + self._words.forget(horizon)
        left += self._flags.waits.forget()
        left += sum(state.actors.forget() + len(state.calls) for state in self._ranks)
        self._until_sweep = left + _EVENTS_BETWEEN_SWEEPS


def _context(actor: Timeline) -> AccessContext:
    position = actor.collectives, actor.accesses
    return AccessContext(actor.place, position, actor.orders, actor.last_wait, actor.now())


def _also_as_64_bits(changes: list[Change]) -> list[Change]:
    """Gives each 32-bit word of a put that may begin a 64-bit flag the upper bits too."""
    uppers = {at - 4: (old << 32, new << 32) for at, old, new in changes if at % 8}
    return [
        (at, old | uppers[at][0], new | uppers[at][1]) if at in uppers else (at, old, new)
        for at, old, new in changes
    ]


def _kind_of(effect: int, changes: list[Change]) -> int:
    if effect & REPLACES:
        return ATOMIC | WRITE | SET
    if effect & POLLS:
        return ATOMIC | (WRITE if has_changed(changes) else READ | POLL)
    return (
        ATOMIC
        | (WRITE if effect & STORES else READ)
        | (ADD if effect & ADDS and has_changed(changes) else 0)
    )
