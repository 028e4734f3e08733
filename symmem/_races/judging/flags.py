"""How strong accesses order actors, by PTX's memory model.

A write releases its actor's past if it says so, and otherwise what came before the last fence. A
read acquires that if it says so, and otherwise at the next fence. Each holds only within its scope.
"""

import collections
from typing import NamedTuple

from ..events import ACQUIRES, ALL_RANKS, ONE_PROGRAM, PUTS, RELEASES, REPLACES
from .clocks import NOTHING, Clock, Stamp, merged
from .timelines import ProgramTimeline, Reach, SyncPoint, Timeline
from .words import Sequence, StrongAccess, WordHistory

_HANDOVERS_REMEMBERED = 4096


class Handover(NamedTuple):
    """A strong read that may have acquired less than what came before the writes that it saw."""

    stamp: Stamp
    read: StrongAccess
    sequence: Sequence


class Flags:
    def __init__(self) -> None:
        #: The latest ones, from which a race's advice is drawn.
        self.handovers = collections.deque[Handover](maxlen=_HANDOVERS_REMEMBERED)

    def read(
        self, actor: Timeline, read: StrongAccess, sequence: Sequence, order: SyncPoint
    ) -> None:
        assert sequence.last
        acquired = read.scope if read.effect & ACQUIRES else ONE_PROGRAM
        meets = sequence.last.meets(read)
        if sequence.narrow or acquired < ALL_RANKS or not meets:
            reach = Reach(acquired)
            self.handovers.append(Handover(actor.now(), read._replace(reach=reach), sequence))
            if isinstance(actor, ProgramTimeline):
                actor.reaches.append(reach)
        if not meets:
            return
        for scope, released in enumerate((sequence.to_rank.get(actor.rank), sequence.to_all)):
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
                write = write._replace(reach=actor.last_fence)
        if arriving is not NOTHING:
            to_own, to_all, past = (merged(each, arriving) for each in (to_own, to_all, past))
        is_narrow = min(write.scope, write.reach.scope) < ALL_RANKS
        narrow = {(write.label, actor.rank, write.reach.scope): write} if is_narrow else {}
        own = Sequence(to_all, {actor.rank: to_own}, past, write, dict(narrow))
        # The words of a block mostly have one past, and then share one sequence.
        sequences: dict[int, tuple[Sequence, Sequence]] = {}
        for word, old, new in words:
            value = word.values[-1]
            if old == new:
                if write.effect & REPLACES:
                    value.witnesses.setdefault(*stamp)
                continue
            if (key := id(value.sequence)) not in sequences:
                after = own if write.effect & REPLACES else value.sequence.then(own)
                sequences[key] = value.sequence, after
            word.write(new, stamp, sequences[key][1])
