"""assert_no_growth: measures what is held between steps, and reports what ``trends`` finds."""

import collections
import itertools
import time
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from .._base import arguments
from .._base.errors import InvalidArgumentError
from .._base.units import count_of, format_bytes
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from . import cycles, reports, trends
from .checks import LeakError, unless_it_clears
from .inventory import Inventory
from .watching import Track, tracks_all

T = TypeVar("T")
_Records = dict[int, AllocationRecord]


class _Sample(NamedTuple):
    """What tensors hold between two steps, by the id of the buffer."""

    records: _Records
    #: The number of autograd nodes under each buffer's tensors.
    nodes: dict[int, int]


_NOT_RUN = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_STEPS_LISTED = 8
#: How long torch's worker threads get to let go of a step's last tensors, before it is measured.
_QUIET_SECONDS = 0.01


def assert_no_growth(
    step: Callable[[], object], *, warmup: int = 2, steps: int = 12, track: Track = "all"
) -> None:
    """Raises ``LeakError`` if some line of code keeps more and more memory. Local.

    Pending and cached memory counts too, and so do autograd graphs. Memory that a step only
    replaces, or that settles, is no leak. The cycle collector is paused meanwhile. The step's own
    exception passes unchanged.

    Args:
        step: called ``warmup + steps`` times, without arguments. Its result is dropped.
        warmup: the calls that are not measured, for caches and windows to fill.
        steps: the calls that are measured. A leak must show in each third of them.
        track: ``"symmetric"`` leaves out ordinary tensors.
    """
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}: do not call it")
    if (warmup := arguments.integer(warmup, "warmup")) < 0:
        raise InvalidArgumentError(f"warmup is {warmup}; expected 0 or more")
    if (steps := arguments.integer(steps, "steps")) < 1:
        raise InvalidArgumentError(f"steps is {steps}; expected 1 or more")
    ordinary = tracks_all(track)

    with cycles.without_collector:
        inventory = Inventory(ordinary=ordinary)
        try:
            for _ in range(warmup):
                _call(step)
            samples = [_sample(inventory)]
            for _ in range(steps):
                _call(step)
                samples.append(_sample(inventory))
            report = _report(samples, inventory)
        finally:
            inventory.close()
    if report:
        raise LeakError(report)


def _call(step: Callable[[], object]) -> None:
    __tracebackhide__ = True
    result = step()
    if isinstance(result, _NOT_RUN):
        getattr(result, "close", lambda: None)()
        raise TypeError(
            f"step returned a {type(result).__name__}, so its body has not run; "
            "pass a plain function that runs one step"
        )


def _sample(inventory: Inventory) -> _Sample:
    if dist.is_initialized():
        time.sleep(_QUIET_SECONDS)
    nodes = inventory.update_and_count_nodes()
    records = inventory.held()
    return _Sample(records, {key: count for key, count in nodes.items() if key in records})


def _report(samples: list[_Sample], inventory: Inventory) -> str:
    """Describes the growth, or returns "" if there is none."""
    records, nodes = [each.records for each in samples], [each.nodes for each in samples]
    in_bytes, in_nodes = trends.of_bytes(records), trends.of_nodes(records, nodes)

    def has_settled() -> bool:
        nonlocal in_bytes, in_nodes
        # What goes without another step was not held: a library's garbage, or a worker's operand.
        if gone := records[-1].keys() - inventory.held_ids():
            for sample, key in itertools.product(samples, gone):
                sample.records.pop(key, None)
                sample.nodes.pop(key, None)
            in_bytes, in_nodes = trends.of_bytes(records), trends.of_nodes(records, nodes)
        return not (in_bytes.buffers or in_nodes)

    def describe(list_them: reports.Lister) -> str:
        if in_bytes.buffers:
            return _describe_bytes(_only(in_bytes.buffers, records), in_bytes.piled_up, list_them)
        return _describe_nodes(records[-1], _only(in_nodes, nodes), list_them)

    return (
        unless_it_clears(inventory, has_settled, describe) if in_bytes.buffers or in_nodes else ""
    )


def _only(buffers: set[int], samples: Sequence[dict[int, T]]) -> list[dict[int, T]]:
    return [{key: value for key, value in each.items() if key in buffers} for each in samples]


def _grew(rises: Sequence[int], words: Callable[[int], str]) -> str:
    count = sum(rise > 0 for rise in rises)
    steps = f"{'each' if count == len(rises) else count} of {len(rises)} steps"
    return (
        f"grew in {steps if len(rises) > 1 else 'the measured step'}, by {_by_step(rises, words)}"
    )


def _describe_bytes(
    samples: Sequence[_Records], piled_up: set[int], list_them: reports.Lister
) -> str:
    credits = _credits(samples, piled_up)
    grown = [record for key, record in samples[-1].items() if sum(credits.get(key, ())) > 0]

    def rises(records: Sequence[AllocationRecord]) -> list[int]:
        return [sum(each) for each in zip(*(credits[each.id] for each in records), strict=True)]

    measure = reports.Measure(
        lambda record: sum(credits[record.id]), lambda held: _by_step(rises(held), format_bytes)
    )
    listing = list_them(grown, measure)
    return listing and (
        f"the memory held by tensors {_grew(rises(grown), format_bytes)}:\n"
        f"{listing}\n"
        "If that is a cache or a window that is still filling, raise warmup."
    )


def _describe_nodes(
    records: _Records, nodes: Sequence[dict[int, int]], list_them: reports.Lister
) -> str:
    """After backward, ``total += loss`` holds no more tensors, but it holds every step's nodes."""
    added = {key: count - nodes[0].get(key, 0) for key, count in nodes[-1].items()}
    rises = _rises(sum(each.values()) for each in nodes)
    measure = reports.Measure(
        lambda record: added[record.id],
        lambda held: count_of(sum(added[record.id] for record in held), "new node"),
    )
    listing = list_them([records[key] for key in added if added[key] > 0], measure)
    return listing and (
        f"the autograd graphs held by tensors {_grew(rises, lambda n: count_of(n, 'node'))}:\n"
        f"{listing}\n"
        "Call detach() or item() on what is kept from one step to the next."
    )


def _rises(totals: Iterable[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(totals)]


def _credits(samples: Sequence[_Records], piled_up: set[int]) -> dict[int, list[int]]:
    """The growth in each step that is due to each allocation of the last sample.

    An allocation that takes another's place, as each step's gradients do, is credited with the
    difference in size, and inherits the other's credit. Those ``piled_up`` have taken no place.
    """
    credits: dict[int, list[int]] = collections.defaultdict(lambda: [0] * (len(samples) - 1))
    turns = _turns(samples[0].values())
    for index, (before, after) in enumerate(itertools.pairwise(samples)):
        born = [
            record for key, record in after.items() if key not in before and key not in piled_up
        ]
        died = [record for key, record in before.items() if key not in after]
        turns |= _turns(born)
        # An allocation that a later step replaces again is the likelier successor.
        born.sort(key=lambda record: record.id not in samples[-1])
        replaced = _pair_up(born, died, turns) if died else {}
        for key, record in after.items():
            if (earlier := before.get(key) or replaced.get(key)) is record:
                continue
            if earlier and earlier.id != key and earlier.id in credits:
                credits[key] = credits.pop(earlier.id)
            if change := record.nbytes - (earlier.nbytes if earlier else 0):
                credits[key][index] += change
    return dict(credits)


def _turns(records: Collection[AllocationRecord]) -> dict[int, int]:
    """Counts, for each id, how many allocations like it were made after it."""
    return {
        record.id: turn
        for group in accounting.alike(records)
        for turn, record in enumerate(sorted(group, key=lambda record: -abs(record.id)))
    }


def _pair_up(
    born: list[AllocationRecord], died: list[AllocationRecord], turns: dict[int, int]
) -> dict[int, AllocationRecord]:
    """Finds the allocation that each new one has replaced, trying the closest likeness first."""
    likenesses: list[Callable[[AllocationRecord], Hashable]] = [
        lambda each: (each.site, each.device, each.dtype, each.shape, each.nbytes, turns[each.id]),
        lambda each: (each.site, each.device, each.dtype, each.nbytes),
        lambda each: (each.site, each.device, each.dtype),
        lambda each: (each.device, each.nbytes),  # An allocation from before the check has no site.
    ]
    replaced: dict[int, AllocationRecord] = {}
    for likeness in likenesses:
        waiting = collections.defaultdict(list)
        for record in died:
            waiting[likeness(record)].append(record)
        for record in reversed(born):
            if record.id not in replaced and (candidates := waiting[likeness(record)]):
                replaced[record.id] = candidates.pop()
        died = [record for candidates in waiting.values() for record in candidates]
    return replaced


def _by_step(growth: Sequence[int], words: Callable[[int], str]) -> str:
    sizes = [f"{'-' if each < 0 else '+'}{words(abs(each))}" for each in growth]
    if len(sizes) > _STEPS_LISTED:
        sizes[_STEPS_LISTED // 2 : -_STEPS_LISTED // 2] = ["..."]
    total = words(sum(growth))
    return total if len(sizes) == 1 else f"{total} ({', '.join(sizes)})"
