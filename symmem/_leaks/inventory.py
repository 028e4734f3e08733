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
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._base import compat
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
        followed = tracked.copy().values() if self._ordinary else ()
        excused = {known.id for known in followed if known.excused and not persistent}
        found = {
            life.id: functools.partial(accounting.record_of, life)
            for life in self._watcher.summary().lives()
            if (life.nbytes or life.id > 0) and (persistent or not life.persistent)
        }
        for known in followed:
            if known.record and known.nbytes and known.id < self._last_older:
                found[known.id] = functools.partial(record_of, known)
        return {key: describe for key, describe in found.items() if key not in excused}

    def held(self) -> list[AllocationRecord]:
        """Describes all that is held, including what is older than the inventory."""
        lives = {life.id: life for life in self._watcher.summary().lives()}
        records = [
            record
            for record, snapshot in accounting.snapshots(context.heaps.matching())
            if snapshot.state == "active" and not snapshot.persistent
        ]
        for known in tracked.copy().values() if self._ordinary else ():
            life = lives.get(known.id)
            if known.id < 0 and not known.excused and not (life and life.persistent):
                records.append(accounting.record_of(life) if life else record_of(known))
        return records

    def close(self) -> None:
        self._watcher.close()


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
            return [each for each in objects if issubclass(type(each), base)]

        found: list[tuple[torch.Tensor | None, torch.UntypedStorage]] = []
        for tensor in instances_of(torch.Tensor):
            found += storages.parts_of(tensor)
            if (gradient := storages.gradient_of(tensor)) is not None:  # gc may not list it.
                found += storages.parts_of(gradient)
        found += [(None, storage) for storage in instances_of(torch.UntypedStorage)]
        for part, storage in found:
            if known := adopt(storage, part):
                known.excused = excuse
        # torch caches each DeviceMesh that a DTensor has used, with its table of ranks, for good.
        for mesh in instances_of(DeviceMesh):
            for table in [each for each in vars(mesh).values() if type(each) is torch.Tensor]:
                if known := tracked.get(id(storages.storage_of(table))):
                    known.excused = True
        return instances_of(torch.Tensor)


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
