"""Matches the ranks' parts of a collective, or a send and its receive."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from .clocks import NOTHING, Clock, merged


@dataclass(slots=True)
class Match:
    #: The clock that each rank released when it began the call.
    clocks: dict[int, Clock] = field(default_factory=dict)
    _merged: dict[tuple[int, ...], Clock] = field(default_factory=dict)

    def has(self, ranks: tuple[int, ...]) -> bool:
        return ranks in self._merged or all(rank in self.clocks for rank in ranks)

    def released_by(self, ranks: tuple[int, ...]) -> Clock:
        """Merges the clocks of those of ``ranks`` that have begun."""
        if (clock := self._merged.get(ranks)) is None:
            clock = merged(NOTHING, *(self.clocks[rank] for rank in ranks if rank in self.clocks))
            if self.has(ranks):
                self._merged[ranks] = clock
        return clock


@dataclass(slots=True)
class _Channel:
    begun: dict[int, int] = field(default_factory=dict)
    incomplete: dict[int, Match] = field(default_factory=dict)


class CallMatcher:
    """On one channel, each rank's n-th call matches the others' n-th."""

    def __init__(self) -> None:
        self._channels: dict[Hashable, _Channel] = {}

    def begin(self, name: Hashable, members: int, rank: int, released: Clock) -> Match:
        channel = self._channels.get(name) or self._channels.setdefault(name, _Channel())
        number = channel.begun[rank] = channel.begun.get(rank, 0) + 1
        match = channel.incomplete.get(number) or channel.incomplete.setdefault(number, Match())
        match.clocks[rank] = released
        if len(match.clocks) == members:
            del channel.incomplete[number]
            if not channel.incomplete:
                del self._channels[name]
        return match
