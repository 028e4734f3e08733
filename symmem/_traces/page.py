"""The page that ``symmem view`` writes. Every text from a trace passes through ``html.escape``."""

import base64
import collections
import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources

from .._base.units import count_of, format_bytes
from .._leaks.libraries import is_library
from . import chart
from .trace_file import Buffer, Contents, Header, Phase

_SITES_SHOWN = 12
_HOLDERS_SHOWN = 5
_PHASE_LANES = 4
_OPEN_SECTIONS = 4

#: This matches the folders before the name in each "file:line".
_FOLDERS = re.compile(r"(?<=[ (])/(?:[^\s/]+/)+(?=[^\s/]+:\d)")

_LEGEND = {
    "used": "in use",
    "idle": "idle: held after its last use",
    "unreleased": "unreleased when the recording ended",
    "reserved": "reserved symmetric memory",
}


@dataclasses.dataclass(frozen=True)
class Section:
    """One trace, already drawn, so that a thousand need not be in memory together."""

    name: str
    header: Header
    idle_at_peak: int
    unreleased: int
    html: str

    @staticmethod
    def of(name: str, contents: Contents) -> "Section":
        header = contents.header
        idle = sum(b.nbytes for b in contents.buffers if _idle_at(header.peak_at, b))
        unreleased = sum(b.nbytes for b in contents.buffers if chart.is_unreleased(b))
        parts = [*_notes(header), _plot(contents), _holders(contents.buffers), _sites(contents)]
        parts.append(_phase_table(contents.phases))
        return Section(name, header, idle, unreleased, "".join(parts))


def render(sections: Iterable[Section]) -> str:
    ordered = sorted(sections, key=lambda each: (each.header.rank, each.header.start_unix_us))
    by_peak = sorted(range(len(ordered)), key=lambda index: -ordered[index].header.peak_bytes)
    script, style = (
        resources.files(__package__).joinpath(name).read_text() for name in ("page.js", "page.css")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    legend = "".join(f'<li><i class="{key}"></i>{text}</li>' for key, text in _LEGEND.items())
    body = "\n".join(
        f'<details class="trace"{" open" if index in by_peak[:_OPEN_SECTIONS] else ""}>'
        f"<summary>{_summary(section)}</summary>{section.html}</details>"
        for index, section in enumerate(ordered)
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>symmem memory report</title><style>{style}</style></head><body>\n"
        f'<header><h1>symmem memory report</h1><ul class="legend">{legend}</ul></header>\n'
        f"<main>{body}</main>\n<script>{script}</script></body></html>\n"
    )


def _idle_at(time: float, buffer: Buffer) -> bool:
    return (
        buffer.released and buffer.idle_from is not None and buffer.idle_from < time <= buffer.end
    )


def _duration(microseconds: float) -> str:
    if microseconds >= 999_000:
        return f"{microseconds / 1e6:,.2f} s"
    return f"{microseconds / 1e3:.3g} ms" if microseconds else "0"


def _figure(label: str, nbytes: int, mark: str = "") -> str:
    classes = f"figure {mark}" if nbytes else "figure"
    return f'<span class="{classes}"><b>{format_bytes(nbytes)}</b> {label}</span>'


def _summary(section: Section) -> str:
    header = section.header
    error = f'<span class="figure unreleased"><b>{escape(header.error or "")}</b></span>'
    return (
        f'<h2>Rank {header.rank}</h2><span class="file">{escape(section.name)}</span>'
        + (error if header.error else "")
        + _figure("peak", header.peak_bytes)
        + _figure("idle at the peak", section.idle_at_peak, "idle")
        + _figure("unreleased", section.unreleased, "unreleased")
    )


def _notes(header: Header) -> Iterator[str]:
    if header.dropped_buffers:
        yield (
            f'<p class="note">{count_of(header.dropped_buffers, "early buffer")} did not fit '
            "max_buffers: the table leaves them out, and the chart draws them as in use.</p>"
        )


def _percent(time: float, duration: float) -> float:
    return 100 * min(time / duration, 1) if duration else 0


def _plot(contents: Contents) -> str:
    header = contents.header
    drawn = chart.columns(contents)
    highest = max(header.peak_bytes, *(column.active for column in drawn))
    # Large workspaces or caches leave the top of the chart, rather than flatten the rest.
    reserved = max(column.reserved for column in drawn)
    highest = max(highest, min(reserved, 3 * highest or reserved), 4)
    tick = 1 << (highest // 4).bit_length()
    ceiling = math.ceil(highest * 1.12)
    grid = "".join(
        f'<div class="grid" style="bottom:{100 * value / ceiling:.2f}%">'
        f"<span>{format_bytes(value).replace('.0 ', ' ')}</span></div>"
        for value in range(0, ceiling, tick)
    )
    at = _percent(header.peak_at, header.duration)
    peak = (
        f'<div class="peak{" late" if at > 50 else ""}" '
        f'style="left:{at:.2f}%;bottom:{100 * header.peak_bytes / ceiling:.2f}%">'
        f"<span>peak {format_bytes(header.peak_bytes)}</span></div>"
    )
    readings = ";".join(
        f"{len(list(run))},{column.active},{column.idle},{column.unreleased},{column.reserved}"
        for column, run in itertools.groupby(drawn)
    )
    times = "".join(f"<span>{_duration(header.duration * i / 4)}</span>" for i in range(5))
    return (
        f'<div class="chart">{_lanes(contents.phases, header.duration)}'
        f'<div class="plot" data-readings="{readings}" data-duration="{header.duration}">'
        f"{grid}{chart.areas(drawn, ceiling)}{peak}<output hidden></output></div>"
        f'<div class="times">{times}</div></div>'
    )


def _lanes(phases: Sequence[Phase], duration: float) -> str:
    """Draws the phases as bars. Those too short to see share a bar with the one before."""
    ends = [-1.0] * _PHASE_LANES
    last_drawn = [-1.0] * _PHASE_LANES
    bars: list[list[str]] = [[] for _ in ends]
    for phase in sorted(phases, key=lambda phase: (phase.start, -phase.end)):
        lane = next((lane for lane, end in enumerate(ends) if end <= phase.start), None)
        if lane is None:
            continue
        ends[lane] = phase.end
        left, right = _percent(phase.start, duration), _percent(phase.end, duration)
        if right - last_drawn[lane] < 0.25 and not phase.error:
            continue
        last_drawn[lane] = right
        title = f"{phase.name}: {_duration(phase.end - phase.start)}"
        title += "" if phase.peak_bytes is None else f", peak {format_bytes(phase.peak_bytes)}"
        title += f", raised {phase.error}" if phase.error else ""
        bars[lane].append(
            f'<div class="phase{" failed" if phase.error else ""}" title="{escape(title)}" '
            f'style="left:{left:.2f}%;width:{right - left:.2f}%">{escape(phase.name)}</div>'
        )
    return "".join(f'<div class="lane">{"".join(lane)}</div>' for lane in bars if lane)


def _place(site: str) -> str:
    return f'<code title="{escape(site)}">{escape(os.path.basename(site))}</code>'


def _table(kind: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _folded_table(
    kind: str, headings: Sequence[str], rows: Sequence[Sequence[str]], shown: int, noun: str
) -> str:
    html = _table(kind, headings, rows[:shown])
    if rest := rows[shown:]:
        html += f"<details><summary>{count_of(len(rest), noun)}</summary>"
        html += f"{_table(kind, headings, rest)}</details>"
    return html


def _own_line(buffer: Buffer) -> str:
    """The innermost line of the user's own code that is known, or else the library's."""
    return next((site for site in buffer.stack if not is_library(site)), buffer.site)


def _holders(buffers: Sequence[Buffer]) -> str:
    by_holder = collections.defaultdict(list)
    for buffer in filter(chart.is_unreleased, buffers):
        if buffer.holder:
            by_holder[buffer.holder].append(buffer)

    def row(holder: str, held: list[Buffer]) -> list[str]:
        words = holder.removeprefix("held by ")
        short = _FOLDERS.sub("", words)
        return [
            f'<code title="{escape(words)}">{escape(short)}</code>',
            str(len(held)),
            format_bytes(sum(buffer.nbytes for buffer in held)),
            _place(_own_line(max(held, key=lambda buffer: buffer.nbytes))),
        ]

    ranked = sorted(by_holder.items(), key=lambda pair: -sum(each.nbytes for each in pair[1]))
    headings = ["Unreleased memory is held by", "Count", "Size", "The largest is from"]
    rows = [row(*pair) for pair in ranked]
    table = _folded_table("holders", headings, rows, _HOLDERS_SHOWN, "smaller holder")
    return table if rows else ""


def _sites(contents: Contents) -> str:
    header = contents.header
    by_site = collections.defaultdict(list)
    for buffer in contents.buffers:
        by_site[buffer.site, buffer.id > 0, tuple(buffer.stack[1:])].append(buffer)
    if not by_site:
        return '<p class="note">Nothing was allocated during this recording.</p>'

    def at_peak(buffers: list[Buffer]) -> int:
        return sum(b.nbytes for b in buffers if b.start <= header.peak_at <= b.end)

    def importance(buffers: list[Buffer]) -> tuple[bool, int, int]:
        is_own = not is_library(_own_line(buffers[0]))
        unreleased = sum(b.nbytes for b in buffers if chart.is_unreleased(b))
        return is_own, max(unreleased, at_peak(buffers)), sum(b.nbytes for b in buffers)

    def row(buffers: list[Buffer]) -> list[str]:
        largest = max(buffers, key=lambda buffer: buffer.nbytes)
        kind = f"{'symmetric' if largest.id > 0 else 'ordinary'} {largest.dtype}{largest.shape}"
        about = f"<small>{escape(kind)}, {escape(largest.device)}</small>"
        own = _own_line(largest)
        above = largest.stack[largest.stack.index(own) + 1 :] if own in largest.stack else []
        callers = "" if own == largest.site else f"<small>in {_place(largest.site)}</small>"
        callers += "".join(f"<small>from {_place(site)}</small>" for site in above[:3])
        return [
            _place(own) + about + callers,
            str(len(buffers)),
            format_bytes(largest.nbytes),
            format_bytes(at_peak(buffers)),
            _findings(buffers),
            chart.strip(buffers, header.duration),
        ]

    rows = [row(buffers) for buffers in sorted(by_site.values(), key=importance, reverse=True)]
    headings = ["Allocated at", "Count", "Largest", "At the peak", "Findings", "Over time"]
    return _folded_table("sites", headings, rows, _SITES_SHOWN, "more site")


def _findings(buffers: list[Buffer]) -> str:
    findings = []
    if kept := [buffer.nbytes for buffer in buffers if chart.is_unreleased(buffer)]:
        findings.append(
            f'<mark class="unreleased">{len(kept)} unreleased</mark> {format_bytes(sum(kept))}'
        )
    if idle := [buffer for buffer in buffers if buffer.idle_from is not None]:
        worst = max(idle, key=lambda buffer: buffer.nbytes * buffer.idle_steps)
        use = "never used"
        if worst.last_operation:
            use = f"after {_place(worst.last_use or '?')}"
            use += f"<small>{escape(worst.last_operation)}</small>"
        findings.append(f'<mark class="idle">{len(idle)} idle</mark> {use}')
    if any(buffer.persistent for buffer in buffers):
        findings.append("persistent")
    return "<br>".join(findings)


def _phase_table(phases: Sequence[Phase]) -> str:
    by_name = collections.defaultdict(list)
    for phase in phases:
        by_name[phase.name].append(phase)
    rows = [
        [
            escape(name),
            str(len(runs)),
            format_bytes(max(peaks))
            if (peaks := [r.peak_bytes for r in runs if r.peak_bytes is not None])
            else "unfinished",
            _duration(sum(run.end - run.start for run in runs)),
            " ".join(
                f'<mark class="unreleased">{escape(error)}</mark>'
                for error in sorted({run.error for run in runs if run.error})
            ),
        ]
        for name, runs in by_name.items()
    ]
    if not rows:
        return ""
    table = _table("phases", ["Phase", "Runs", "Peak", "Time", "Raised"], rows)
    return f"<details><summary>{count_of(len(rows), 'phase')}</summary>{table}</details>"
