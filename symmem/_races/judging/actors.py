"""One rank's actors, and the order that streams and launches put among them."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..events import Actor, Label
from .clocks import Clock, Stamp
from .timelines import Place, ProgramTimeline, Timeline

_RELEASES_REMEMBERED = 256


class StreamRelease(NamedTuple):
    """A call or a signal on a stream, which a peer's work may come after."""

    serial: int
    stream: str
    stamp: Stamp
    label: Label


class Actors:
    def __init__(self, rank: int) -> None:
        self.host = Timeline(rank, Place())
        self._streams: dict[str, Timeline] = {}
        #: Where its stream was when each event was last recorded.
        self._events: dict[Hashable, Timeline] = {}
        #: For each running kernel, the moment of its launch and the programs that have acted.
        self._kernels: dict[int, tuple[Timeline, dict[Hashable, ProgramTimeline]]] = {}
        #: The latest ones, from which advice on a missing ``wait_stream`` is made.
        self.releases: deque[StreamRelease] = deque(maxlen=_RELEASES_REMEMBERED)

    def named(self, actor: Actor) -> Timeline:
        """Finds the actor of the next event. A stream's work follows the host, which queued it."""
        if actor is None:
            return self.host
        if isinstance(actor, str):
            if actor not in self._streams:
                self._streams[actor] = Timeline(self.host.rank, Place(actor))
            self._streams[actor].follow(self.host.snapshot())
            return self._streams[actor]
        launch, programs = self._kernels[actor[0]]
        if (program := programs.get(actor[1])) is None:
            place = Place(launch.place.stream, *actor)
            program = programs[actor[1]] = ProgramTimeline(launch, place)
        return program

    def launch(self, by: Timeline, number: int) -> None:
        self._kernels[number] = by.snapshot(), {}

    def land(self, number: int) -> None:
        launch, programs = self._kernels.pop(number)
        launcher = self.host if launch.place.stream is None else self._streams[launch.place.stream]
        launcher.join(programs.values())

    def record(self, on: Timeline, event: Hashable) -> None:
        self._events[event] = on.snapshot()

    def wait(self, on: Timeline, event: Hashable) -> None:
        if recorded := self._events.get(event):
            on.follow(recorded)

    def note_release(self, by: Timeline, serial: int, label: Label) -> None:
        if by.place.stream is not None:
            self.releases.append(StreamRelease(serial, by.place.stream, by.now(), label))

    def streams_after(self, stamp: Stamp) -> Iterator[str]:
        return (name for name, each in self._streams.items() if each.clock.covers(stamp))

    def synchronize(self) -> None:
        """Makes the host wait for every stream, and starts to count its position afresh."""
        for stream in self._streams.values():
            self.host.follow(stream.snapshot())
        for each in (self.host, *self._streams.values()):
            each.collectives = each.accesses = 0

    def horizon(self) -> Iterator[Clock]:
        """Whatever these actors do next comes after one of these clocks."""
        yield self.host.clock
        yield from (launch.clock for launch, _ in self._kernels.values())

    def forget(self) -> int:
        """Drops the events that the host is past, and returns how many are left."""
        covers = self.host.clock.covers
        self._events = {name: each for name, each in self._events.items() if not covers(each.now())}
        return len(self._events)
