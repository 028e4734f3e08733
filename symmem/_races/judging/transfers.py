"""The puts and gets of one rank's kernels that NVSHMEM does not yet promise to be complete.

A ``quiet`` completes them. A put also arrives before its own signal, and before any atomic write
to the same rank that follows a ``fence``. Each of those acts on what was issued before it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from .clocks import Agent, Clock, Stamp, Timeline, covers


@dataclass(slots=True)
class _Series:
    """Transfers by one program to one rank. Each fence starts a new tick."""

    agent: Agent
    #: The rank that is put to, or ``None`` for gets, which no fence orders.
    target: int | None
    first_issued: Stamp
    last: int = 0
    fenced: int = 0


class Transfers:
    def __init__(self) -> None:
        self._open: dict[Hashable, _Series] = {}
        self._awaiting_signal: dict[Agent, Stamp] = {}

    def issue(self, by: Timeline, target: int | None, *, signalled: bool) -> Stamp:
        """Stamps a transfer. If it is ``signalled``, the program's next atomic write signals it."""
        key = object() if signalled else (by.agent, target)
        if (series := self._open.get(key)) is None:
            series = self._open[key] = _Series(Agent(by.rank), target, by.now())
        series.last = series.fenced + 1
        if signalled:
            self._awaiting_signal[by.agent] = series.agent, series.last
        return series.agent, series.last

    def fence(self, by: Timeline) -> None:
        for _, series in self._issued_before(by):
            series.fenced = series.last

    def quiet(self, by: Timeline) -> None:
        for key, _ in self._issued_before(by):
            self._open.pop(key).agent.successor = by.now()

    def arriving_before(self, by: Timeline, target: int) -> Clock:
        """The puts that arrive before an atomic write to ``target`` does."""
        arriving = {
            series.agent: series.fenced
            for _, series in self._issued_before(by)
            if series.target == target and series.fenced
        }
        if own := self._awaiting_signal.pop(by.agent, None):
            arriving[own[0]] = own[1]
        return arriving

    def retire(self, rank: Timeline) -> None:
        """Ends the series that the rank has heard, by way of its peers, to have arrived."""
        for key, series in list(self._open.items()):
            if covers(rank.clock, (series.agent, series.last)):
                self._open.pop(key).agent.successor = rank.now()

    def _issued_before(self, by: Timeline) -> Iterator[tuple[Hashable, _Series]]:
        return (each for each in list(self._open.items()) if covers(by.clock, each[1].first_issued))
