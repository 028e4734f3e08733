"""How strong accesses order actors, by PTX's memory model.

A write releases its actor's past if it says so, and otherwise what came before the last fence. A
read acquires that if it says so, and otherwise at the next fence. Each holds only within its scope.
"""

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..._runtime.observers import ANY_VALUE, EITHER_WAY, Condition
from ..events import ACQUIRES, ALL_RANKS, ONE_PROGRAM, PUTS, RELEASES, REPLACES, UNUSED
from .clocks import NOTHING, Clock, Stamp, merged
from .timelines import ProgramTimeline, Reach, SyncPoint, Timeline
from .words import ReleaseSequence, StrongAccess, TooFarBehind, WordHistory, test_of

_HANDOVERS_REMEMBERED = 4096


class Handover(NamedTuple):
    """A strong read that may have acquired less than what came before the writes that it saw."""

    stamp: Stamp
    read: StrongAccess
    sequence: ReleaseSequence


class Flags:
    """``give_up`` is told the actor and the reason, if a read cannot be judged."""

    def __init__(self, give_up: Callable[[Timeline, str], None]) -> None:
        self._give_up = give_up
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
    ) -> list[Clock]:
        """Returns, for each word, what came before the write on which the reader may rely."""
        stamp, last, pasts = actor.now(), None, []
        fence = actor.sc_fence if isinstance(actor, ProgramTimeline) else None
        known = actor.clock
        # A counter's value says nothing of the reads that it has overwritten.
        symbol = condition[0] if condition else "=="
        if isinstance(actor, ProgramTimeline) and symbol.endswith(("==", "!=", EITHER_WAY)):
            known = merged(known, actor.visible)
        for word, old, new in words:
            value = word.values[-1]
            if old == new or read.effect & UNUSED:
                satisfies = test_of(condition or ("==", old, False), size, old)
                # A poll that must try again has no use for what it saw.
                needs_any = condition == ANY_VALUE or not satisfies(old)
                try:
                    value = word.earliest(actor.agent, known, None if needs_any else satisfies)
                except TooFarBehind as error:
                    what = f"the {read.label[0].removeprefix('an ')} at {read.label[1]} {error}"
                    self._give_up(actor, f"{what}; check fewer steps, or add a barrier")
                value.witnesses.setdefault(*stamp)
            if fence:
                word.fenced_readers[actor.agent] = fence
            write = value.sequence.last
            if write and value.sequence is not last:
                self._acquire(actor, read, last := value.sequence, order)
            pasts.append(value.sequence.past if write and write.meets(read) else NOTHING)
        return pasts

    def _acquire(
        self, actor: Timeline, read: StrongAccess, sequence: ReleaseSequence, order: SyncPoint
    ) -> None:
        assert sequence.last
        acquired = read.scope if read.effect & ACQUIRES else ONE_PROGRAM
        meets = sequence.last.meets(read)
        if sequence.narrow or acquired < ALL_RANKS or not meets:
            reach = Reach(acquired)
            self.handovers.append(Handover(actor.now(), read.with_reach(reach), sequence))
            if isinstance(actor, ProgramTimeline):
                actor.reaches.append(reach)
        if not meets:
            return
        needs_own = sequence.is_uneven or acquired < ALL_RANKS
        to_own = sequence.to_rank.get(actor.rank) if needs_own else None
        for scope, released in enumerate((to_own, sequence.to_all)):
            if released and scope < acquired:
                actor.acquire(released, order)
            elif released and isinstance(actor, ProgramTimeline):
                actor.loaded[scope].setdefault(released, order)
                actor.needs_a_fence()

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
