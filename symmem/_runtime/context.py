"""The one object that owns symmem's state in this process, from the import to the exit."""

import atexit
import contextlib
import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from .._backends import host
from .._backends.nvshmem.start import NvshmemStarter
from .._base import _C, devices
from .._base.errors import InUseError, PeerLostError, SymmemError
from .._base.settings import Settings
from .._bootstrap import consensus
from .._bootstrap.topology import PeerMonitor
from . import accounting
from .groups import Groups
from .heaps import Heaps
from .mappings import Mappings
from .membership import pause_engines
from .observers import Observer
from .settling import settle_or_collect


class Service:
    """State that a higher layer keeps for the whole process: see ``Context.service``.

    Making one must do nothing but set attributes, since two threads may both make the first.
    """

    def empty_caches(self) -> None:
        """``symmem.collect()`` is about to run: give up cached blocks."""

    def before_sharing(self, address: int, group: _C.Group) -> None:
        """The CUDA allocation at ``address`` is about to have its first rendezvous in ``group``."""

    def drop_buffers(self) -> None:
        """``symmem.finalize()`` is about to look for active tensors: drop what can be remade."""

    def finalize(self) -> None:
        """``symmem.finalize()`` is about to close the heaps: give up what needs them."""

    def at_exit(self) -> None:
        """The interpreter is exiting, but has not yet begun to tear its modules down."""

    def disown(self) -> None:
        """A forked child calls this on its parent's instance, whose locks may be held for ever."""

    def hand_over(self) -> None:
        """A forked child calls this on its parent's instance, once it has a context of its own."""


S = TypeVar("S", bound=Service)
R = TypeVar("R")


class Context:
    """Owns the heaps, groups, observers and services. A forked child starts afresh."""

    def __init__(self) -> None:
        #: What this process inherited. It is kept so that none of its destructors runs here.
        self._inherited: list[object] = []
        #: The tuple is replaced rather than changed, so that any thread can read it. A forked child
        #: keeps the observers, since it is still inside their scopes.
        self.observers: tuple[Observer, ...] = ()
        self._observers_lock = threading.RLock()
        self._start(forked=False)

    def _start(self, *, forked: bool) -> None:
        self.forked = forked
        #: When this process imported symmem, or was forked.
        self.started_at = time.time()
        self.peer_monitor = PeerMonitor()
        self.heaps = Heaps(self.peer_monitor)
        self.groups = Groups(self.peer_monitor, self.heaps, forked=forked)
        self.mappings = Mappings()
        self.nvshmem = NvshmemStarter()
        #: The live ``symmem.MemPool`` objects by id, for reports.
        self.pools: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._services: dict[type[Service], Service] = {}

    def __reduce__(self) -> str:
        # The context is pickled by name, so a function sent to another process uses that one's.
        return "context"

    def service(self, kind: type[S]) -> S:
        """Returns this process's one instance of ``kind``, which is made at its first use."""
        return cast(S, self._services.get(kind) or self._services.setdefault(kind, kind()))

    def add_observer(self, observer: Observer) -> None:
        with self._observers_lock:
            self.observers += (observer,)
            _C.set_observed(True)

    def remove_observer(self, observer: Observer) -> None:
        with self._observers_lock:
            self.observers = tuple(each for each in self.observers if each is not observer)
            _C.set_observed(bool(self.observers))

    def note_use(self, *used: torch.Tensor | int) -> None:
        for observer in self.observers:
            observer.note_use(*used)

    def call(self, function: Callable[..., R], *arguments: object) -> R:
        """Makes a native call that touches symmetric memory or orders ranks. Observers see it."""
        __tracebackhide__ = True
        run = functools.partial(function, *arguments)
        for observer in self.observers:
            run = functools.partial(observer.call, run, function, arguments)
        return run()

    def open_heap(self, device: torch.device, settings: Settings) -> _C.Heap:
        """Opens the device's heap, or checks that it has these settings. Collective on CUDA."""
        if device.type == "cpu":
            return self.heaps.open_cpu(settings)
        settings = dataclasses.replace(settings, strict=None)  # A GPU's rules are always strict.
        if (gpu := self.nvshmem.running) is None:
            timeout = settings.timeout or self.heaps.timeout()
            world = self.groups.topology_of(None, timeout)
            gpu = self.nvshmem.start(device, settings, world, self.heaps.of, timeout)
        gpu.check_device(device)
        settings.check_unchanged(gpu.heap, gpu.early_checks)
        return gpu.heap

    def leave_earlier_world(self) -> None:
        """Closes the CUDA heap of a destroyed world, locally, unless it still has a tensor."""
        gpu = self.nvshmem.running
        if gpu and not gpu.is_of_this_world() and not gpu.heap.active_allocations():
            self.abandon_cuda_heap()

    def abandon_cuda_heap(self) -> None:
        """Closes the CUDA heap without the other ranks of its world."""
        if gpu := self.nvshmem.running:
            self.heaps.close(gpu.heap, together=False)
            self.nvshmem.heap_closed(together=False)

    def prepare_to_allocate(self, device: object) -> tuple[_C.Heap, _C.Group | None]:
        """Returns the open heap, and the world if ranks allocate together. Collective on CUDA."""
        try:
            asked = devices.or_default(device)
        except (SymmemError, TypeError) as error:
            # Whichever device was meant, the peers may be waiting for this rank's vote.
            if any(heap.options and heap.options.collective for heap in self.heaps.matching()):
                consensus.refuse(self.groups.resolve(None), "empty", error, self.heaps.timeout())
            raise
        if asked.type == "cpu":
            heap = self.heaps.open_cpu(Settings())
            options = heap.options
            return heap, self.groups.resolve(None) if options and options.collective else None
        if self.nvshmem.running is None:
            self.open_heap(asked, Settings())
        gpu, world = self.nvshmem.running, self.groups.resolve(None)
        assert gpu is not None
        gpu.admit(world, "empty", asked)
        return gpu.heap, world

    def rendezvous(self, address: int, offset: int, group: _C.Group) -> _C.Handle | None:
        """Returns ``None``, without communicating, if no allocation is at ``address``."""
        gpu = self.nvshmem.running
        if gpu and gpu.is_first_rendezvous(address, group):
            gpu.admit(group, "rendezvous")
            for service in list(self._services.values()):
                service.before_sharing(address, group)
        handle = self.call(_C.rendezvous, address, offset, group)
        if Mappings.is_on and handle is not None:
            self.mappings.add(handle)
        return handle

    def collect(self, device: devices.DeviceLike, timeout: float) -> None:
        """Reclaims what all sharers have released. It is collective over the world."""
        world = self.groups.resolve(None)
        cpu = self.heaps.of(devices.CPU)
        for service in list(self._services.values()):
            service.empty_caches()
        try:
            # Each rank opens its CPU heap when it likes, so that heap takes part even while closed.
            heaps = [heap for heap in self.heaps.matching(device) if heap is cpu or heap.options]
        except (SymmemError, TypeError) as error:
            consensus.refuse(world, "collect", error, timeout)
        for heap in heaps:
            if (gpu := self.nvshmem.running) and heap is gpu.heap:
                gpu.admit(world, "collect")
            self.call(_C.Heap.collect, heap, world, timeout)

    def finalize(self) -> None:
        """Closes every heap and group, as ``symmem.finalize`` describes."""
        for service in list(self._services.values()):
            service.drop_buffers()
        settle_or_collect(lambda: accounting.count_active(self.heaps.matching()) == 0)
        held = accounting.describe(accounting.active(self.heaps.matching()))
        timeout = self.heaps.timeout()
        world, reports = self._reports_of_all(held, timeout) or (None, {"this rank": held})
        if any(reports.values()):
            listing = "".join(f"\n{who}:\n{report}" for who, report in reports.items() if report)
            raise InUseError(f"cannot finalize while symmetric tensors are active:{listing}")

        pause_engines(self.groups.living_backends(), together=world is not None)
        for service in list(self._services.values()):
            service.finalize()
        for heap in self.heaps.matching():
            options = heap.options
            gpu = self.nvshmem.running
            on_gpu = gpu is not None and heap is gpu.heap
            together = False
            if world and options and options.collective and not heap.bound_elsewhere(world):
                try:
                    heap.collect(world, timeout)
                    together = gpu.prepare_to_end(world) if gpu and on_gpu else True
                except PeerLostError:
                    world = None
            self.heaps.close(heap, together=together)
            if on_gpu:
                self.nvshmem.heap_closed(together=together)
        self.peer_monitor.note_finalize()
        self.groups.finalize()
        self.peer_monitor.drop_endpoint()

    def _reports_of_all(self, own: str, timeout: float) -> tuple[_C.Group, dict[str, str]] | None:
        """Gathers every rank's report over the world, unless the world can no longer act as one."""
        try:
            if (world := self.groups.whole_world()) is None:
                return None
            if (gpu := self.nvshmem.running) and not gpu.heap.bound_elsewhere(world):
                gpu.admit(world, "finalize")
            gathered = world.gather("finalize", own.encode(), timeout)
        except PeerLostError:
            return None
        return world, {f"rank {rank}": report.decode() for rank, report in enumerate(gathered)}

    def after_fork(self) -> None:
        """Starts a forked child afresh. Inherited native objects notice the fork by themselves."""
        self._observers_lock = threading.RLock()  # A service may remove an observer.
        host.heap_closed()
        self.groups.disown()
        for service in self._services.values():
            service.disown()
        parents = self._services
        self._inherited += [self.groups, self.nvshmem, parents]
        self.peer_monitor.drop_endpoint()
        self._start(forked=True)
        for service in parents.values():
            service.hand_over()

    def at_exit(self) -> None:
        """Every service gets its call, oldest first, even if an earlier one raises."""
        self.peer_monitor.note_exit()
        with contextlib.ExitStack() as calls:
            calls.callback(self.nvshmem.at_exit)
            calls.callback(self.groups.at_exit)
            for service in reversed(list(self._services.values())):
                calls.callback(service.at_exit)


context = Context()
_C.set_default_timeout(lambda: context.heaps.timeout())
_C.set_group_resolver(
    lambda group: context.groups.resolve_for_native(group),
    lambda group: context.groups.known(group),
)
os.register_at_fork(after_in_child=context.after_fork)
atexit.register(context.at_exit)
