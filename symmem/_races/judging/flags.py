"""How strong accesses order actors, by PTX's memory model.

A write releases its actor's past if it says so, and otherwise what came before the last fence. A
read acquires that if it says so, and otherwise at the next fence. Each holds only within its scope.
"""

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..._runtime.observers import ANY_VALUE, EITHER_WAY, Attempt, Condition
from ..events import ACQUIRES, ALL_RANKS, ONE_PROGRAM, POLLS, PUTS, RELEASES, REPLACES, UNUSED
from .clocks import NOTHING, Clock, Stamp, merged
from .timelines import ProgramTimeline, Reach, Released, SyncPoint, Timeline
from .waits import Credit, Waits
from .words import ReleaseSequence, StrongAccess, TooFarBehind, Value, WordHistory, test_of

_HANDOVERS_REMEMBERED = 4096
_NOTHING_RELEASED: Released = None, None


class Handover(NamedTuple):
    """A strong read that may have acquired less than what came before the writes that it saw."""

    stamp: Stamp
    read: StrongAccess
    sequence: ReleaseSequence


class Flags:
    """``give_up`` is told the actor and the reason, if a read cannot be judged."""

    def __init__(self, give_up: Callable[[Timeline, str], None]) -> None:
        self._give_up = give_up
        self.waits = Waits()
        #: The latest ones, from which a race's advice is drawn.
        self.handovers = collections.deque[Handover](maxlen=_HANDOVERS_REMEMBERED)

    def read(
        self,
        actor: Timeline,
        read: StrongAccess,
        words: list[tuple[WordHistory, int, int]],
        size: int,
        condition: Condition | None,
        order: SyncPoint,
        attempt: Attempt | None,
    ) -> list[Clock]:
        """Returns, for each word, what came before the write on which the reader may rely."""
        wait, number = self.waits.enter(actor, attempt), attempt[1] if attempt else 0
        polling = wait if read.effect & POLLS else None
        later = polling.take_back({word for word, _, _ in words}, number) if polling else []
        stamp, known = actor.now(), _known_to(actor, condition)
        fence = actor.sc_fence if isinstance(actor, ProgramTimeline) else None
        scope = read.scope if read.effect & ACQUIRES else ONE_PROGRAM
        last, released, pasts = None, _NOTHING_RELEASED, []
        for word, old, new in words:
            value, witnesses = word.values[-1], {}
            if old == new or read.effect & UNUSED:
                value = self._relied_on(actor, read, word, known, _needs(condition, size, old))
                witnesses = value.witnesses
            if fence:
                word.fenced_readers[actor.agent] = fence
            if value.sequence is not last:
                released = self._found(actor, read, scope, last := value.sequence)
                actor.take(released, scope, order)
                if wait and not polling:
                    wait.without.take(released, scope, order)
            if polling:
                polling.add(word, Credit(witnesses, stamp, released, scope, order, number))
            witnesses.setdefault(*stamp)
            write = value.sequence.last
            pasts.append(value.sequence.past if write and write.meets(read) else NOTHING)
        if polling:
            polling.grant(later)
        return pasts

    def _relied_on(
        self,
        actor: Timeline,
        read: StrongAccess,
        word: WordHistory,
        known: Clock,
        satisfies: Callable[[int], bool] | None,
    ) -> Value:
        try:
            return word.earliest(actor.agent, known, satisfies)
        except TooFarBehind as error:
            what = f"the {read.label[0].removeprefix('an ')} at {read.label[1]} {error}"
            self._give_up(actor, f"{what}; check fewer steps, or add a barrier")
            return word.values[-1]

    def _found(
        self, actor: Timeline, read: StrongAccess, acquired: int, sequence: ReleaseSequence
    ) -> Released:
        """What the sequence releases to this read. A handover that may fall short is noted."""
        if not sequence.last:
            return _NOTHING_RELEASED
        meets = sequence.last.meets(read)
        if sequence.narrow or acquired < ALL_RANKS or not meets:
            reach = Reach(acquired)
            self.handovers.append(Handover(actor.now(), read.with_reach(reach), sequence))
            if isinstance(actor, ProgramTimeline):
                actor.reaches.append(reach)
        if not meets:
            return _NOTHING_RELEASED
        needs_own = sequence.is_uneven or acquired < ALL_RANKS
        return sequence.to_rank.get(actor.rank) if needs_own else None, sequence.to_all

    def write(
        self,
        actor: Timeline,
        write: StrongAccess,
        place: object,
        words: list[tuple[WordHistory, int, int]],
        arriving: Clock,
    ) -> None:
        """``place`` names the words, and ``arriving`` has the puts that arrive first."""
        stamp, now = actor.now(), actor.release()
        to_own = to_all = past = now
        scope = write.scope if write.effect & RELEASES else ONE_PROGRAM
        if isinstance(actor, ProgramTimeline):
            to_own, to_all = actor.released_by_write(place, now, scope)
            past = merged(now, actor.last_put) if write.effect & PUTS else now
            if actor.last_fence.scope >= scope:
                write = write.with_reach(actor.last_fence)
        is_uneven = to_own is not to_all
        if arriving is not NOTHING:
            to_own, to_all, past = (merged(each, arriving) for each in (to_own, to_all, past))
        is_narrow = min(write.scope, write.reach.scope) < ALL_RANKS
        narrow: dict[Hashable, StrongAccess]
        narrow = {(write.label, actor.rank, write.reach.scope): write} if is_narrow else {}
        own = ReleaseSequence(to_all, {actor.rank: to_own}, is_uneven, past, write, narrow)
        # The words of a block mostly have one past, and then share one sequence.
        sequences: dict[int, tuple[ReleaseSequence, ReleaseSequence]] = {}
        for word, old, new in words:
            value = word.values[-1]
            if old == new:
                if write.effect & REPLACES:
                    value.witnesses.setdefault(*stamp)
                continue
            if isinstance(actor, ProgramTimeline):
                actor.overwritten |= word.fenced_readers
            if (key := id(value.sequence)) not in sequences:
                after = own if write.effect & REPLACES else value.sequence.then(own)
                sequences[key] = value.sequence, after
            word.write(new, stamp, sequences[key][1])


def _known_to(actor: Timeline, condition: Condition | None) -> Clock:
    """The writes that a read cannot miss."""
    symbol = condition[0] if condition else "=="
    # A counter's value says nothing of the reads that it has overwritten.
    if isinstance(actor, ProgramTimeline) and symbol.endswith(("==", "!=", EITHER_WAY)):
        return merged(actor.clock, actor.visible)
    return actor.clock


def _needs(condition: Condition | None, size: int, seen: int) -> Callable[[int], bool] | None:
    """Says which values would have done. ``None`` is any, as for a poll that must try again."""
    satisfies = test_of(condition or ("==", seen, False), size, seen)
    return satisfies if condition != ANY_VALUE and satisfies(seen) else None
