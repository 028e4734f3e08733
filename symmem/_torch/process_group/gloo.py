"""Wraps Gloo to give typed errors, yield to Ctrl-C, and make every peer notice a failure."""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._base.errors import BackendUnavailableError, PeerLostError, PeerTimeoutError, SymmemError

#: Deadlines are ours, so Gloo's must never pass.
FOREVER = timedelta(days=20)
_POLL = timedelta(milliseconds=50)
_UNUSED_TAG = 2**31 - 1


class Gloo:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        """Collective."""
        if not dist.is_gloo_available():
            raise BackendUnavailableError("ranks on several hosts need a torch built with Gloo")
        self.rank = rank
        self.size = size
        self._backend: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        self._backend.set_timeout(FOREVER)
        self._failure: SymmemError | None = None
        self._running = False

    def post(self, start: Callable[..., dist.Work]) -> dist.Work:
        """Calls ``start`` with Gloo's backend."""
        if (backend := self._backend) is None:
            raise self.failure()
        try:
            return start(backend)
        except RuntimeError as error:
            raise self.failure(error) from None

    def run(self, start: Callable[..., dist.Work], timeout: float) -> None:
        """Runs a collective. Gloo lets go of its tensors late, so give it none of the user's."""
        deadline = time.monotonic() + timeout
        self._running = True
        work = self.post(start)
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise PeerTimeoutError(f"a rank on another host did not join within {timeout:g} s")
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL)
        self._running = False
        try:
            work.wait()
        except RuntimeError as error:
            raise self.failure(error) from None

    def failure(self, error: RuntimeError | None = None) -> SymmemError:
        if self._failure:
            return type(self._failure)(*self._failure.args)
        return PeerLostError(f"a peer exited, was killed or gave up; Gloo says: {error}")

    def close(self, why: SymmemError, *, sever: bool) -> None:
        """Ends a collective in progress, here and on its peers; with ``sever``, messages too."""
        self._failure = self._failure or type(why)(*why.args)
        backend, self._backend = self._backend, None
        if backend is not None and (sever or self._running):
            # Gloo has no abort, but it closes every connection when a receive times out.
            nothing = torch.empty(1, device="cpu")
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
