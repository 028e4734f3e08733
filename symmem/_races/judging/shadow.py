"""Shadow memory, which remembers who last touched each byte, and when.

A buffer's bytes are kept in *layers*, one for each rank, kind of access and line of code. So a
later line never hides an earlier one's race, and a loop only overwrites what it noted before.
"""

import operator
from collections.abc import Hashable, Iterator
from typing import TypeAlias

from ..regions import Dims, Region
from .accesses import Access, Race, conflict
from .clocks import Clock, all_cover
from .observations import Observations
from .segments import Segments

#: A layer with at most this many latest accesses is skipped whole if those are all ordered.
_FEW = 4
_stamp_of = operator.attrgetter("stamp")

#: Accesses of which none is known to precede another. Programs and streams make it several.
_Latest: TypeAlias = tuple[Access, ...]


class _Layer(Segments[_Latest]):
    __slots__ = ("latest",)

    def __init__(self, dims: Dims) -> None:
        super().__init__(dims)
        self.latest: _Latest = ()


class Shadow:
    def __init__(self) -> None:
        self.observations = Observations()
        self._buffers: dict[Hashable, dict[Hashable, _Layer]] = {}

    def races_of(
        self, access: Access, regions: list[Region], clock: Clock, own_clock: Clock
    ) -> Iterator[Race]:
        """Yields a race for each layer with conflicting accesses that ``clock`` does not cover.
        For those of the same rank, ``own_clock`` takes its place.
        """

        def has_unordered(latest: _Latest) -> bool:
            return not all(map(known.covers, map(_stamp_of, latest)))

        def race_in(start: int, end: int, latest: _Latest) -> Race | None:
            for each in latest:
                if not known.covers(each.stamp):
                    first = self.observations.first_unordered(each, start, end, known)
                    if first < end:
                        return Race(each, access, first, end)
            return None

        for layer in self._buffers.get(access.buffer[:2], {}).values():
            latest = layer.latest
            if not conflict(access, latest[0]):
                continue
            known = own_clock if latest[0].rank == access.rank else clock
            if len(latest) > _FEW or has_unordered(latest):
                for region in regions:
                    if race := layer.find(region, has_unordered, race_in):
                        yield race
                        break

    def add(self, access: Access, regions: list[Region], clock: Clock) -> None:
        """Notes the access. Whoever comes after it also comes after ``clock``."""

        def superseding(latest: _Latest) -> _Latest:
            first, last = 0, len(latest)
            if last and latest[-1].stamp[0] is access.stamp[0]:
                last -= 1
            while first < last and clock.covers(latest[first].stamp):
                first += 1
            return (*latest[first:last], access)

        layers = self._buffers.setdefault(access.buffer[:2], {})
        for start, run, dims in regions:
            key = access.rank, access.kind, access.scope, access.label, access.group, dims
            layer = layers.get(key) or layers.setdefault(key, _Layer(dims))
            layer.latest = superseding(layer.latest)
            layer.assign(start, start + run, (access,), superseding)

    def forget(self, horizon: list[Clock]) -> int:
        """Drops what all these clocks cover, and returns how many runs and such are left."""

        def matters(latest: _Latest) -> bool:
            return not all(all_cover(horizon, each.stamp) for each in latest)

        left, oldest = 0, {}
        for name, layers in list(self._buffers.items()):
            for key, layer in list(layers.items()):
                if matters(layer.latest):
                    layer.keep(matters)
                    left += len(layer.starts)
                else:
                    del layers[key]
            serials = [run[0].serial for layer in layers.values() for run in layer.values]
            if serials:
                oldest[name] = min(serials)
            else:
                del self._buffers[name]
        return left + self.observations.forget(oldest)
