"""Carries the engine's sends and receives over Gloo, in a group on several hosts."""

import queue
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from ..._base import compat
from ..._base.errors import InvalidArgumentError, OutOfMemoryError, SymmemError
from . import threads
from .gloo import FOREVER, Gloo

#: Takes the message's sender, and its error.
Finished = Callable[[int, SymmemError | None], None]


class GlooMessages:
    """Only a blocking wait finds out that Gloo has finished a message, so each has a thread.

    csrc/bindings/network.cpp calls the public methods.
    """

    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self._pending: set[Finished] = set()

    def start(
        self, sending: bool, memory: memoryview, peer: int | None, tag: int, finished: Finished
    ) -> None:
        """``memory`` is valid until ``finished`` is called, or ``sever`` or ``close`` returns."""
        if peer == self._gloo.rank:
            raise InvalidArgumentError("a rank cannot be its own peer in a group on several hosts")
        data = (
            torch.frombuffer(memory, dtype=torch.uint8)
            if len(memory)
            else torch.empty(0, dtype=torch.uint8, device="cpu")
        )

        def post(backend: dist.ProcessGroup) -> dist.Work:
            if peer is None:
                return backend.recv_anysource([data], tag)
            return (backend.send if sending else backend.recv)([data], peer, tag)

        # The thread comes first, since Gloo cannot take a message back.
        posted: queue.SimpleQueue[dist.Work | None] = queue.SimpleQueue()
        try:
            threads.start(partial(self._watch, posted, peer, finished))
        except RuntimeError as error:
            raise OutOfMemoryError(f"a message to another host needs a thread: {error}") from None
        try:
            self._pending.add(finished)
            posted.put(self._gloo.post(post))
        finally:
            posted.put(None)

    def _watch(
        self, posted: "queue.SimpleQueue[dist.Work | None]", peer: int | None, finished: Finished
    ) -> None:
        work, source, error = posted.get(), -1, None
        try:
            if work is None:
                return
            work.wait(FOREVER)
            source = compat.source_rank(work) if peer is None else peer
        except RuntimeError as raised:
            error = self._gloo.failure(raised)
        finally:
            self._pending.discard(finished)
        finished(source, error)

    def sever(self, why: SymmemError) -> None:
        self._gloo.close(why, sever=True)

    def close(self, why: SymmemError) -> None:
        self._gloo.close(why, sever=bool(self._pending))
