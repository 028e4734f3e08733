"""report_peak_memory: the exact peak of a named stretch of code."""

import collections
import dataclasses
import logging
import os
import sys
import threading
import time

import torch.distributed as dist

from .._base import _C
from .._base.errors import InvalidArgumentError
from .._base.units import count_of, format_bytes
from .._leaks.scope import Scope
from .._leaks.watching import Span, Track, Watcher, note_phase, tracks_all
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from . import accelerator

_SITES_IN_A_REPORT = 5

_logger = logging.getLogger("symmem.memory")
_this_thread = threading.local()


@dataclasses.dataclass
class PeakMemory:
    """One run of a phase. All but ``phase``, ``rank`` and ``start_bytes`` are set as it ends."""

    __module__ = "symmem"

    phase: str
    rank: int
    #: The symmetric memory that was active as the phase began. The peak includes it.
    start_bytes: int
    peak_active_bytes: int = 0
    #: This counts symmetric memory only, with pads, rounding, workspaces, pending and cached.
    peak_reserved_bytes: int = 0
    #: What was allocated during the phase, and is still active at its end.
    retained_bytes: int = 0
    retained: tuple[AllocationRecord, ...] = dataclasses.field(default=(), repr=False)
    #: The peaks of torch's allocator on the current accelerator, if there is one.
    peak_accelerator_allocated_bytes: int | None = None
    peak_accelerator_reserved_bytes: int | None = None
    #: The name of the exception that ended the phase.
    error: str | None = None

    def __str__(self) -> str:
        text = (
            f"[rank {self.rank}] {self.phase}{f' (raised {self.error})' if self.error else ''}: "
            f"peak active {format_bytes(self.peak_active_bytes)}, "
            f"peak reserved {format_bytes(self.peak_reserved_bytes)}, "
            f"retained {format_bytes(self.retained_bytes)}"
        )
        if (allocated := self.peak_accelerator_allocated_bytes) is not None:
            text += (
                f"; accelerator peak allocated {format_bytes(allocated)}"
                f", peak reserved {format_bytes(self.peak_accelerator_reserved_bytes or 0)}"
            )
        by_site = collections.defaultdict(list)
        for record in self.retained:
            by_site[record.site].append(record.nbytes)
        ranked = sorted(by_site.items(), key=lambda pair: -sum(pair[1]))
        for site, sizes in ranked[:_SITES_IN_A_REPORT]:
            amount = f"{format_bytes(sum(sizes))} in {count_of(len(sizes), 'allocation')}"
            text += f"\n  retained {amount} from {site}"
        if rest := len(ranked[_SITES_IN_A_REPORT:]):
            text += f"\n  and less from {count_of(rest, 'other site')}"
        return text


def this_rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    launched_as = os.environ.get("RANK", "").strip()
    return int(launched_as) if launched_as.isdecimal() else 0


class _PhaseScope(Scope[PeakMemory]):
    def __init__(self, name: str, ordinary: bool) -> None:
        self._name = name
        self._ordinary = ordinary

    def open(self) -> PeakMemory:
        self._watcher = Watcher(ordinary=self._ordinary)
        self._accelerator = accelerator.Peaks()
        start_bytes = self._watcher.watch.summary().peak_active
        self._report = PeakMemory(self._name, this_rank(), start_bytes)
        self._span = Span(self._name, threading.get_native_id(), time.monotonic_ns())
        note_phase(self._span)
        self._nesting: list[Span] = vars(_this_thread).setdefault("spans", [])
        self._nesting.append(self._span)
        _C.diagnostics.set_phase(self._name)
        return self._report

    def close(self, error: BaseException | None) -> None:
        self._nesting.remove(self._span)  # It may not be last: generators end in any order.
        _C.diagnostics.set_phase(self._nesting[-1].name if self._nesting else "")
        summary = self._watcher.close()
        self._accelerator.close()

        report = self._report
        report.peak_active_bytes = summary.peak_active
        reserved = sum(heap.stats().reserved_bytes for heap in context.heaps.matching())
        report.peak_reserved_bytes = max(summary.peak_reserved, reserved)
        report.retained = tuple(accounting.record_of(life) for life in summary.lives())
        report.retained_bytes = sum(record.nbytes for record in report.retained)
        report.peak_accelerator_allocated_bytes = self._accelerator.allocated
        report.peak_accelerator_reserved_bytes = self._accelerator.reserved
        if error is not None and not isinstance(error, GeneratorExit):
            report.error = type(error).__name__
        self._span.end = time.monotonic_ns()
        self._span.peak_bytes, self._span.error = summary.peak_active, report.error
        _log(report)


def _log(report: PeakMemory) -> None:
    """A report that was asked for shows by default, which an INFO record would not."""
    level = _logger.level or logging.getLogger("symmem").level
    if _logger.disabled or max(level - 1, logging.root.manager.disable) >= logging.INFO:
        return
    if _logger.hasHandlers():
        _logger.handle(
            _logger.makeRecord(_logger.name, logging.INFO, __file__, 0, str(report), (), None)
        )
    elif sys.stderr is not None:
        sys.stderr.write(f"{report}\n")  # One write, since ranks share the stream.


def report_peak_memory(phase: str, *, track: Track = "symmetric") -> Scope[PeakMemory]:
    """Context manager and decorator: logs the body's peak memory, also when the body raises.

    Every allocation is seen, on any thread, so no peak falls between samples. Phases nest, and
    leave symmem's global peaks alone. The report goes to the logger ``symmem.memory``, or to
    standard error where logging is not set up. Set that logger to ``WARNING`` to silence it.

    A phase resets the peaks of torch's allocator, so ``torch.cuda.max_memory_allocated()`` counts
    from the latest phase's start. Resetting them inside a phase hides what came before.

    Args:
        phase: the name, which also labels what this thread allocates meanwhile.
        track: ``"all"`` adds the ordinary tensors that the body creates, backward pass included.
    """
    if not isinstance(phase, str):
        raise TypeError(f'phase must be a name such as "forward", not {type(phase).__name__}')
    if not phase.strip():
        raise InvalidArgumentError('phase is blank; expected a name such as "forward"')
    return _PhaseScope(phase, tracks_all(track))
