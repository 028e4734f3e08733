"""Draws a trace's memory over time as SVG. No text from the trace goes in, so none is escaped."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from .trace_file import Buffer, Contents

#: The drawing's own units. The page stretches it to fit.
COLUMNS = 800
HEIGHT = 200


@dataclasses.dataclass(frozen=True)
class Column:
    """The bytes at one instant."""

    #: The bytes of buffers that are never released, and then of the others past their last use.
    unreleased: int = 0
    idle: int = 0
    active: int = 0
    reserved: int = 0


def is_unreleased(buffer: Buffer) -> bool:
    return not buffer.released and not buffer.persistent


def _column_of(time: float, duration: float) -> int:
    return int(min(time / duration, 1) * (COLUMNS - 1)) if duration else 0


def columns(contents: Contents) -> list[Column]:
    """Each column shows the fullest instant of its slice of time, so that no peak is lost."""
    changes = [
        (level.at, 1, level.symmetric + level.ordinary, level.reserved) for level in contents.levels
    ]
    for buffer in contents.buffers:
        if is_unreleased(buffer):
            changes.append((buffer.start, 0, buffer.nbytes, 0))
        elif buffer.idle_from is not None:
            changes += [(buffer.idle_from, 0, 0, buffer.nbytes), (buffer.end, 0, 0, -buffer.nbytes)]
    by_column = collections.defaultdict(list)
    for change in sorted(changes, key=lambda change: change[:2]):
        by_column[_column_of(change[0], contents.header.duration)].append(change[1:])

    drawn = []
    unreleased = idle = active = reserved = 0
    for index in range(COLUMNS):
        instants = [(active, unreleased, idle, reserved)]
        for is_level, first, second in by_column[index]:
            if is_level:
                active, reserved = first, second
                instants.append((active, unreleased, idle, reserved))
            else:
                unreleased, idle = unreleased + first, idle + second
        total, kept, unused, _ = max(instants)
        kept = min(kept, total)
        drawn.append(Column(kept, min(unused, total - kept), total, max(i[3] for i in instants)))
    return drawn


def _outline(values: Sequence[int], ceiling: int) -> str:
    steps, x = [], 0
    for y, run in itertools.groupby(round(HEIGHT * (1 - v / ceiling), 1) for v in values):
        x += len(list(run))
        steps.append(f"V{y:g}H{x}")
    return f"M0 {HEIGHT}{''.join(steps)}"


def _svg(height: int, label: str, shapes: Iterable[str]) -> str:
    return (
        f'<svg viewBox="0 0 {COLUMNS} {height}" preserveAspectRatio="none" role="img" '
        f'aria-label="{label}">{"".join(shapes)}</svg>'
    )


def areas(drawn: Sequence[Column], ceiling: int) -> str:
    """Draws the chart's layers, which are from the bottom: never released, in use, idle."""
    layers = {
        "idle": [column.active for column in drawn],
        "used": [column.active - column.idle for column in drawn],
        "unreleased": [column.unreleased for column in drawn],
    }
    shapes = [
        f'<path class="{name}" d="{_outline(values, ceiling)}V{HEIGHT}Z"/>'
        for name, values in layers.items()
    ]
    reserved = _outline([column.reserved for column in drawn], ceiling)
    return _svg(HEIGHT, "Memory over time", [*shapes, f'<path class="reserved" d="{reserved}"/>'])


def strip(buffers: Iterable[Buffer], duration: float) -> str:
    """Draws when a site's buffers were in use (upper band), and idle or unreleased (lower)."""
    depth = {name: [0] * (COLUMNS + 1) for name in ("used", "idle", "unreleased")}

    def cover(name: str, start: float, end: float) -> None:
        depth[name][_column_of(start, duration)] += 1
        depth[name][_column_of(max(start, end), duration) + 1] -= 1

    for buffer in buffers:
        cover("used", buffer.start, buffer.end if buffer.idle_from is None else buffer.idle_from)
        if is_unreleased(buffer):
            cover("unreleased", buffer.start, buffer.end)
        elif buffer.idle_from is not None:
            cover("idle", buffer.idle_from, buffer.end)
    shapes = []
    for name, deltas in depth.items():
        boxes, x = [], 0
        for covered, run in itertools.groupby(map(bool, itertools.accumulate(deltas))):
            width = len(list(run))
            if covered:
                boxes.append(f"M{x} {0 if name == 'used' else 1}h{width}v1H{x}Z")
            x += width
        if boxes:
            shapes.append(f'<path class="{name}" d="{"".join(boxes)}"/>')
    return _svg(2, "When these buffers were active", shapes)
