"""Runs a group's collectives one at a time, in the order in which they were called."""

import collections
import functools
import threading
import types
from collections.abc import Callable

from .. import _C
from .._errors import PeerTimeoutError
from . import threads
from .work import Results, Work


class Scheduler:
    """A thread that would only wait for a queued collective runs it instead."""

    def __init__(self) -> None:
        #: Held while a collective runs. A synchronous one takes it, and calls ``flush`` first.
        self.turn = threading.RLock()
        self.queue: collections.deque[tuple[Work, Callable[[], None]]] = collections.deque()
        self._draining = False

    def submit(self, name: str, results: Results, call: Callable[[], None]) -> Work:
        work = Work(name, results, self._help)
        self.queue.append((work, functools.partial(_caller_at(_C.diagnostics.find_site()), call)))
        if not self._draining:
            self._draining = True
            threads.start(self._drain)
        return work

    def flush(self) -> None:
        with self.turn:
            while self.queue:
                self._run_next()

    def _drain(self) -> None:
        while True:
            self.flush()
            self._draining = False
            if not self.queue:
                return

    def _help(self, work: Work, timeout: float | None) -> None:
        if timeout is None and self.turn.acquire(blocking=False):
            try:
                while self.queue and not work.finished:
                    self._run_next()
            finally:
                self.turn.release()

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


@functools.lru_cache(256)
def _caller_at(site: str | None) -> Callable[[Callable[[], None]], None]:
    """Makes a call from a frame that stands at ``site``, for errors and stack dumps to name."""
    file, _, line = (site or "<unknown>:0").rpartition(":")
    code = (lambda call: call()).__code__.replace(co_filename=file, co_firstlineno=int(line))
    return types.FunctionType(code, {})
