"""A collective or a message, which is logged when it begins and when it ends."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import TypeVar

from ..events import AT_ONCE, READ, UNTIL_WAITED, WRITE, Program, Touch
from .flows import Operation
from .recorder import Recorder

#: Calls are numbered in the order in which they begin.
next_number = itertools.count().__next__

_Self = TypeVar("_Self")


class LoggedCall:
    """``ranks`` are its members, and calls on one ``channel`` meet in order. ``reads`` happen at
    its start, unless it is ``lasting``: then all its accesses last until its end.

    As a context manager it ends with the block, and orders nothing if that raises.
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
        self._label = recorder.label(name, UNTIL_WAITED if lasting else AT_ONCE)
        self._group = None if is_message else channel
        self._sources: set[int] = set()
        found = [each for each in reads if each]
        #: Each touch, and the ranks that it waits for. ``None`` is all the sources.
        self.parts: list[tuple[Touch, list[tuple[int, ...]] | None]]
        self.parts = [(each, [()]) for each in found if lasting]
        self.meet(channel, ranks, [] if lasting else found)

    def meet(self, channel: Hashable, ranks: Sequence[int], reads: Sequence[Touch] = ()) -> None:
        """Again, for a receive that has learned its source."""
        self._recorder.is_outgrown |= max(ranks) >= self._recorder.size
        self._recorder.log(
            *("begin", self._program, self.number, channel, len(set(ranks))),
            *(self._group, self._label, list(reads)),
        )

    def follows(self, ranks: Iterable[int], *touches: Touch | None) -> None:
        """It comes after these ranks of the world, and then makes these accesses."""
        self._sources.update(ranks)
        self.parts += [(touch, None) for touch in touches if touch]

    @property
    def matters(self) -> bool:
        """Whether its end will touch or order anything."""
        return bool(self.parts or self._sources - {self._recorder.rank})

    def end(self) -> None:
        sources = tuple(sorted(self._sources))
        parts = [(touch, occasions or [sources]) for touch, occasions in self.parts]
        self._recorder.log("end", self._program, self.number, sources, self._label, parts)

    def forget(self) -> None:
        """Its end will touch and order nothing."""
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
    """A call whose accesses follow from its operations. It also makes the ``reads``."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        channel: Hashable,
        ranks: Sequence[int],
        operations: Sequence[Operation],
        *reads: Touch | None,
        lasting: bool = False,
        program: Program = None,
    ) -> None:
        self._operations, self._ranks = operations, ranks
        self._rank = rank = ranks.index(recorder.rank) if recorder.rank in ranks else 0
        reads += tuple(recorder.touch_of(READ, t) for each in operations for t in each.given(rank))
        super().__init__(recorder, name, channel, ranks, reads, lasting=lasting, program=program)

    def receives(self, *, piecemeal: bool = False) -> None:
        """If it is ``piecemeal``, a rank's data may land before the others have begun."""
        rank, ranks = self._rank, self._ranks
        for operation in self._operations:
            for tensor, elements, sources in operation.arrivals(rank, len(ranks)):
                self._sources.update(ranks[each] for each in sources)
                if tensor is not None and (
                    touch := self._recorder.touch_of(WRITE, tensor, elements)
                ):
                    peers: list[tuple[int, ...]] = [(ranks[at],) for at in sources if at != rank]
                    self.parts.append((touch, (peers or [()]) if piecemeal else None))
