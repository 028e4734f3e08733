"""Logs a collective or a message twice: when it begins, and when it ends."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import TypeVar

from ..._runtime import streams
from ..events import AT_ONCE, READ, UNTIL_WAITED, WRITE, Program, Touch
from .flows import DataFlow
from .recorder import Recorder

#: Calls are numbered in the order in which they begin.
next_number = itertools.count().__next__

_Self = TypeVar("_Self")


class LoggedCall:
    """A call among ``ranks``. Calls on one ``channel`` are matched in order.

    ``reads`` happen at its start, unless it is ``lasting``: then all its accesses last until its
    end. As a context manager it ends with the block, and orders nothing if that raises.
    """

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        channel: Hashable,
        ranks: Sequence[int],
        reads: Iterable[Touch | None] = (),
        *,
        lasting: bool = False,
        is_message: bool = False,
        program: Program = None,
    ) -> None:
        self.number, self.is_message = next_number(), is_message
        self._recorder, self._program = recorder, program
        #: The thread that has made the call.
        self.thread = recorder.this_thread()
        self.label = recorder.label(name, UNTIL_WAITED if lasting else AT_ONCE)
        self._group = None if is_message else channel
        self._sources: set[int] = set()
        found = [each for each in reads if each]
        #: Each touch, with the sets of ranks that can let it begin. ``None`` means all the sources.
        self.parts: list[tuple[Touch, list[tuple[int, ...]] | None]]
        self.parts = [(each, [()]) for each in found if lasting]
        self.begin(channel, ranks, [] if lasting else found)

    def begin(self, channel: Hashable, ranks: Sequence[int], reads: Sequence[Touch] = ()) -> None:
        """Logs the start. A receive from any source does so again once it knows its source."""
        self._recorder.world_has_grown |= max(ranks) >= self._recorder.size
        self._recorder.log(
            *("begin", self._program, self.number, channel, len(set(ranks))),
            *(self._group, self.label, list(reads)),
        )

    def follows(self, ranks: Iterable[int], *touches: Touch | None) -> None:
        """Makes the call come after these ranks of the world, and then make these accesses."""
        self._sources.update(ranks)
        self.parts += [(touch, None) for touch in touches if touch]

    @property
    def matters(self) -> bool:
        """Whether the call's end will touch or order anything."""
        return bool(self.parts or self._sources - {self._recorder.rank} or streams.thread.stream)

    def end(self) -> None:
        sources = tuple(sorted(self._sources))
        parts = [(touch, enablers or [sources]) for touch, enablers in self.parts]
        self._recorder.log("end", self._program, self.number, sources, self.label, parts)

    def resume(self) -> None:
        """Begins again after its end, among this rank alone, with the same accesses."""
        self._sources, self.parts = set(), [(touch, [()]) for touch, _ in self.parts]
        self.begin((self._recorder.rank, self.number), [self._recorder.rank])

    def forget(self) -> None:
        """Makes the call's end touch and order nothing."""
        self._sources, self.parts = set(), []

    def abandon(self) -> None:
        self.forget()
        self.end()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.end()
        else:
            self.abandon()


class LoggedCollective(LoggedCall):
    """A call whose accesses follow from its flows of data. ``reads`` are further accesses."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        channel: Hashable,
        ranks: Sequence[int],
        flows: Sequence[DataFlow],
        *reads: Touch | None,
        lasting: bool = False,
        program: Program = None,
    ) -> None:
        self._flows, self._ranks = flows, ranks
        self._rank = rank = ranks.index(recorder.rank) if recorder.rank in ranks else 0
        reads += tuple(recorder.touch_of(READ, t) for each in flows for t in each.given(rank))
        super().__init__(recorder, name, channel, ranks, reads, lasting=lasting, program=program)

    def receives(self, *, piecemeal: bool = False) -> None:
        """Notes what arrives. If ``piecemeal``, one rank's data may land before others begin."""
        rank, ranks = self._rank, self._ranks
        for flow in self._flows:
            for tensor, elements, sources in flow.arrivals(rank, len(ranks)):
                self._sources.update(ranks[each] for each in sources)
                touch = None if tensor is None else self._recorder.touch_of(WRITE, tensor, elements)
                if touch:
                    peers: list[tuple[int, ...]] = [(ranks[at],) for at in sources if at != rank]
                    self.parts.append((touch, (peers or [()]) if piecemeal else None))
