"""The checks that memory has been released: by one rank, by all ranks, or by a body of code."""

import collections
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._api.statistics import num_active_allocations
from .._base import _C, arguments
from .._base.devices import DeviceLike
from .._base.errors import SymmemError
from .._base.units import count_of, format_bytes, name_ranks, parse_seconds
from .._bootstrap import consensus
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from .._runtime.settling import settle
from . import cycles, holders, inventory, reports, storages
from .scope import Scope
from .watching import Track, tracks_all

Ignored = torch.Tensor | Iterable[torch.Tensor]

#: Once the ranks' reports fill this many lines, the others are cut to their first three.
_LINES_IN_FULL = 24
_FINDINGS_SHOWN = 8
#: With more tensors left than this, a check skips the slow steps that it can do without.
_VERY_MANY = 5000


class LeakError(AssertionError):
    """Memory that should have been released is still held."""

    __module__ = "symmem.testing"


def _ignored_tensors(ignore: Ignored) -> list[torch.Tensor]:
    if isinstance(ignore, torch.Tensor):
        return [ignore]
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be tensors, not {type(ignore).__name__}")
    return [arguments.tensor(tensor, "each of ignore") for tensor in ignore]


def _ids_of(ignore: Ignored) -> set[int]:
    parts = [part for tensor in _ignored_tensors(ignore) for part in storages.all_parts_of(tensor)]
    return {place.buffer for _, storage in parts if (place := storages.identify(storage))}


def _active(device: DeviceLike, excused: set[int]) -> list[AllocationRecord]:
    return [
        record
        for record, snapshot in accounting.snapshots(context.heaps.matching(device))
        if _is_unexcused(snapshot, excused)
    ]


def _is_unexcused(snapshot: _C.Snapshot, excused: set[int]) -> bool:
    return snapshot.state == "active" and not snapshot.persistent and snapshot.id not in excused


def eventually(is_clean: Callable[[], bool]) -> bool:
    """Whether ``is_clean()`` holds once torch's workers and libraries' cycles have let go."""
    if is_clean():
        return True
    time.sleep(0.005)  # This mostly lets a worker finish, and is quicker than a collection.
    for young in (True, False):
        if is_clean():
            return True
        cycles.collect_libraries_garbage(young=young)
    return settle(is_clean)


def unless_it_clears(
    held: inventory.Inventory,
    is_clean: Callable[[], bool],
    describe: Callable[[reports.Lister], str],
) -> str:
    """Returns the report that ``describe`` writes, or "" if ``is_clean()`` eventually holds."""
    if is_clean():
        return ""
    # Among very many tensors each step is slow. The search comes first, which gives torch's workers
    # time to let go. Its report stands if the user is to blame, or if a collection frees nothing.
    if (count := held.count_new_ordinary()) > _VERY_MANY:
        blames_the_user = False

        def list_them(*arguments: Any) -> str:
            nonlocal blames_the_user
            listing, blames_the_user = reports.listing_and_blame(*arguments)
            return listing

        started = time.monotonic()
        report = describe(list_them)
        if not blames_the_user:
            cycles.collect_libraries_garbage(young=False)
            settle(lambda: held.count_new_ordinary() != count, waited=time.monotonic() - started)
        if held.count_new_ordinary() == count and not is_clean():
            return report
    return "" if eventually(is_clean) else describe(reports.listing)


def _report(device: DeviceLike, excused: set[int]) -> str:
    """Describes the active symmetric allocations, unless they all go by themselves."""

    def is_clean() -> bool:
        heaps = context.heaps.matching(device)
        return not any(_is_unexcused(each, excused) for heap in heaps for each in heap.snapshot())

    return "" if eventually(is_clean) else _describe(_active(device, excused))


def _describe(records: list[AllocationRecord], list_them: reports.Lister = reports.listing) -> str:
    if not records:
        return ""
    symmetric = sum(record.id > 0 for record in records)
    counts = [(symmetric, "symmetric allocation"), (len(records) - symmetric, "ordinary tensor")]
    what = " and ".join(count_of(*pair) for pair in counts if pair[0])
    total = format_bytes(sum(record.nbytes for record in records))
    return f"{what} still active ({total}):\n{list_them(records)}"


def assert_no_active_allocations(device: DeviceLike = None, *, ignore: Ignored = ()) -> None:
    """Raises ``LeakError`` if this rank has active allocations, in a cycle or not."""
    __tracebackhide__ = True
    with cycles.without_collector:
        excused = _ids_of(ignore)
        del ignore  # The error's traceback will hold this frame.
        if report := _report(device, excused):
            raise LeakError(report)


def assert_all_freed(
    device: DeviceLike = None, *, ignore: Ignored = (), timeout: float | None = None
) -> None:
    """Collective: raises ``LeakError`` on all ranks if any has active, pending or cached memory.

    ``timeout`` is the seconds to wait for the other ranks to make the call.
    """
    __tracebackhide__ = True
    patience = seconds = context.heaps.timeout()
    with cycles.without_collector:
        try:
            seconds = patience if timeout is None else parse_seconds(timeout, "timeout")
            context.heaps.matching(device)
            excused = _ids_of(ignore)
        except (SymmemError, TypeError) as error:
            world = context.groups.resolve(None, seconds)
            consensus.refuse(world, "assert_all_freed", error, seconds)
        del ignore  # The error's traceback will hold this frame.
        world = context.groups.resolve(None, seconds)

        def gather(value: object, wait: float) -> list[Any]:
            gathered = world.gather("assert_all_freed", json.dumps(value).encode(), wait)
            return [json.loads(each) for each in gathered]

        gather(None, seconds)
        # All ranks have arrived, but one that has a leak takes a while to explain it.
        patience = max(patience, seconds)
        own = _report(device, excused)
        # This precedes the collection: a destroyed graph or a dying child lets go a moment later.
        passed_over = _held_by_graphs_or_children(device)
        holds_some = bool(num_active_allocations(device) or passed_over)
        states = gather([own, holds_some], patience)
        context.collect(device, patience)
        excusing = {rank for rank, (leak, holds) in enumerate(states) if holds and not leak}
        unfreed = gather(_unfreed(device, excusing, passed_over), patience)

    findings = collections.defaultdict(list)
    for rank, (leak, _) in enumerate(states):
        findings[leak].append(rank)
    for rank, causes in enumerate(unfreed):
        for report in causes:
            findings[report].append(rank)
    findings.pop("", None)
    if findings:
        raise LeakError(_join(findings))


def _join(findings: dict[str, list[int]]) -> str:
    """Lists each report, with the ranks that gave it."""
    pairs = list(findings.items())
    lines: list[str] = []
    for report, ranks in pairs[:_FINDINGS_SHOWN]:
        own = f"{name_ranks(ranks)}: {report}".splitlines()
        lines += own if len(lines) < _LINES_IN_FULL else own[:3]
    if rest := sorted({rank for _, ranks in pairs[_FINDINGS_SHOWN:] for rank in ranks}):
        lines.append(f"and more on {name_ranks(rest)}")
    return "\n".join(lines)


def _held_by_graphs_or_children(device: DeviceLike) -> set[int]:
    return {
        record.id
        for record, snapshot in accounting.snapshots(context.heaps.matching(device))
        if inventory.is_held_by_graphs_or_children(snapshot)
    }


def _unfreed(device: DeviceLike, excusing: set[int], passed_over: set[int]) -> list[str]:
    """``excusing`` are the ranks that hold only what is ignored, persistent or passed over."""
    causes = collections.defaultdict(list)
    for record, snapshot in accounting.snapshots(context.heaps.matching(device)):
        waits_for_excused = snapshot.holders and excusing.issuperset(snapshot.holders)
        excused = snapshot.persistent or waits_for_excused or snapshot.only_children
        if snapshot.state != "active" and not excused and record.id not in passed_over:
            causes[reports.why_unfreed(snapshot)].append(record)
    return [f"{cause}:\n{accounting.describe(records)}" for cause, records in causes.items()]


def _compilers_among(buffers: set[int]) -> set[int]:
    """The ordinary buffers that only compiled code holds, such as its constants."""
    ordinary = {each for each in buffers if each < 0}
    if "torch._dynamo" not in sys.modules or len(ordinary) > _VERY_MANY:
        return set()
    return holders.search(
        ordinary, lambda found: set(filter(found.is_compilers, ordinary)), thorough=True
    )


class LeakCheck(Scope[None]):
    """``assert_no_leaks``, in the pieces that the pytest plugin needs."""

    def __init__(self, track: Track, ignore: Ignored = ()) -> None:
        self._ordinary = tracks_all(track)
        tensors = _ignored_tensors(ignore)
        self._ignore = tensors if isinstance(ignore, Iterator) else ignore

    def open(self) -> None:
        self.excused: set[int] = set()
        self._inventory = inventory.Inventory(ordinary=self._ordinary)
        cycles.without_collector.__enter__()

    def has_suspects(self) -> bool:
        self._inventory.update()
        return not self._is_clean()

    def _is_clean(self) -> bool:
        return not self._inventory.has_new(self.excused)

    def close(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        try:
            if error is None:
                self._inventory.update()
                self.excused |= _ids_of(self._ignore)
                if report := unless_it_clears(self._inventory, self._is_clean, self._describe):
                    raise LeakError(report)
        finally:
            self.abandon()

    def _describe(self, list_them: reports.Lister) -> str:
        new = self._inventory.new()
        self.excused |= _compilers_among(new.keys() - self.excused)
        records = [new[key]() for key in new if key not in self.excused]
        del new  # The search for holders would have to go through it.
        return _describe(records, list_them)

    def abandon(self) -> None:
        self._inventory.close()
        cycles.without_collector.__exit__()


def assert_no_leaks(*, track: Track = "symmetric", ignore: Ignored = ()) -> Scope[None]:
    """Context manager and decorator: what the body allocates must be released when it ends.

    The cycle collector is paused meanwhile. The body's own exception passes unchanged. A decorated
    function's result is still held when the check runs, and so counts as a leak.

    Args:
        track: ``"all"`` adds ordinary tensors, however and on whichever thread they are made.
        ignore: tensors that may stay. A list is read at the end, so the body may add to it.
    """
    return LeakCheck(track, ignore)


@contextlib.contextmanager
def expect_persistent() -> Iterator[None]:
    """What this thread allocates inside is a deliberate cache, and no check reports it."""
    previous = _C.set_persistent(True)
    try:
        with inventory.excusing():
            yield
    finally:
        _C.set_persistent(previous)
