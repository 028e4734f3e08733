"""Takes back what a program learnt from the failed attempts of a wait.

The same program could have left those attempts out, so it may rely only on each word's last read.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from ..._runtime.observers import Attempt
from ..events import ONE_PROGRAM
from .clocks import Agent, Stamp
from .timelines import ProgramTimeline, Released, SyncPoint, Timeline


@dataclass(slots=True)
class Credit:
    """What the read of one word gave its program."""

    #: Those of the value on which it relies.
    witnesses: dict[Agent, int]
    stamp: Stamp
    released: Released
    #: How widely it has acquired, by itself or at a later fence.
    scope: int
    order: SyncPoint
    attempt: int


class Wait:
    def __init__(self, program: ProgramTimeline, name: Hashable) -> None:
        self._program, self.name = program, name
        #: What the program would know without the wait's reads.
        self.clock, self._orders = program.clock.copy(), program.orders
        self._loaded, self._fenced = [each.copy() for each in program.loaded], ONE_PROGRAM
        #: The reads that stand, by place, in the order in which an attempt comes to the places.
        self._credits: dict[Hashable, list[Credit]] = {}
        self._witnessed: list[dict[Agent, int]] = []

    def take_back(self, places: Collection[Hashable], attempt: int) -> list[Credit]:
        """Forgets earlier attempts' reads of these places, and for now all that followed them.

        Returns the latter, which must be granted again once the new read has been judged.
        """
        if all(each.attempt == attempt for at in places for each in self._credits.get(at, ())):
            return []
        self._restore()
        earlier: list[Credit] = []
        later: list[Credit] = []
        is_past = False
        for place, credits in self._credits.items():
            if place in places:
                credits[:], is_past = (each for each in credits if each.attempt == attempt), True
            for each in credits:
                (later if is_past and each.attempt != attempt else earlier).append(each)
        self.grant(earlier)
        return later

    def _restore(self) -> None:
        program = self._program
        program.clock, own = self.clock.copy(), program.now()
        program.clock.ticks.update([own])
        program.orders = self._orders
        program.loaded = self._loaded[0].copy(), self._loaded[1].copy()
        if self._fenced:
            program.acquire_what_was_loaded(self._fenced)
        while self._witnessed:
            del self._witnessed.pop()[program.agent]

    def add(self, place: Hashable, credit: Credit) -> None:
        self._credits.setdefault(place, []).append(credit)
        self._witness(credit)

    def grant(self, credits: Iterable[Credit]) -> None:
        last = None
        for each in credits:
            self._witness(each)
            if each.released is not last:
                self._program.take(last := each.released, each.scope, each.order)

    def _witness(self, credit: Credit) -> None:
        if self._program.agent not in credit.witnesses:
            credit.witnesses.update([credit.stamp])
            self._witnessed.append(credit.witnesses)

    def note_fence(self, scope: int) -> None:
        self._fenced = max(self._fenced, scope)
        for each in itertools.chain.from_iterable(self._credits.values()):
            each.scope = max(each.scope, scope)


class Waits:
    """The wait in which each program made its last strong access, if it may still go on."""

    def __init__(self) -> None:
        self._open: dict[Agent, Wait] = {}

    def of(self, actor: Timeline) -> Wait | None:
        return self._open.get(actor.agent)

    def enter(self, actor: Timeline, attempt: Attempt | None) -> Wait | None:
        if not attempt or not isinstance(actor, ProgramTimeline):
            return None
        if not (wait := self.of(actor)) or wait.name != attempt[0]:
            wait = self._open[actor.agent] = Wait(actor, attempt[0])
        return wait

    def end(self, actor: Timeline) -> None:
        self._open.pop(actor.agent, None)

    def forget(self) -> int:
        """Drops those of the programs that have ended, and returns how many are left."""
        self._open = {agent: each for agent, each in self._open.items() if not agent.successor}
        return len(self._open)
