"""One process group's state, from its creation to its end."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._base import compat
from ..._base.errors import InvalidArgumentError
from ..._runtime.context import Service, context
from . import threads
from .connection import Connection, connect
from .scheduler import Scheduler
from .work import DONE, Results, Work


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
        context.service(_Communicators).living.add(self)

    def start(
        self, options: Any, results: Results, collective: Callable[..., None], *args: Any
    ) -> Work:
        """Runs or queues ``collective(transport, *args, timeout)``, as torch's ``options`` say."""
        transport = (self._connection or self.connection()).transport
        limit = options.timeout
        timeout = self.timeout if limit.days < 0 else limit.total_seconds() or self.timeout
        scheduler = self._scheduler
        if options.asyncOp:
            call = partial(collective, transport, *map(_aliased, args), timeout)
            work = registered(scheduler.submit(collective.__name__, results, call), results)
        else:
            with scheduler.lock:
                if scheduler.queue:
                    scheduler.flush()
                collective(transport, *args, timeout)
            work = DONE
        if context.observers:
            context.note_use(*_tensors_in(args))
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
        context.service(_Communicators).living.discard(self)
        self.disconnect(why)

    def disconnect(self, why: str) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(InvalidArgumentError(why))

    def disown(self) -> Connection | None:
        """In a forked child: makes every call fail, and returns the parent's connection."""
        connection, self._connection, self._store = self._connection, None, None
        self._connecting = threading.Lock()
        self._scheduler = Scheduler()
        self._ended = "the group belongs to the parent of this forked process"
        return connection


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
    if compat.works_are_registered():
        for tensor in results:
            compat.register_work(tensor, work)
    return work


class _Communicators(Service):
    """Every group of the backend that has not ended."""

    def __init__(self) -> None:
        self.living: weakref.WeakSet[Communicator] = weakref.WeakSet()
        #: In a forked child: the parent's connections, whose destructors must not run here.
        self._inherited: list[Connection | None] = []

    def finalize(self) -> None:
        for communicator in list(self.living):
            communicator.flush()
            communicator.disconnect("symmem.finalize() was called")

    def at_exit(self) -> None:
        failing = hasattr(sys, "last_value")  # Such a program must not wait for its peers.
        try:
            for communicator in [] if failing else list(self.living):
                communicator.shutdown()
        finally:
            for communicator in list(self.living):
                communicator.abort()
            threads.stop()

    def disown(self) -> None:
        self._inherited = [communicator.disown() for communicator in list(self.living)]
