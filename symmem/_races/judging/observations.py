"""What strong reads have seen. To see a write puts a reader after it on that word alone.

So a host may read a flag that its kernel has consumed, even if all was relaxed. And a program that
has polled for data that is its own flag may then read that data, or clear it.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..events import POLLABLE, Buffer
from .accesses import Access
from .clocks import Clock, Stamp
from .words import scope_between

_WORD_SIZES = (4, 8, 2, 1, 16)


class Observation(NamedTuple):
    stamp: Stamp
    serial: int
    #: What came before the write that was seen.
    past: Clock
    #: The read's scope if it was a poll, which is taken to have seen the plain writes before it.
    poll_scope: int | None

    def follows(self, access: Access) -> bool:
        if self.poll_scope is not None and access.kind & POLLABLE:
            is_in_scope = self.poll_scope >= scope_between(self.stamp[0].rank, access.rank)
            if is_in_scope and access.serial < self.serial:
                return True
        return self.past.covers(access.stamp)


class Observations:
    def __init__(self) -> None:
        #: These are found by their buffer, and then by their word's offset and size.
        self._buffers: dict[Hashable, dict[tuple[int, int], list[Observation]]] = {}

    def add(self, buffer: Buffer, offset: int, size: int, observation: Observation) -> None:
        self._buffers.setdefault(buffer[:2], {}).setdefault((offset, size), []).append(observation)

    def first_unordered(self, access: Access, start: int, end: int, clock: Clock) -> int:
        """The first of these bytes on which no read that ``clock`` covers has followed the access.
        If there is none, the result is ``end`` or more.
        """
        words = self._buffers.get(access.buffer[:2])
        while words and start < end:
            for size in _WORD_SIZES:
                seen = reversed(words.get((first := start - start % size, size), ()))
                if any(clock.covers(each.stamp) and each.follows(access) for each in seen):
                    start = first + size
                    break
            else:
                break
        return start

    def forget(self, oldest: Mapping[Hashable, int]) -> int:
        """Drops what came before the ``oldest`` access that is remembered of each buffer. Returns
        how many observations are left.
        """
        left = 0
        for name, words in list(self._buffers.items()):
            for word, seen in list(words.items()):
                seen[:] = [each for each in seen if each.serial > oldest.get(name, each.serial)]
                left += len(seen)
                if not seen:
                    del words[word]
            if not words:
                del self._buffers[name]
        return left
