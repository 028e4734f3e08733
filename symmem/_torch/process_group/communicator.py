"""One process group's life: connecting the engine's Communicator, and ending it."""

import contextlib
import multiprocessing
import threading
import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C, compat
from ..._base.errors import (
    InvalidArgumentError,
    PeerTimeoutError,
    SymmemError,
    is_ending_in_an_error,
)
from ..._runtime.context import Service, context
from . import origins, sparse
from .buffers import Buffers
from .connection import Connection, connect

NAME = "symmem"

_Parting = _C.engine.Parting
_DESTROYED = "the group has been destroyed"

#: How long the interpreter's exit waits for futures' callbacks.
_CALLBACK_SECONDS = 5.0
#: How long a rank that finalizes alone waits for messages that are on their way.
_CROSSING_SECONDS = 0.5


class Communicator:
    """csrc/torch/backend/backend.hpp uses its public members too."""

    def __init__(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> None:
        """Collective."""
        origins.watch()
        self.rank = rank
        self.size = len(world_ranks)
        self.world_ranks = world_ranks
        self.native = _C.engine.Communicator(timeout, partial(_reconnect, weakref.ref(self)))
        self._store: dist.Store | None = dist.PrefixStore(NAME, store)
        self.buffers = Buffers(self.size)
        self._connecting = threading.Lock()
        self._connection: Connection | None = None
        self.group()
        context.service(_Communicators).add(self)

    def group(self) -> _C.Group:
        """Collective at the first use after ``symmem.finalize()``."""
        with self._connecting:
            if self._store is None:
                raise InvalidArgumentError(_DESTROYED)
            if self._connection is None:
                made = connect(self._store, self.rank, self.world_ranks, self.native.timeout)
                self.native.connect(made.group, made.messages)
                self._connection = made
            return self._connection.group

    @property
    def on_one_host(self) -> bool:
        """Ask after ``group``."""
        connection = self._connection
        return connection is not None and connection.topologies[0].on_one_host

    def can_allocate(self, index: int) -> bool:
        """``index`` is a GPU's, or -1 for the CPU. Across hosts, nothing would be gained."""
        self.group()
        return self.on_one_host and self.buffers.are_possible(_device(index))

    def allocate(self, count: int, dtype: str, index: int) -> Tensor:
        return self.buffers.allocate(count, getattr(torch, dtype), _device(index))

    def all_reduce_sparse(self, tensor: Tensor, summing: bool, timeout: float) -> _C.engine.Work:
        """A timeout that is not positive means the group's."""
        timeout = timeout if timeout > 0 else self.native.timeout
        task = partial(sparse.all_reduce, self.native, self.size, tensor, summing, timeout)
        return self.native.submit("all_reduce", task, timeout)

    def split(self, store: dist.Store, ranks: list[int], timeout: float) -> "Communicator | None":
        """Collective over ``ranks``, which are this group's."""
        if self.rank not in ranks:
            return None
        members = [self.world_ranks[rank] for rank in ranks]
        return Communicator(store, ranks.index(self.rank), members, timeout)

    def set_timeout(self, seconds: float) -> None:
        self.native.timeout = seconds

    def flush(self) -> None:
        self.native.flush()

    def drain(self) -> None:
        """Finishes the collectives that were started, unless they are stuck: those fail."""
        self.native.drain(InvalidArgumentError(f"{_DESTROYED} before all ranks joined the call"))

    def shutdown(self) -> None:
        try:
            self.drain()
        finally:
            self.disconnect(_DESTROYED, _Parting.SHUTDOWN)

    def abort(self) -> None:
        """Leaves at once. What was in progress fails."""
        self.disconnect("the group has been aborted", _Parting.ABORT)

    def disconnect(self, why: str, parting: _Parting) -> None:
        if parting != _Parting.PAUSE:
            self._store = None
            self.buffers.empty_cache()
            context.service(_Communicators).living.discard(self)
        connection, self._connection = self._connection, None
        self.native.disconnect(InvalidArgumentError(why), parting)
        if connection:
            connection.close()

    def disown(self) -> Connection | None:
        """In a forked child, where the engine refuses every call: returns the connection."""
        connection, self._connection, self._store = self._connection, None, None
        self._connecting = threading.Lock()
        return connection


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


# DDP rebuilds its buckets in the middle of a compiled function.
compat.hide_from_compiler(Communicator.can_allocate, Communicator.allocate)


def _reconnect(reference: "weakref.ref[Communicator]") -> None:
    if (communicator := reference()) is None:
        raise InvalidArgumentError(_DESTROYED)
    communicator.group()


class _Communicators(Service):
    """Every group of the backend that has not ended."""

    def __init__(self) -> None:
        self.living: weakref.WeakSet[Communicator] = weakref.WeakSet()
        #: In a forked child: the parent's objects, whose destructors must not run here.
        self._inherited: list[object] = []
        self._watching_worker = False

    def add(self, communicator: Communicator) -> None:
        self.living.add(communicator)
        in_worker = multiprocessing.parent_process() is not None
        if (
            in_worker
            and not self._watching_worker
            and multiprocessing.get_start_method() != "spawn"
        ):
            self._watching_worker = True
            compat.WorkerFinalizer(None, self._at_workers_end, exitpriority=0)

    def _at_workers_end(self) -> None:
        """A worker that multiprocessing forked ends without running Python's exit handlers."""
        others = set(threading.enumerate()) - {threading.current_thread()}
        if all(thread.daemon for thread in others):  # Any other may still be using a group.
            self.at_exit()

    def empty_caches(self) -> None:
        for communicator in list(self.living):
            communicator.buffers.empty_cache()

    def finalize(self) -> None:
        """Messages whose sends have completed are kept, for receives that come later."""
        why, communicators = "symmem.finalize() was called", list(self.living)
        for communicator in communicators:
            communicator.flush()
        together = context.groups.world_is_whole()
        try:
            # All groups stop before any waits, since ranks list their groups in different orders.
            for communicator in communicators:
                communicator.native.stop_sending(InvalidArgumentError(why))
            for communicator in communicators:
                seconds = communicator.native.timeout if together else _CROSSING_SECONDS
                if not communicator.native.await_last_messages(seconds) and together:
                    raise PeerTimeoutError(
                        f"finalize() did not hear from all of ranks {communicator.world_ranks} "
                        f"within {seconds:g} s, so messages from them may be lost"
                    )
        finally:
            for communicator in communicators:
                communicator.disconnect(why, _Parting.PAUSE)

    def at_exit(self) -> None:
        failing = is_ending_in_an_error()
        communicators = list(self.living)
        try:
            for communicator in [] if failing else communicators:
                communicator.flush()
            if not failing:  # Callbacks may start further collectives.
                _C.engine.wait_for_tasks(_CALLBACK_SECONDS)
        finally:
            for communicator in communicators:
                communicator.disconnect(_DESTROYED, _Parting.EXIT)
                # What is still queued now fails at once. No thread may be left in Python.
                with contextlib.suppress(SymmemError):
                    communicator.flush()
            _C.engine.wait_for_tasks(_CALLBACK_SECONDS)

    def disown(self) -> None:
        self._inherited = [(each.native, each.disown()) for each in list(self.living)]
