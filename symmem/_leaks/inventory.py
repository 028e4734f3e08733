"""What tensors hold during a check, however they were made.

A watcher sees the storages that this thread's operators make, each with its line. A *sweep* finds
the rest among the interpreter's objects: those of other threads, of compiled kernels, and of
anything else that bypasses the dispatcher. A storage is new if the sweep at the start missed it.
"""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._base import _C, compat
from .._runtime import accounting
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context
from . import references, storages, watching
from .storages import TrackedStorage, tracked
from .watching import Watcher


class Inventory:
    """Lists held memory until ``close``. It leaves out what is persistent, unless asked."""

    def __init__(self, *, ordinary: bool) -> None:
        self._ordinary = ordinary
        #: The latest answer of ``held``, whose records are made again only if they have changed.
        self._held: dict[int, AllocationRecord] = {}
        self._witness: TrackedStorage | None = None
        self.update()
        self._last_older = storages.new_ordinary_id()
        self._watcher = Watcher(ordinary=ordinary, swept=ordinary)

    def update(self) -> None:
        """Looks for the storages that no operator has shown."""
        if self._ordinary:
            _sweep(gc.get_objects())

    def update_and_count_nodes(self) -> dict[int, int]:
        """Does an ``update``, and counts the autograd nodes under each buffer, none twice."""
        counts: dict[int, int] = {}
        nodes: dict[int, object] = {}
        with compat.without_torch_function(), compat.without_torch_dispatch():
            for tensor in _sweep(gc.get_objects()) if self._ordinary else ():
                if not (added := references.add_graph(tensor, nodes)):
                    continue
                for _, storage in storages.all_parts_of(tensor)[:1]:
                    if place := storages.identify(storage):
                        counts[place.buffer] = counts.get(place.buffer, 0) + added
        references.keep_destructible(nodes.values())
        return counts

    def new(self, *, persistent: bool = False) -> dict[int, Callable[[], AllocationRecord]]:
        """Maps the id of each buffer that is new and still held to a maker of its record."""
        return {each.id: functools.partial(_describe, each) for each in self._new(persistent)}

    def has_new(self, excused: Container[int]) -> bool:
        """Whether ``new`` has another id. That is quick while the last one found is still there."""
        witness = self._witness
        if witness and witness.id not in excused and tracked.get(witness.key) is witness:
            storage = witness()
            if storage is not None and storage.nbytes() == witness.nbytes:
                return True
        found = next((each.id for each in self._new(False) if each.id not in excused), None)
        ordinary = (each for each in tracked.copy().values() if each.id == found and each.id < 0)
        self._witness = next(ordinary, None)
        return found is not None

    def count_new_ordinary(self) -> int:
        return sum(known.id < self._last_older for known in tracked.copy().values())

    def _new(self, persistent: bool) -> Iterator[_C.diagnostics.Lifetime | TrackedStorage]:
        followed = tracked.copy().values() if self._ordinary else ()
        excused = {known.id for known in followed if known.excused and not persistent}
        for life in self._watcher.summary().lives():
            is_wanted = life.id not in excused and (persistent or not life.persistent)
            if is_wanted and (life.nbytes or life.id > 0):
                yield life
        for known in followed:
            is_new = known.record and known.nbytes and known.id < self._last_older
            if is_new and known.id not in excused:
                yield known

    def held(self) -> dict[int, AllocationRecord]:
        """Describes all that is active, pending or cached, also if it is older than the inventory.

        What only a CUDA graph or a forked child keeps pending is left out.
        """
        lives = {life.id: life for life in self._watcher.summary().lives()}
        records = {
            record.id: record
            for record, snapshot in accounting.snapshots(context.heaps.matching())
            if not snapshot.persistent
            and (snapshot.state == "active" or not is_held_by_graphs_or_children(snapshot))
        }
        for known in tracked.copy().values() if self._ordinary else ():
            if known.id > 0 or known.excused:
                continue
            if (earlier := self._held.get(known.id)) and earlier.nbytes == known.nbytes:
                records[known.id] = earlier
            elif not ((life := lives.get(known.id)) and life.persistent):
                records[known.id] = _describe(life or known)
        self._held = records.copy()
        return records

    def held_ids(self) -> set[int]:
        """Includes the ids of ``held``, and is quicker."""
        heaps = context.heaps.matching()
        return storages.ordinary_ids().union(each.id for heap in heaps for each in heap.snapshot())

    def close(self) -> None:
        self._watcher.stop()


def is_held_by_graphs_or_children(snapshot: _C.Snapshot) -> bool:
    return bool(snapshot.graphs and not snapshot.works) or snapshot.only_children


def _describe(buffer: _C.diagnostics.Lifetime | TrackedStorage) -> AllocationRecord:
    return record_of(buffer) if isinstance(buffer, TrackedStorage) else accounting.record_of(buffer)


def record_of(known: TrackedStorage, tensor: torch.Tensor | None = None) -> AllocationRecord:
    """Describes an ordinary storage whose site is not known, or is known no longer."""
    if known.record:
        same_size = known.record.nbytes == known.nbytes
        return known.record if same_size else dataclasses.replace(known.record, nbytes=known.nbytes)
    storage = known()
    device = torch.device("cpu") if storage is None else storage.device
    as_bytes = (known.nbytes,), torch.uint8
    shape, dtype = as_bytes if tensor is None else storages.shape_and_dtype(tensor)
    return AllocationRecord(known.id, known.nbytes, shape, dtype, device, accounting.NO_SITE, None)


def adopt(storage: torch.UntypedStorage, tensor: torch.Tensor | None) -> TrackedStorage | None:
    """Starts to follow an ordinary storage. It returns ``None`` if that is not needed."""
    if id(storage) in tracked or storage.device.type == "meta" or storages.place_of(storage):
        return None
    known = storages.follow(storage, storages.new_ordinary_id(), watching.forget)
    known.record = record_of(known, tensor)
    return known


def _sweep(objects: list[Any], *, excuse: bool = False) -> list[torch.Tensor]:
    """Adopts the storages of these objects, and returns the tensors among them."""
    with compat.without_torch_function(), compat.without_torch_dispatch():
        family: list[type] = [torch.Tensor, torch.UntypedStorage, DeviceMesh]
        for cls in family:
            family += type.__subclasses__(cls)
        # There may be a million objects, so no bytecode runs for each.
        wanted = map(set(map(id, family)).__contains__, map(id, map(type, objects)))
        objects = list(itertools.compress(objects, wanted))

        def instances_of(base: type) -> list[Any]:
            kinds = {id(cls) for cls in family if issubclass(cls, base)}
            return list(
                itertools.compress(objects, map(kinds.__contains__, map(id, map(type, objects))))
            )

        tensors = instances_of(torch.Tensor)
        gradients = [each for each in map(storages.gradient_of, tensors) if each is not None]
        # gc may not list a gradient.
        parts = itertools.chain.from_iterable(map(storages.parts_of, tensors + gradients))
        bare = zip(itertools.repeat(None), instances_of(torch.UntypedStorage))
        for part, storage in itertools.chain(parts, bare):
            if id(storage) not in tracked and (known := adopt(storage, part)):
                known.excused = excuse
        # torch caches each DeviceMesh that a DTensor has used, with its table of ranks, for good.
        for mesh in instances_of(DeviceMesh):
            for table in [each for each in vars(mesh).values() if type(each) is torch.Tensor]:
                if known := tracked.get(id(storages.storage_of(table))):
                    known.excused = True
        return tensors


@contextlib.contextmanager
def excusing() -> Iterator[None]:
    """No check reports a storage that is made inside and that only a sweep can find."""

    def collections() -> int:
        return sum(generation["collections"] for generation in gc.get_stats())

    if not any(watcher.swept for watcher in watching.open_watchers()):
        yield
        return
    # A step may do this often. Until the collector runs, new objects are all in generation 0.
    before = collections()
    _sweep(gc.get_objects(0))
    try:
        yield
    finally:
        _sweep(gc.get_objects(0 if collections() == before else None), excuse=True)
