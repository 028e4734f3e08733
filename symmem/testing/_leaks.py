"""The leak checks."""

import collections
import contextlib
import gc
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._api.statistics import num_active_allocations
from .._base import _C, arguments
from .._base.devices import DeviceLike
from .._base.errors import SymmemError
from .._base.units import count_of, format_bytes, parse_seconds
from .._bootstrap import consensus
from .._diagnostics import explanations
from .._diagnostics.scope import Scope
from .._diagnostics.watching import Track, Watcher, tracks_all
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from .._runtime.settling import settle

Ignored = torch.Tensor | Iterable[torch.Tensor]


class LeakError(AssertionError):
    """Memory that should have been released is still held."""

    __module__ = "symmem.testing"


class _CollectorPause:
    """A cycle must be reported every time, not only when the collector has yet to run.

    Checks on several threads end in any order, so the last one out starts it again.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._checks = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if self._checks == 0:
                self._was_enabled = gc.isenabled()
            self._checks += 1
            gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._checks -= 1
            if self._checks == 0 and self._was_enabled:
                gc.enable()


_without_collector = _CollectorPause()


def _tensors_in(ignore: Ignored) -> list[torch.Tensor]:
    if isinstance(ignore, torch.Tensor):
        return [ignore]
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be tensors, not {type(ignore).__name__}")
    return [arguments.tensor(tensor, "each of ignore") for tensor in ignore]


def _ids_of(ignore: Ignored) -> set[int]:
    tensors = _tensors_in(ignore)
    for tensor in tensors:
        if flatten := getattr(tensor, "__tensor_flatten__", None):  # A DTensor, say.
            parts = (getattr(tensor, name) for name in flatten()[0])
            tensors.extend(part for part in parts if isinstance(part, torch.Tensor))
    return {found for tensor in tensors if (found := explanations.buffer_of(tensor))}


def _active(device: DeviceLike, excused: set[int]) -> list[AllocationRecord]:
    return [
        record
        for record, snapshot in accounting.snapshots(context.heaps.matching(device))
        if snapshot.state == "active" and not snapshot.persistent and record.id not in excused
    ]


def _report(suspects: Callable[[], list[AllocationRecord]]) -> str:
    """Empty if they all go within the moment that torch's worker threads may need."""
    if settle(lambda: not suspects()) or not (records := suspects()):
        return ""
    symmetric = sum(record.id > 0 for record in records)
    counts = [(symmetric, "symmetric allocation"), (len(records) - symmetric, "ordinary tensor")]
    what = " and ".join(count_of(*pair) for pair in counts if pair[0])
    total = format_bytes(sum(record.nbytes for record in records))
    return f"{what} still active ({total}):\n{explanations.listing(records)}"


def assert_no_active_allocations(device: DeviceLike = None, *, ignore: Ignored = ()) -> None:
    """Raises ``LeakError`` if this rank has active allocations. Runs no garbage collection."""
    __tracebackhide__ = True
    with _without_collector:
        excused = _ids_of(ignore)
        del ignore  # The error's traceback will hold this frame.
        if report := _report(lambda: _active(device, excused)):
            raise LeakError(report)


def assert_all_freed(
    device: DeviceLike = None, *, ignore: Ignored = (), timeout: float | None = None
) -> None:
    """Collective: raises ``LeakError`` on all ranks if any has active, pending or cached memory.

    ``timeout`` is the seconds to wait for the other ranks to make the call.
    """
    __tracebackhide__ = True
    patience = seconds = context.heaps.timeout()
    with _without_collector:
        try:
            seconds = patience if timeout is None else parse_seconds(timeout, "timeout")
            context.heaps.matching(device)
            excused = _ids_of(ignore)
        except (SymmemError, TypeError) as error:
            consensus.refuse(
                context.groups.resolve(None, seconds), "assert_all_freed", error, seconds
            )
        del ignore  # The error's traceback will hold this frame.
        world = context.groups.resolve(None, seconds)

        def gather(value: object, wait: float) -> list[Any]:
            gathered = world.gather("assert_all_freed", json.dumps(value).encode(), wait)
            return [json.loads(each) for each in gathered]

        gather(None, seconds)
        # All are here. A rank that has a leak takes a while to explain it.
        patience = max(patience, seconds)
        own = _report(lambda: _active(device, excused))
        # Found before collecting, since a destroyed graph lets go a moment later.
        in_graphs = _held_by_graphs(device)
        states = gather([own, num_active_allocations(device) + len(in_graphs)], patience)
        context.collect(device, patience)
        excusing = {rank for rank, (leak, active) in enumerate(states) if active and not leak}
        unfreed = gather(_unfreed(device, excusing, in_graphs), patience)

    findings = collections.defaultdict(list)
    for rank, (leak, _) in enumerate(states):
        findings[leak].append(rank)
    for rank, reports in enumerate(unfreed):
        for report in reports:
            findings[report].append(rank)
    findings.pop("", None)
    if findings:
        raise LeakError(
            "\n".join(f"{explanations.name_ranks(who)}: {what}" for what, who in findings.items())
        )


def _held_by_graphs(device: DeviceLike) -> set[int]:
    return {
        record.id
        for record, snapshot in accounting.snapshots(context.heaps.matching(device))
        if snapshot.graphs and not snapshot.works
    }


def _unfreed(device: DeviceLike, excusing: set[int], in_graphs: set[int]) -> list[str]:
    """``excusing`` are the ranks that hold only what is ignored, persistent or in a CUDA graph."""
    causes = collections.defaultdict(list)
    for record, snapshot in accounting.snapshots(context.heaps.matching(device)):
        waits_for_excused = snapshot.holders and excusing.issuperset(snapshot.holders)
        excused = snapshot.persistent or waits_for_excused or record.id in in_graphs
        if snapshot.state != "active" and not excused:
            causes[explanations.why_unfreed(snapshot)].append(record)
    return [f"{cause}:\n{accounting.describe(records)}" for cause, records in causes.items()]


class LeakCheck(Scope[None]):
    """``assert_no_leaks``, in the pieces that the pytest plugin needs."""

    def __init__(self, track: Track, ignore: Ignored = ()) -> None:
        self._ordinary = tracks_all(track)
        tensors = _tensors_in(ignore)
        self._ignore = tensors if isinstance(ignore, Iterator) else ignore

    def open(self) -> None:
        self.excused: set[int] = set()
        self._watcher = Watcher(ordinary=self._ordinary)
        _without_collector.__enter__()

    def suspects(self) -> list[AllocationRecord]:
        return [
            accounting.record_of(life)
            for life in self._watcher.summary().lives()
            if not life.persistent and life.id not in self.excused and (life.nbytes or life.id > 0)
        ]

    def close(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        try:
            if error is None:
                self.excused |= _ids_of(self._ignore)
                if report := _report(self.suspects):
                    raise LeakError(report)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._watcher.close()
        _without_collector.__exit__()


def assert_no_leaks(*, track: Track = "symmetric", ignore: Ignored = ()) -> Scope[None]:
    """Context manager and decorator: what the body allocates must be released when it ends.

    The cycle collector is paused meanwhile. The body's own exception passes unchanged.

    Args:
        track: ``"all"`` adds the ordinary tensors that the body creates, backward pass included.
        ignore: tensors that may stay. A list is read at the end, so the body may add to it.
    """
    return LeakCheck(track, ignore)


@contextlib.contextmanager
def expect_persistent() -> Iterator[None]:
    """What this thread allocates inside is a deliberate cache, and no check reports it."""
    previous = _C.set_persistent(True)
    try:
        yield
    finally:
        _C.set_persistent(previous)
