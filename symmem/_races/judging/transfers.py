"""The puts and gets of one rank's kernels that NVSHMEM does not yet promise to be complete.

A ``quiet`` completes them. A put also arrives before its own signal, and before any write to the
same rank that follows a ``fence``. Each of those acts on what was issued before it.
"""

import bisect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from .actors import Actors
from .clocks import NOTHING, Agent, Clock, Stamp, all_cover
from .timelines import Timeline


@dataclass(slots=True)
class _Series:
    """Transfers by one program to one rank. A clock has so many ticks of ``complete`` as it knows
    to be complete, and so many of ``fenced`` as it knows to have been followed by a fence.
    """

    complete: Agent
    fenced: Agent
    #: The rank that is put to, or ``None`` for gets, which no fence orders.
    target: int | None
    #: The program's tick when it issued each.
    issued: list[int] = field(default_factory=list)


class Transfers:
    def __init__(self) -> None:
        #: The series of each program. A put that has a signal of its own is a series by itself.
        self._open: dict[Agent, dict[Hashable, _Series]] = {}
        #: The series to each rank that have had a fence.
        self._fenced: dict[int | None, dict[Agent, _Series]] = {}
        self._awaiting_signal: dict[Agent, Stamp] = {}

    def issue(self, by: Timeline, target: int | None, *, signalled: bool) -> Stamp:
        """Stamps a transfer. If it is ``signalled``, the program's next atomic write signals it."""
        own, key = self._open.setdefault(by.agent, {}), object() if signalled else target
        if (series := own.get(key)) is None:
            series = own[key] = _Series(Agent(by.rank), Agent(by.rank), target)
        series.issued.append(by.now()[1])
        stamp = series.complete, len(series.issued)
        if signalled:
            self._awaiting_signal[by.agent] = stamp
        return stamp

    def fence(self, clock: Clock) -> None:
        for series, count in self._issued_before(clock):
            clock.ticks[series.fenced] = count
            self._fenced.setdefault(series.target, {})[series.fenced] = series

    def quiet(self, clock: Clock) -> None:
        for series, count in self._issued_before(clock):
            clock.ticks[series.complete] = count

    def arriving_before(self, by: Timeline, target: int) -> Clock:
        """The puts that arrive before a write to ``target`` does."""
        if not (fenced := self._fenced.get(target)):
            return NOTHING
        known = ((each.complete, by.clock.tick_of(agent)) for agent, each in fenced.items())
        return Clock({agent: count for agent, count in known if count})

    def signalled_by(self, by: Timeline) -> Clock:
        own = self._awaiting_signal.pop(by.agent, None)
        return Clock(dict([own])) if own else NOTHING

    def retire(self, actors: Actors) -> None:
        """Ends the series of ended programs that the thread's actors know to be complete."""
        horizon = list(actors.horizon(of_all_threads=False))  # An idle thread would keep them all.
        for program, own in list(self._open.items()):
            if not program.successor:
                continue
            for key, series in list(own.items()):
                if all_cover(horizon, (series.complete, len(series.issued))):
                    series.complete.successor = series.fenced.successor = actors.host.now()
                    self._fenced.get(series.target, {}).pop(series.fenced, None)
                    del own[key]
            if not own:
                del self._open[program]

    def _issued_before(self, clock: Clock) -> Iterator[tuple[_Series, int]]:
        for program, own in self._open.items():
            has_ended, tick = clock.covers(program.successor), clock.tick_of(program)
            if has_ended or tick:
                for series in own.values():
                    issued = series.issued
                    if count := len(issued) if has_ended else bisect.bisect_right(issued, tick):
                        yield series, count
