"""Happens-before, by vector clocks that leave out whatever has ended.

An *agent* does things in sequence, and counts them in ticks: a rank's host, a stream, a program of
a kernel, or a series of puts that are not yet complete. A *clock* says up to which tick each agent
is known to have come before. An agent that ends names its *successor*, the moment that waited for
it. A clock that covers that moment needs no entry for the agent.

Even so, a host may know of every program of its peers' last kernels. Its own programs do not copy
all that: they share the clock of their launch as a *base*, so theirs stay as small as the world.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias


class Agent:
    __slots__ = ("rank", "successor")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.successor: Stamp | None = None


#: An agent, and one of its ticks. Ticks start at 1.
Stamp: TypeAlias = tuple[Agent, int]
_Ticks: TypeAlias = dict[Agent, int]


class Clock:
    __slots__ = ("bases", "ticks")

    def __init__(
        self, ticks: _Ticks | None = None, bases: dict[Agent, _Ticks] | None = None
    ) -> None:
        self.ticks = ticks or {}
        #: For each launcher, its ticks at its latest known launch. Nothing here is ever changed.
        self.bases = bases or {}

    def copy(self) -> "Clock":
        return Clock(self.ticks.copy(), self.bases)

    def covers(self, stamp: Stamp | None) -> bool:
        while stamp:
            agent, tick = stamp
            if self.ticks.get(agent, 0) >= tick:
                return True
            for base in self.bases.values():
                if base.get(agent, 0) >= tick:
                    return True
            stamp = agent.successor
        return False

    def tick_of(self, agent: Agent) -> int:
        """The agent's own entry, without regard to its successor."""
        tick = self.ticks.get(agent, 0)
        for base in self.bases.values():
            tick = max(tick, base.get(agent, 0))
        return tick

    def stamps(self) -> Iterator[Stamp]:
        """A clock that covers these knows all that this one does."""
        yield from self.ticks.items()
        yield from ((agent, base[agent]) for agent, base in self.bases.items())

    def merge(self, other: "Clock") -> list[Agent]:
        """Adds what ``other`` knows, and returns the agents whose entries advanced."""
        news = []
        if other.bases is not self.bases:
            for agent, base in other.bases.items():
                if (own := self.bases.get(agent)) is None or own[agent] < base[agent]:
                    self.bases = self.bases | {agent: base}
                    news.append(agent)
        return news + self._add(other.ticks, prunes=bool(news))

    def merge_flat(self, other: "Clock") -> list[Agent]:
        """Like ``merge``, for a clock that has no bases and must get none."""
        news = []
        for agent, base in other.bases.items():
            if not self.covers((agent, base[agent])):
                news += self._add(base)
        return news + self._add(other.ticks)

    def _add(self, other: _Ticks, *, prunes: bool = False) -> list[Agent]:
        ticks, covers, news = self.ticks, self.covers, []
        for agent, tick in other.items():
            if ticks.get(agent, 0) < tick and not (agent.successor and covers(agent.successor)):
                ticks[agent] = tick
                news.append(agent)
        if news or prunes:
            for ended in [each for each in ticks if each.successor and covers(each.successor)]:
                del ticks[ended]
        return news


#: This clock covers nothing, and is never changed.
NOTHING = Clock()


def all_cover(clocks: Iterable[Clock], stamp: Stamp) -> bool:
    return all(clock.covers(stamp) for clock in clocks)


def merged(first: Clock, *others: Clock) -> Clock:
    """The result may be one of the arguments, so it must not be changed."""
    result = first
    for other in others:
        if result is NOTHING:
            result = other
        elif other is not NOTHING and other is not result:
            result = result.copy()
            result.merge(other)
    return result
