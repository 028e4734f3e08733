"""One rank's actors, and the order that streams and launches put among them."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..events import Actor, Label
from .clocks import Clock, Stamp, all_cover
from .threads import Threads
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
        self.threads = Threads(rank)
        #: Where its stream was when each event was last recorded.
        self._events: dict[Hashable, Timeline] = {}
        #: For each running kernel, the moment of its launch and the programs that have acted.
        self._kernels: dict[int, tuple[Timeline, dict[Hashable, ProgramTimeline]]] = {}
        #: The latest ones, from which advice on a missing ``wait_stream`` is made.
        self.releases: deque[StreamRelease] = deque(maxlen=_RELEASES_REMEMBERED)

    @property
    def host(self) -> Timeline:
        """That of the thread whose event is being played."""
        return self.threads.current[None]

    def hosts(self) -> list[Timeline]:
        return [each[None] for each in self.threads.all()]

    def named(self, actor: Actor) -> Timeline:
        """Finds the actor of the next event. A stream's work follows the host, which queued it."""
        if actor is None:
            return self.host
        if isinstance(actor, str):
            stream = self.threads.on(actor)
            stream.follow(self.host.snapshot())
            return stream
        launch, programs = self._kernels[actor[0]]
        if (program := programs.get(actor[1])) is None:
            place = Place(launch.place.stream, *actor)
            program = programs[actor[1]] = ProgramTimeline(launch, place)
        return program

    def launch(self, by: Timeline, number: int) -> None:
        self._kernels[number] = by.snapshot(), {}

    def land(self, number: int) -> None:
        launch, programs = self._kernels.pop(number)
        self.threads.on(launch.place.stream).join(programs.values())

    def record(self, on: Timeline, event: Hashable) -> None:
        self._events[event] = on.snapshot()

    def wait(self, on: Timeline, event: Hashable) -> None:
        if recorded := self._events.get(event):
            on.follow(recorded)

    def note_release(self, by: Timeline, serial: int, label: Label) -> None:
        if by.place.stream is not None:
            self.releases.append(StreamRelease(serial, by.place.stream, by.now(), label))

    def streams_after(self, stamp: Stamp) -> Iterator[str]:
        streams = self.threads.current.items()
        return (name for name, each in streams if name and each.clock.covers(stamp))

    def horizon(self, *, of_all_threads: bool = True) -> Iterator[Clock]:
        """Whatever these actors do next comes after one of these clocks."""
        yield from (each.clock for each in (self.hosts() if of_all_threads else [self.host]))
        yield from (launch.clock for launch, _ in self._kernels.values())

    def forget(self) -> int:
        """Drops the events and channels that the hosts are past, and returns how many are left."""
        hosts = [each.clock for each in self.hosts()]
        self._events = {
            name: each for name, each in self._events.items() if not all_cover(hosts, each.now())
        }
        return len(self._events) + self.threads.forget()
