"""record(): memory over time, and the buffers that outlived their use."""

import dataclasses
import os
import time

from .._base import _C, arguments
from .._base.errors import InvalidArgumentError
from .._base.units import count_of, format_bytes
from .._leaks import reports
from .._leaks.scope import Scope
from .._leaks.watching import Track, Watcher, tracks_all
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from . import phases, trace_file


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdleBuffer(AllocationRecord):
    """A buffer that stayed active while other work went on, and was not used again."""

    __module__ = "symmem"

    #: ``"file:line"`` and the operation of its last use; both ``None`` if it was never used.
    last_use: str | None
    last_operation: str | None
    #: The operations and allocations that it sat through.
    idle_steps: int
    idle_seconds: float
    #: Whether it was idle at the trace's peak, which an earlier release would have lowered.
    at_peak: bool
    #: False if it was still active when the recording ended.
    released: bool

    def __str__(self) -> str:
        use = "never used"
        if self.last_operation:
            use = f"last used by {self.last_operation} at {self.last_use or '<unknown>'}"
        return (
            f"{accounting.headline(self)}: {use}, then held for "
            f"{count_of(self.idle_steps, 'step')}{', through the peak' if self.at_peak else ''}"
            f"{'' if self.released else ', and never released'}"
        )


class Trace:
    """What ``record`` has seen. It can be read during the recording and after it, however that
    ended, and it keeps no tensor alive.
    """

    __module__ = "symmem"

    def __init__(self, _ordinary: bool, _capacity: int) -> None:
        self._started, self._started_unix = time.monotonic_ns(), time.time_ns()
        self._rank = phases.this_rank()
        self._error: str | None = None
        self._watcher = Watcher(ordinary=_ordinary, uses=True, capacity=_capacity)

    def _finish(self, error: BaseException | None) -> None:
        self._watcher.close()
        self._rank = self._rank or phases.this_rank()
        if error is not None and not isinstance(error, GeneratorExit):
            self._error = type(error).__name__

    def __repr__(self) -> str:
        return f"<symmem.Trace of rank {self._rank}, peak {format_bytes(self.peak_bytes)}>"

    @property
    def peak_bytes(self) -> int:
        """The most that was active at once, with the symmetric memory that was there before."""
        return self._watcher.summary().peak_active

    def held_after_last_use(self) -> list[IdleBuffer]:
        """The buffers that could have been released earlier, worst first: by size times steps.

        Only this rank's uses are seen. Those from ``expect_persistent`` are left out.
        """
        summary = self._watcher.summary()
        idle = [buffer for life in summary.lives() if (buffer := _idle_buffer(life, summary))]
        return sorted(idle, key=lambda buffer: -buffer.nbytes * buffer.idle_steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome trace-event JSON, for ``symmem view`` or Perfetto.

        ``{rank}`` in the path stands for this rank. A path that ends in ``.gz`` is compressed.
        If unreleased memory is still held, this searches for its holders, as ``explain`` does.
        """
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
        trace_file.write(self._contents(), os.fsdecode(path).replace("{rank}", str(self._rank)))

    def _contents(self) -> trace_file.Contents:
        summary = self._watcher.summary()
        ended = max(summary.now.nanoseconds, self._started)

        def micros(nanoseconds: int) -> float:
            return (min(max(nanoseconds, self._started), ended) - self._started) / 1000

        lives = summary.lives()
        holders = reports.holder_of_each(
            [accounting.record_of(life) for life in lives if not (life.released or life.persistent)]
        )
        buffers = []
        for life in lives:
            idle = _idle_buffer(life, summary)
            buffers.append(
                trace_file.Buffer(
                    id=life.id,
                    start=micros(life.born.nanoseconds),
                    end=micros(life.released.nanoseconds if life.released else ended),
                    nbytes=life.nbytes,
                    dtype=life.dtype,
                    shape=life.shape,
                    device=life.device,
                    site=life.site,
                    stack=life.stack.splitlines(),
                    phase=life.phase or None,
                    persistent=life.persistent,
                    released=life.released is not None,
                    last_use=life.use_site,
                    last_operation=life.use_operation,
                    idle_from=micros(life.used.nanoseconds) if idle else None,
                    idle_steps=idle.idle_steps if idle else 0,
                    holder=holders.get(life.id),
                )
            )
        return trace_file.Contents(
            header=trace_file.Header(
                rank=self._rank,
                track="all" if self._watcher.ordinary else "symmetric",
                start_unix_us=self._started_unix // 1000,
                duration=micros(ended),
                peak_bytes=summary.peak_active,
                peak_at=micros(summary.peak.nanoseconds),
                peak_reserved_bytes=summary.peak_reserved,
                dropped_buffers=summary.dropped,
                error=self._error,
            ),
            levels=[trace_file.Level(micros(at), *sizes) for at, *sizes in summary.levels()],
            phases=[
                trace_file.Phase(
                    span.name,
                    span.thread,
                    micros(span.start),
                    micros(span.end or ended),
                    span.peak_bytes,
                    span.error,
                )
                for span in self._watcher.spans.copy()
            ],
            buffers=buffers,
        )


def _idle_buffer(
    life: _C.diagnostics.Lifetime, summary: _C.diagnostics.Summary
) -> IdleBuffer | None:
    used, end = life.used, life.released or summary.now
    if end.step == used.step or life.persistent or not life.nbytes:
        return None
    return IdleBuffer(
        **vars(accounting.record_of(life)),
        last_use=life.use_site,
        last_operation=life.use_operation,
        idle_steps=end.step - used.step,
        idle_seconds=(end.nanoseconds - used.nanoseconds) / 1e9,
        at_peak=used.step < summary.peak.step <= end.step,
        released=life.released is not None,
    )


class _Recording(Scope[Trace]):
    def __init__(self, ordinary: bool, capacity: int) -> None:
        self._ordinary = ordinary
        self._capacity = capacity

    def open(self) -> Trace:
        self._trace = Trace(self._ordinary, self._capacity)
        return self._trace

    def close(self, error: BaseException | None) -> None:
        self._trace._finish(error)


def record(*, track: Track = "symmetric", max_buffers: int = 50_000) -> Scope[Trace]:
    """Context manager: yields a ``Trace`` of the body's allocations, their uses, and its phases.

    Args:
        track: ``"all"`` adds the ordinary tensors that the body creates, backward pass included.
        max_buffers: bounds the trace's own memory. Beyond this many released buffers, the oldest
            are dropped, apart from the worst idlers. The peak stays exact.
    """
    if not 1 <= (capacity := arguments.integer(max_buffers, "max_buffers")) <= 10**9:
        raise InvalidArgumentError(f"max_buffers is {capacity}; expected 1 to 1000000000")
    return _Recording(tracks_all(track), capacity)
