"""Takes back what a program learnt from the failed attempts of a wait.

The same program could have left those attempts out, so it may rely only on each word's last poll.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from ..._runtime.observers import Attempt
from .clocks import Agent, Stamp
from .timelines import ProgramTimeline, Released, SyncPoint, Timeline
from .words import WordHistory


@dataclass(slots=True)
class Credit:
    """What the poll of one word gave its program."""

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
        #: The program as it would be without the wait's polls.
        self.without = program.fork()
        #: The polls that stand, in the order in which an attempt comes to their words.
        self._credits: dict[WordHistory, list[Credit]] = {}
        self._witnessed: list[dict[Agent, int]] = []

    def take_back(self, words: Collection[WordHistory], attempt: int) -> list[Credit]:
        """Forgets earlier attempts' polls of these words, and for now all that followed them.

        Returns the latter, which must be granted again once the new read has been judged.
        """
        if all(credits[0].attempt == attempt for at in words if (credits := self._credits.get(at))):
            return []
        self._program.go_back_to(self.without)
        while self._witnessed:
            del self._witnessed.pop()[self._program.agent]
        earlier: list[Credit] = []
        later: list[Credit] = []
        is_past = False
        for word, credits in self._credits.items():
            if word in words:
                credits[:], is_past = (each for each in credits if each.attempt == attempt), True
            for each in credits:
                (later if is_past and each.attempt != attempt else earlier).append(each)
        self.grant(earlier)
        return later

    def add(self, word: WordHistory, credit: Credit) -> None:
        self._credits.setdefault(word, []).append(credit)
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
        self.without.acquire_what_was_loaded(scope)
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
