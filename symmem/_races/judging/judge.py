"""Takes each rank's events as they come, and answers at the start and the end of a check."""

import collections
from collections.abc import Callable
from typing import TypeAlias

from ..events import AT_ONCE, BOUNDARY, UNJUDGED, Event, Reply
from ..ignoring import is_at
from . import report
from .accesses import Race
from .replay import Replay

#: A report's entries, by their pair of lines.
_Races: TypeAlias = dict[tuple[str, str], str]


class Judge:
    def __init__(self, size: int) -> None:
        self._queues = [collections.deque[Event]() for _ in range(size)]
        #: How many boundaries each rank has in its queue.
        self._boundaries = [0] * size
        self._replay = Replay(size, self._note)
        #: For each open check, outermost first, its races.
        self._races: list[_Races] = [{}]

    @property
    def is_done(self) -> bool:
        return not self._races

    def awaited(self) -> list[int]:
        """The ranks that others are waiting for, at a boundary."""
        absent = [rank for rank, count in enumerate(self._boundaries) if not count]
        return absent if len(absent) < len(self._boundaries) else []

    def has_finished(self, rank: int) -> bool:
        """Whether the rank has come to the end of its outermost check."""
        starts = [event[3] for event in self._queues[rank] if event[0] == BOUNDARY]
        return len(self._races) + starts.count(True) == starts.count(False)

    def hear(self, rank: int, events: list[Event]) -> list[tuple[int, Reply]]:
        """Returns the replies that are now due."""
        self._queues[rank] += events
        self._boundaries[rank] += sum(event[0] == BOUNDARY for event in events)
        self._play_what_is_ready()
        replies = []
        while all(self._boundaries) and not self.is_done:
            heads = [(queue[0][1], at) for at, queue in enumerate(self._queues)]
            if stuck := [head for head in heads if self._queues[head[1]][0][0] != BOUNDARY]:
                # All events are in, so the oldest awaits what never came, such as a missing send.
                at = min(stuck)[1]
                self._replay.play(at, event := self._queues[at].popleft())
                if event[0] == "end":
                    self._replay.reasons.setdefault(report.unpaired(event[5]), set()).add(at)
            else:
                replies += self._pass_boundary()
            self._play_what_is_ready()
        return replies

    def _play_what_is_ready(self) -> None:
        replay, moved = self._replay, True
        while moved:
            moved = False
            for rank, queue in enumerate(self._queues):
                while queue and queue[0][0] != BOUNDARY and replay.is_ready(rank, queue[0]):
                    replay.play(rank, queue.popleft())
                    moved = True

    def _pass_boundary(self) -> list[tuple[int, Reply]]:
        arguments = (queue.popleft()[3:] for queue in self._queues)
        starts, waits, sites, ignores = zip(*arguments, strict=True)
        self._boundaries = [count - 1 for count in self._boundaries]
        reply: Reply = "", "", []
        if len(set(starts)) > 1:
            self._races.clear()
            listing = "".join(
                f"\n  rank {rank}: {'starts' if start else 'ends'} one at {site}"
                for rank, (start, site) in enumerate(zip(starts, sites, strict=True))
            )
            reply = "AsymmetryError", f"the ranks differ in their race checks:{listing}", []
        elif starts[0]:
            self._races.append({})
        elif found := self._races.pop():
            reply = _verdict(found, {site for each in ignores for site in each})
            if self._races and not any(waits):
                self._races[-1] = found | self._races[-1]  # No rank has heard of these races.
        if not (starts[0] or reply[0]) and self._replay.reasons:
            reply = UNJUDGED, report.unjudged(self._replay.reasons), reply[2]
        if not starts[0] and any(waits):
            self._replay.reasons.clear()
        self._replay.order_all([("assert_no_races", site, AT_ONCE) for site in sites])
        return [(rank, reply) for rank, waiting in enumerate(waits) if waiting]

    def _note(self, race: Race, explain: Callable[[], str]) -> None:
        first, second = sorted((race.one.label[1], race.other.label[1]))
        if (first, second) not in self._races[-1]:
            self._races[-1][first, second] = explain()


def _verdict(races: _Races, ignore: set[str]) -> Reply:
    ignored = [pair for pair in races if any(is_at(site, at) for site in pair for at in ignore)]
    entries = [entry for pair, entry in races.items() if pair not in ignored]
    return ("RaceError", report.describe(entries), ignored) if entries else ("", "", ignored)
