"""A map from bytes to values, which finds exactly where a strided region meets it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Generic, TypeVar

from ..regions import Dims, Region

V = TypeVar("V")
R = TypeVar("R")


class Segments(Generic[V]):
    """Disjoint runs in ascending order, each with a value. All repeat along the same ``dims``."""

    __slots__ = ("dims", "ends", "starts", "values")

    def __init__(self, dims: Dims) -> None:
        self.dims = dims
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.values: list[V] = []

    def assign(self, start: int, end: int, value: V, combine: Callable[[V], V]) -> None:
        """Sets the bytes to ``value``. A byte that had a value gets ``combine`` of that instead."""
        first, last = bisect_right(self.ends, start), bisect_left(self.starts, end)
        if last - first == 1 and self.starts[first] == start and self.ends[first] == end:
            self.values[first] = combine(self.values[first])
            return
        pieces: list[tuple[int, int, V]] = []
        done = start

        def extend(upto: int, with_value: V) -> None:
            nonlocal done
            if pieces and pieces[-1][2] == with_value:
                pieces[-1] = pieces[-1][0], upto, with_value
            elif done < upto:
                pieces.append((done, upto, with_value))
            done = upto

        for at in range(first, last):
            if self.starts[at] < start:
                pieces.append((self.starts[at], start, self.values[at]))
            elif done < self.starts[at]:
                extend(self.starts[at], value)
            extend(min(self.ends[at], end), combine(self.values[at]))
            if self.ends[at] > end:
                extend(self.ends[at], self.values[at])
        if done < end:
            extend(end, value)
        self.starts[first:last], self.ends[first:last], self.values[first:last] = zip(
            *pieces, strict=True
        )

    def keep(self, wanted: Callable[[V], bool]) -> None:
        kept = [at for at, value in enumerate(self.values) if wanted(value)]
        self.starts = [self.starts[at] for at in kept]
        self.ends = [self.ends[at] for at in kept]
        self.values = [self.values[at] for at in kept]

    def find(
        self, region: Region, wanted: Callable[[V], object], confirm: Callable[[int, int, V], R]
    ) -> R | None:
        """Finds runs of the region's bytes with a wanted value, and passes the start, end and value
        of each to ``confirm``. Returns its first result that is true.
        """
        start, run, dims = region
        if dims or self.dims:
            return _StridedSearch(self, region, wanted, confirm).among(0, start, 0)
        return self.find_run(start, start + run, wanted, confirm, 0)

    def find_run(
        self,
        start: int,
        end: int,
        wanted: Callable[[V], object],
        confirm: Callable[[int, int, V], R],
        shift: int,
    ) -> R | None:
        """Like ``find``, but it looks only at the first repetition of each stored run, which
        ``confirm`` sees moved by ``shift``.
        """
        for at in range(bisect_right(self.ends, start), bisect_left(self.starts, end)):
            if wanted(value := self.values[at]):
                first, last = max(self.starts[at], start), min(self.ends[at], end)
                if found := confirm(first + shift, last + shift, value):
                    return found
        return None


class _StridedSearch(Generic[V, R]):
    """Moving one run by i strides and another by j is the same as moving only the first, by i - j.
    So both sets of dimensions become one, along which the region's run moves over the stored ones.
    Moves that can reach no wanted run are jumped over.
    """

    def __init__(
        self,
        segments: Segments[V],
        region: Region,
        wanted: Callable[[V], object],
        confirm: Callable[[int, int, V], R],
    ) -> None:
        self._segments, self._wanted, self._confirm = segments, wanted, confirm
        self._start, self._run, dims = region
        moves = {stride: [0, 0] for stride, _ in (*segments.dims, *dims)}
        for stride, count in segments.dims:
            moves[stride][0] -= count - 1
        for stride, count in dims:
            moves[stride][1] += count - 1
        self._period = math.gcd(*moves)
        #: A stride, its least and most moves, and how far back and forth the smaller strides reach.
        self._levels: list[tuple[int, int, int, int, int]] = []
        back, forth = 0, self._run
        for stride, (least, most) in sorted(moves.items()):
            self._levels.insert(0, (stride, least, most, back, forth))
            back, forth = back + least * stride, forth + most * stride

    def among(self, level: int, start: int, shift: int) -> R | None:
        """Tries the moves of one level. ``shift`` is the stored runs' share of the moves so far."""
        if level == len(self._levels):
            end = start + self._run
            return self._segments.find_run(start, end, self._wanted, self._confirm, shift)
        stride, move, most, back, forth = self._levels[level]
        limit = start + most * stride + forth
        while move <= most:
            here = start + move * stride
            if (ahead := self._next_candidate(here + back, limit)) is None:
                break
            if ahead >= here + forth:
                move += (ahead - here - forth) // stride + 1
            elif found := self.among(level + 1, here, shift + max(-move, 0) * stride):
                return found
            else:
                move += 1
        return None

    def _next_candidate(self, first: int, limit: int) -> int | None:
        """Finds the first wanted run from ``first`` to ``limit`` that some move could reach."""
        starts, ends = self._segments.starts, self._segments.ends
        for at in range(bisect_right(ends, first), bisect_left(starts, limit)):
            last_place = ends[at] - 1 - (ends[at] - 1 - self._start) % self._period
            if last_place + self._run > starts[at] and self._wanted(self._segments.values[at]):
                return starts[at]
        return None
