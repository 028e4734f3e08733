"""One process group's state, from its creation to its end."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as native

from .. import _runtime, _uses
from .._errors import InvalidArgumentError
from . import threads
from .connection import Connection, connect
from .scheduler import Scheduler
from .work import DONE, Results, Work

_living: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
# In a forked child: the parent's connections, whose destructors the child must not run.
_inherited: list[Connection | None] = []


class Communicator:
    def __init__(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> None:
        """Collective."""
        self.timeout = timeout
        self._store: dist.Store | None = store
        self._rank = rank
        self._world_ranks = world_ranks
        self._scheduler = Scheduler()
        self._connecting = threading.Lock()
        self._connection: Connection | None = None
        self._ended = ""
        self.connection()
        _living.add(self)

    def start(self, options: Any, results: Results, form: Callable[..., None], *args: Any) -> Work:
        """Runs or queues ``form(transport, *args, timeout)``, as torch's ``options`` say."""
        transport = (self._connection or self.connection()).transport
        limit = options.timeout
        timeout = self.timeout if limit.days < 0 else limit.total_seconds() or self.timeout
        scheduler = self._scheduler
        if options.asyncOp:
            call = partial(form, transport, *map(_aliased, args), timeout)
            work = registered(scheduler.submit(form.__name__, results, call), results)
        else:
            with scheduler.turn:
                if scheduler.queue:
                    scheduler.flush()
                form(transport, *args, timeout)
            work = DONE
        if _uses.hooks:
            _uses.note(*_tensors_in(args))
        return work

    def connection(self) -> Connection:
        """Collective at the first use after ``symmem.finalize()``."""
        if connection := self._connection:
            return connection
        with self._connecting:
            if self._store is None:
                raise InvalidArgumentError(self._ended)
            if self._connection is None:
                self._connection = connect(self._store, self._rank, self._world_ranks, self.timeout)
            return self._connection

    def flush(self) -> None:
        self._scheduler.flush()

    def shutdown(self) -> None:
        """Finishes the collectives that were started, and leaves."""
        try:
            self.flush()
        finally:
            self.abort("the group has been destroyed")

    def abort(self, why: str = "the group has been aborted") -> None:
        """Leaves at once. What was in progress fails."""
        self._ended = self._ended or why
        self._store = None
        _living.discard(self)
        self._disconnect(why)

    def _disconnect(self, why: str) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(InvalidArgumentError(why))


def _aliased(argument: object) -> object:
    """A queued call holds memory and not just tensor objects, so that ``free`` sees it."""
    if isinstance(argument, list):
        return [_aliased(each) for each in argument]
    if isinstance(argument, Tensor) and not argument.is_sparse:
        return argument.detach()
    return argument


def _tensors_in(arguments: Iterable[object]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _tensors_in(argument)
        elif isinstance(argument, Tensor):
            yield argument


def registered(work: Work, results: Results) -> Work:
    """Lets ``wait_tensor`` find a call, where torch's own process group would."""
    if native._allow_inflight_collective_as_graph_input():
        for tensor in results:
            native._register_work(tensor, work)
    return work


def _finalize() -> None:
    for communicator in list(_living):
        communicator.flush()
        communicator._disconnect("symmem.finalize() was called")


@atexit.register
def _leave() -> None:
    """A program that is failing must not wait for its peers."""
    failing = hasattr(sys, "last_value")
    try:
        for communicator in [] if failing else list(_living):
            communicator.shutdown()
    finally:
        for communicator in list(_living):
            communicator.abort()
        threads.stop()


def _start_afresh() -> None:
    for communicator in list(_living):
        _inherited.append(communicator._connection)
        communicator._connection = communicator._store = None
        communicator._connecting = threading.Lock()
        communicator._scheduler = Scheduler()
        communicator._ended = "the group belongs to the parent of this forked process"
    _living.clear()


_runtime.finalizers.append(_finalize)
os.register_at_fork(after_in_child=_start_afresh)
