"""Happens-before, by vector clocks that leave out whatever has ended.

An *agent* does things in sequence, and counts them in ticks: a rank, a program of a kernel, or a
series of puts that are not yet complete. A *clock* says up to which tick each agent is known to
have come before. An agent that ends names its *successor*, the moment that waited for it. A clock
that covers that moment needs no entry for the agent, so clocks stay about as small as the world.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from ..events import Label


class Agent:
    __slots__ = ("rank", "successor")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.successor: Stamp | None = None


#: An agent, and one of its ticks. Ticks start at 1.
Stamp: TypeAlias = tuple[Agent, int]
Clock: TypeAlias = dict[Agent, int]


def covers(clock: Clock, stamp: Stamp) -> bool:
    agent, tick = stamp
    while clock.get(agent, 0) < tick:
        if agent.successor is None:
            return False
        agent, tick = agent.successor
    return True


def all_cover(clocks: Iterable[Clock], stamp: Stamp) -> bool:
    return all(covers(clock, stamp) for clock in clocks)


def merge(clock: Clock, other: Clock) -> list[Agent]:
    """Adds to ``clock`` what ``other`` knows, and returns the agents whose entries advanced."""
    news = [stamp for stamp in other.items() if not covers(clock, stamp)]
    clock.update(news)
    if news:
        for ended in [each for each in clock if each.successor and covers(clock, each.successor)]:
            del clock[ended]
    return [agent for agent, _ in news]


def merged(first: Clock, *others: Clock) -> Clock:
    result = dict(first)
    for other in others:
        merge(result, other)
    return result


class SyncPoint(NamedTuple):
    """An operation through which one rank came after another, for reports."""

    #: This number counts up through the replay.
    serial: int
    rank: int
    label: Label


class Timeline:
    """An agent that runs the user's code: a rank, or a program that it has launched."""

    __slots__ = ("accesses", "agent", "clock", "collectives", "orders", "rank")

    def __init__(self, rank: int, launcher: "Timeline | None" = None) -> None:
        self.rank = rank
        self.agent = Agent(rank)
        self.clock: Clock = {**launcher.clock, self.agent: 1} if launcher else {self.agent: 1}
        #: The latest sync point with each rank. Accesses share the dict, so it is never changed.
        self.orders: dict[int, SyncPoint] = launcher.orders if launcher else {}
        #: How far the agent is in its code: so many collectives, and so many accesses since.
        self.collectives: int = launcher.collectives if launcher else 0
        self.accesses: int = launcher.accesses if launcher else 0

    def now(self) -> Stamp:
        return self.agent, self.clock[self.agent]

    def release(self) -> Clock:
        """Returns a clock that covers all that this agent has done, and nothing that it will do."""
        released = dict(self.clock)
        self.clock[self.agent] += 1
        return released

    def acquire(self, released: Clock, order: SyncPoint) -> None:
        if news := merge(self.clock, released):
            self.orders = self.orders | {agent.rank: order for agent in news}

    def fork(self) -> "Timeline":
        """Starts an agent that comes after this one's past, and runs beside its future."""
        forked = Timeline(self.rank, self)
        self.release()
        return forked

    def join(self, ended: "Timeline") -> None:
        ended.agent.successor = self.now()
        merge(self.clock, ended.clock)
        later = {
            rank: order
            for rank, order in ended.orders.items()
            if rank not in self.orders or self.orders[rank].serial < order.serial
        }
        self.orders = self.orders | later if later else self.orders
        self.collectives, self.accesses = max(
            (self.collectives, self.accesses), (ended.collectives, ended.accesses)
        )
