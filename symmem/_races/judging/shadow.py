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


class _Layers:
    """One buffer's layers."""

    __slots__ = ("by_key", "conflicting")

    def __init__(self) -> None:
        self.by_key: dict[Hashable, _Layer] = {}
        #: For each sort of access, the layers that conflict with it. A change of layers clears it.
        self.conflicting: dict[Hashable, list[_Layer]] = {}

    def in_conflict_with(self, access: Access) -> list[_Layer]:
        sort = access.rank, access.kind, access.scope, access.group
        if (found := self.conflicting.get(sort)) is None:
            found = [each for each in self.by_key.values() if conflict(access, each.latest[0])]
            self.conflicting[sort] = found
        return found


class Shadow:
    def __init__(self) -> None:
        self.observations = Observations()
        self._buffers: dict[Hashable, _Layers] = {}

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

        if not (regions and (layers := self._buffers.get(access.buffer[:2]))):
            return
        lowest = regions[0][0] if len(regions) == 1 else 0
        for layer in layers.in_conflict_with(access):
            if not layer.dims and layer.ends[-1] <= lowest:
                continue  # This is the case of the data's layers, for an access to the signal pad.
            latest = layer.latest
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

        name = access.buffer[:2]
        layers = self._buffers.get(name) or self._buffers.setdefault(name, _Layers())
        for start, run, dims in regions:
            key = access.rank, access.kind, access.scope, access.label, access.group, dims
            if (layer := layers.by_key.get(key)) is None:
                layer = layers.by_key[key] = _Layer(dims)
                layers.conflicting.clear()
            layer.latest = superseding(layer.latest)
            layer.assign(start, start + run, (access,), superseding)

    def forget(self, horizon: list[Clock]) -> int:
        """Drops what all these clocks cover, and returns how many runs and such are left."""

        def matters(latest: _Latest) -> bool:
            return not all(all_cover(horizon, each.stamp) for each in latest)

        left, oldest = 0, {}
        for name, layers in list(self._buffers.items()):
            layers.conflicting.clear()
            for key, layer in list(layers.by_key.items()):
                if keeps := matters(layer.latest):
                    layer.keep(matters)
                if not (keeps and layer.starts):
                    del layers.by_key[key]
            serials = [run[0].serial for layer in layers.by_key.values() for run in layer.values]
            left += len(serials)
            if serials:
                oldest[name] = min(serials)
            else:
                del self._buffers[name]
        return left + self.observations.forget(oldest)
