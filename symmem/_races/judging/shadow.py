"""Shadow memory, which remembers who last touched each byte, and when.

A buffer's bytes are kept in *layers*, one for each rank, kind of access and line of code. So a
later line never hides an earlier one's race, and a loop only overwrites what it noted before.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

from ..events import ATOMIC, UNTIL_WAITED, WRITE, Buffer, Label, Touch
from ..regions import Dims
from .clocks import Clock, Stamp, SyncPoint, all_cover, covers
from .segments import Segments

#: A layer with at most this many latest accesses is skipped whole if those are all ordered.
_FEW = 4


class Access(NamedTuple):
    stamp: Stamp
    rank: int
    kind: int
    label: Label
    #: The group, for a collective. A group's collectives run in order, even with no wait between.
    group: Hashable
    #: The remaining fields are for reports. ``Timeline`` explains the last two.
    buffer: Buffer
    position: tuple[int, int]
    orders: dict[int, SyncPoint]


class Race(NamedTuple):
    one: Access
    other: Access
    start: int
    end: int


#: Accesses of which none is known to precede another. Only a kernel's programs make it several.
_Latest: TypeAlias = tuple[Access, ...]


class _Layer(Segments[_Latest]):
    __slots__ = ("latest",)

    def __init__(self, dims: Dims) -> None:
        super().__init__(dims)
        self.latest: _Latest = ()


class Shadow:
    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], dict[Hashable, _Layer]] = {}

    def races_of(self, access: Access, touch: Touch, clock: Clock) -> Iterator[Race]:
        """Yields a race for each layer with conflicting accesses that ``clock`` does not cover."""

        def unordered(latest: _Latest) -> Access | None:
            for each in latest:
                if not covers(clock, each.stamp):
                    return each
            return None

        _, buffer, regions = touch
        for layer in self._buffers.get(buffer[:2], {}).values():
            latest = layer.latest
            if _conflict(access, latest[0]) and (len(latest) > _FEW or unordered(latest)):
                for region in regions:
                    if (found := layer.find(region, unordered)) and (other := unordered(found[2])):
                        yield Race(other, access, *found[:2])
                        break

    def add(self, access: Access, touch: Touch, clock: Clock) -> None:
        """Notes the access. Whoever comes after it also comes after ``clock``."""

        def superseding(latest: _Latest) -> _Latest:
            first, last = 0, len(latest)
            if last and latest[-1].stamp[0] is access.stamp[0]:
                last -= 1
            while first < last and covers(clock, latest[first].stamp):
                first += 1
            return (*latest[first:last], access)

        _, buffer, regions = touch
        layers = self._buffers.setdefault(buffer[:2], {})
        for start, run, dims in regions:
            key = access.rank, access.kind, access.label, access.group, dims
            layer = layers.get(key) or layers.setdefault(key, _Layer(dims))
            layer.latest = superseding(layer.latest)
            layer.assign(start, start + run, (access,), superseding)

    def forget(self, horizon: list[Clock]) -> int:
        """Drops what all these clocks cover, and returns how many runs are left."""

        def matters(latest: _Latest) -> bool:
            return not all(all_cover(horizon, each.stamp) for each in latest)

        left = 0
        for name, layers in list(self._buffers.items()):
            for key, layer in list(layers.items()):
                if matters(layer.latest):
                    layer.keep(matters)
                    left += len(layer.starts)
                else:
                    del layers[key]
            if not layers:
                del self._buffers[name]
        return left


def _conflict(new: Access, old: Access) -> bool:
    if not (new.kind | old.kind) & WRITE or new.kind & old.kind & ATOMIC:
        return False
    if new.rank != old.rank:
        return True
    # A rank can race with its own asynchronous call, which is added when it ends.
    return new.label[2] == UNTIL_WAITED and (new.group is None or new.group != old.group)
