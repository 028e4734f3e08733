"""Runs a group's collectives one at a time, in the order in which they were called."""

import collections
import functools
import threading
from collections.abc import Callable

from ..._base import _C
from ..._base.errors import PeerTimeoutError
from . import threads
from .work import Results, Work


class Scheduler:
    """A background thread drains the queue. A thread that waits for a Work helps with that."""

    def __init__(self) -> None:
        #: Held while a collective runs. A synchronous one takes it, and calls ``flush`` first.
        self.lock = threading.RLock()
        self.queue: collections.deque[tuple[Work, Callable[[], None]]] = collections.deque()
        self._draining = False

    def submit(self, name: str, results: Results, call: Callable[[], None]) -> Work:
        work = Work(name, results, self._help)
        self.queue.append((work, functools.partial(_call_from, _C.find_site(), call)))
        if not self._draining:
            self._draining = True
            threads.start(self._drain)
        return work

    def flush(self) -> None:
        with self.lock:
            while self.queue:
                self._run_next()

    def _drain(self) -> None:
        while True:
            self.flush()
            self._draining = False
            if not self.queue:
                return

    def _help(self, work: Work, timeout: float | None) -> None:
        if timeout is None and self.lock.acquire(blocking=False):
            try:
                while self.queue and not work.finished:
                    self._run_next()
            finally:
                self.lock.release()

    def _run_next(self) -> None:
        work, call = self.queue.popleft()
        error: Exception | None = None
        try:
            call()
        except Exception as raised:
            error = raised.with_traceback(None)
            error.__context__ = None
        except BaseException:
            error = PeerTimeoutError(f"{work.name} was interrupted")
            raise
        finally:
            del call
            work.finish(error)


def _call_from(site: str | None, call: Callable[[], None]) -> None:
    """Runs a queued call, so that its errors name the line that queued it."""
    previous = _C.set_queued_site(site or "<unknown>")
    try:
        call()
    finally:
        _C.set_queued_site(previous)
