"""One rank's threads. Each has a host of its own, and its own part of each stream's work.

A stream runs work in the order in which it was queued. Between two threads that order is chance,
unless one has waited for the other.
"""

from collections.abc import Iterator
from typing import TypeAlias

from ..events import FIRST_THREAD
from .clocks import Clock, all_cover, merged
from .timelines import Place, Timeline

#: A thread's timelines, or snapshots of them, by their stream. ``None`` is the host.
_Timelines: TypeAlias = dict[str | None, Timeline]


class Threads:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        #: This belongs to the thread whose event is being played.
        self.current: _Timelines = {None: Timeline(rank, Place())}
        self._running = {FIRST_THREAD: self.current}
        self._channels: dict[int, _Timelines] = {}
        #: Whether any thread but the first has logged an event, for reports.
        self.have_acted = False
        #: All that the threads which have ended had done.
        self._ended: _Timelines = {}

    def on(self, stream: str | None) -> Timeline:
        if stream not in self.current:
            self.current[stream] = Timeline(self._rank, Place(stream))
        return self.current[stream]

    def all(self) -> Iterator[_Timelines]:
        return iter(self._running.values())

    # Each of these five methods plays the action of its name.

    def switch(self, number: int) -> None:
        self.have_acted = True
        self.current = self._running.get(number) or self._running[FIRST_THREAD]

    def start(self, number: int) -> None:
        starter = self.current
        self.current = self._running[number] = {None: Timeline(self._rank, Place())}
        self._follow(_snapshots(starter))
        self.current = starter

    def end(self, number: int) -> None:
        ended = self._running.pop(number)
        self._channels[number] = _snapshots(ended)
        self._ended = _snapshots(ended, self._ended)

    def release(self, channel: int) -> None:
        self._channels[channel] = _snapshots(self.current, self._channels.get(channel))

    def acquire(self, channel: int) -> None:
        self._follow(self._channels.get(channel, {}))

    def _follow(self, snapshots: _Timelines) -> None:
        for stream, snapshot in snapshots.items():
            self.on(stream).follow(snapshot)

    def synchronize(self) -> None:
        """Makes each host wait for its streams, and the current one for the ended threads too."""
        self._follow(self._ended)
        self._ended = {}
        for thread in self.all():
            for stream, timeline in thread.items():
                if stream is not None:
                    thread[None].follow(timeline.snapshot())
            for timeline in thread.values():
                timeline.collectives = timeline.accesses = 0

    def as_one_sequence(self, clock: Clock, stream: str | None) -> Clock:
        """Adds what any thread has done so far. Threads do not race with each other, since native
        locks that keep them apart cannot be seen.
        """
        if len(self._running) == 1 and not self._ended:
            return clock
        threads = (*self.all(), self._ended)
        found = (thread[name] for thread in threads for name in {None, stream} if name in thread)
        return merged(clock, *(each.release() for each in found))

    def forget(self) -> int:
        """Drops the channels that every host is past, and returns how many are left."""
        hosts = [each[None].clock for each in self.all()]

        def is_past(snapshots: _Timelines) -> bool:
            stamps = (stamp for each in snapshots.values() for stamp in each.clock.stamps())
            return all(all_cover(hosts, stamp) for stamp in stamps)

        self._channels = {at: each for at, each in self._channels.items() if not is_past(each)}
        return len(self._channels)


def _snapshots(thread: _Timelines, earlier: _Timelines | None = None) -> _Timelines:
    """Where the thread is now, together with the ``earlier`` snapshots."""
    snapshots = {stream: each.snapshot() for stream, each in thread.items()}
    for stream, each in (earlier or {}).items():
        snapshots.setdefault(stream, each).follow(each)
    return snapshots
