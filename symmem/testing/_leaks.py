"""The leak checks."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Literal

import torch

from .. import _C, _accounting, _arguments, _groups, _heaps, _pool, _runtime, _tensors
from .._accounting import AllocationRecord
from .._devices import DeviceLike
from .._errors import InvalidArgumentError
from .._groups import verdict
from .._units import count_of, format_bytes, parse_seconds


class LeakError(AssertionError):
    """Memory that should have been released is still held."""

    __module__ = "symmem.testing"


def _ids_of(ignore: Iterable[torch.Tensor]) -> set[int]:
    tensors = [ignore] if isinstance(ignore, torch.Tensor) else ignore
    found = (_tensors.locate(_arguments.tensor(tensor, "each of ignore")) for tensor in tensors)
    return {allocation.id for allocation in found if allocation}


def _held(
    device: DeviceLike, state: str, excused: set[int]
) -> list[tuple[AllocationRecord, _C.Snapshot]]:
    return [
        (record, snapshot)
        for record, snapshot in _accounting.snapshots(device)
        if snapshot.state == state and not snapshot.persistent and record.id not in excused
    ]


def _still_active(device: DeviceLike, excused: set[int]) -> str:
    """Empty if nothing is."""
    if _runtime.settle(lambda: not _held(device, "active", excused)):
        return ""
    records = [record for record, _ in _held(device, "active", excused)]
    total = format_bytes(sum(record.nbytes for record in records))
    heading = f"{count_of(len(records), 'symmetric allocation')} still active ({total}):"
    return f"{heading}\n{_accounting.describe(records)}" if records else ""


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """A cycle must be reported every time, not only when the collector has yet to run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def assert_no_active_allocations(
    device: DeviceLike = None, *, ignore: Iterable[torch.Tensor] = ()
) -> None:
    """Raises ``LeakError`` if this rank has active allocations. Runs no garbage collection."""
    __tracebackhide__ = True
    with _without_collector():
        if report := _still_active(device, _ids_of(ignore)):
            raise LeakError(report)


def assert_all_freed(
    device: DeviceLike = None, *, ignore: Iterable[torch.Tensor] = (), timeout: float | None = None
) -> None:
    """Collective: raises ``LeakError`` on all ranks if any has active, pending or cached memory."""
    __tracebackhide__ = True
    seconds = _heaps.timeout() if timeout is None else parse_seconds(timeout, "timeout")
    world = _groups.resolve(None, seconds)

    def gather(step: verdict.Step) -> list[str]:
        return [each.decode() for each in verdict.gather(world, "assert_all_freed", step, seconds)]

    with _without_collector():
        reports = gather(lambda: _still_active(device, _ids_of(ignore)).encode())
    _runtime.collect_within(device, seconds)
    # With no rank at fault, what is pending waits for a tensor that its holder has excused.
    leaked = any(reports)
    unfreed = gather(lambda: _unfreed(device, with_pending=leaked).encode())
    findings = [
        f"rank {rank}: {finding}"
        for rank, pair in enumerate(zip(reports, unfreed, strict=True))
        for finding in pair
        if finding
    ]
    if findings:
        raise LeakError("\n".join(findings))


def _unfreed(device: DeviceLike, *, with_pending: bool) -> str:
    causes: dict[str, list[AllocationRecord]] = {}
    for record, snapshot in _held(device, "pending", set()) if with_pending else []:
        ranks = ", ".join(f"rank {rank}" for rank in snapshot.holders) or "a peer"
        causes.setdefault(f"pending, held by {ranks}:", []).append(record)
    for record, snapshot in _held(device, "cached", set()):
        pool = _pool.pools.get(snapshot.pool, "a MemPool")
        causes.setdefault(f"cached by {pool}; call its empty_cache():", []).append(record)
    return "\n".join(
        f"{cause}\n{_accounting.describe(records)}" for cause, records in causes.items()
    )


@contextlib.contextmanager
def assert_no_leaks(
    *, track: Literal["symmetric", "all"] = "symmetric", ignore: Iterable[torch.Tensor] = ()
) -> Iterator[None]:
    """Context manager and decorator: what the body allocates must be released when it ends.

    The cycle collector is paused meanwhile. ``ignore`` is read at the end, so it may grow.
    """
    __tracebackhide__ = True
    if track != "symmetric":
        raise InvalidArgumentError(f'track is {track!r}; expected "symmetric"')
    earlier = {record.id for record in _accounting.active_allocations()}
    with _without_collector():
        yield
        if report := _still_active(None, earlier | _ids_of(ignore)):
            raise LeakError(report)


@contextlib.contextmanager
def expect_persistent() -> Iterator[None]:
    """What this thread allocates inside is a deliberate cache, and no check reports it."""
    previous = _C.set_persistent(True)
    try:
        yield
    finally:
        _C.set_persistent(previous)
