"""Runs a grid's programs so that they can wait for each other, and for peers.

A worker runs one program after another. The launching thread is the first worker, so a kernel that
never waits needs no other, and a debugger can step into it. When a program has to wait, another
worker takes over, on a thread of its own. Only one runs at a time, as the interpreter requires, and
the launching thread chooses which. So the order does not depend on the operating system.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from ..._base import _C
from ..._base.errors import PeerLostError, PeerTimeoutError, SymmemError
from . import compat
from .regions import here

#: As on a GPU, further programs start only when earlier ones end.
MOST_AT_ONCE = 512

# Nothing wakes a stalled grid, since a flag may change by a plain store.
_FIRST_NAP, _LONGEST_NAP = 20e-6, 2e-3
#: A loop may only seem to spin, so it must not be slowed much, and must have time to end before a
#: peer's exit is held against it.
_LONGEST_NAP_OF_A_LOOP = 100e-6
_CHECK_PEERS_AFTER = 1.0
#: After Ctrl-C, a loop that makes no access never learns that it should end.
_TIME_TO_UNWIND = 2.0


class _Abandoned(BaseException):
    """Unwinds a program when another has failed. Triton wraps only an ``Exception``."""


@dataclass
class Wait:
    ready: Callable[[], bool]
    #: This gives words such as "wait_until at kernel.py:7 ...", for an error.
    describe: Callable[[], str]
    #: The allocation whose sharers might end the wait.
    handle: _C.Handle | None = None
    is_loop: bool = False
    #: Whether another rank can write what it reads.
    is_shared: bool = True
    #: Whether it has a timeout of its own, after which its program goes on.
    will_end: bool = False


class StallWatch(Protocol):
    def why_hopeless(self, state: Callable[[], object], *, is_shared: bool) -> str:
        """Gives the end of an error, once it is known that nothing can end the waits."""


@dataclass(eq=False)
class _Worker:
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    program: tuple[int, ...] = ()
    wait: Wait | None = None
    error: Exception | None = None


@dataclass
class _PendingCollective:
    name: str
    site: str
    program: tuple[int, ...]
    call: Callable[[], None]
    started: bool = False
    thread: threading.Thread | None = None
    done: bool = False
    error: Exception | None = None

    def run(self) -> None:
        _C.give_site(self.site.encode(errors="replace"))
        try:
            self.call()
        except Exception as error:
            self.error = error
        finally:
            _C.give_site(b"")
            self.done = True


class Programs:
    """Schedules a grid. The launching thread calls ``run``, and programs call the rest."""

    #: This makes a watch for one stall. Emulation sets it, since it knows all that might end one.
    watch_stall: ClassVar[Callable[[], StallWatch] | None] = None

    def __init__(self, grid: tuple[int, ...], timeout: Callable[[], float]) -> None:
        #: This rises whenever a program does something new. While it does, no wait is late.
        self.progress = 0
        self._progress_before_turn = 0
        self._unstarted = math.prod(grid)
        self._indices = itertools.product(*map(range, grid))
        self._timeout = timeout
        self._threads: list[threading.Thread] = []
        self._workers: list[_Worker] = []
        self._current = self._launcher = _Worker()
        self._turns: Iterator[_Worker] = iter(())
        self._back = threading.Semaphore(0)
        self._collective: _PendingCollective | None = None
        self._failures: list[BaseException] = []
        self._abandoned = False
        self._watch: StallWatch | None = None
        #: Whether any wait since the last progress was one that a peer could end.
        self._awaits_peers = False

    @property
    def program(self) -> tuple[int, ...]:
        return self._current.program

    def check_not_abandoned(self) -> None:
        if self._abandoned:
            raise _Abandoned

    def wait(self, wait: Wait) -> None:
        """Lets other programs run until ``wait.ready()``, which is then called no more."""
        worker = self._current
        worker.wait = wait
        self._awaits_peers |= wait.is_shared
        if worker is self._launcher:
            self._run_others()
        else:
            self._back.release()
            worker.turn.acquire()
        self.check_not_abandoned()
        if worker.error:
            try:
                raise worker.error
            finally:
                worker.error = None  # Otherwise it would be in a cycle with its traceback.

    def give_way(
        self,
        describe: Callable[[], str],
        handle: _C.Handle | None,
        *,
        idle: bool,
        is_shared: bool,
        will_end: bool,
    ) -> None:
        """Yields from a loop that may be spinning. If ``idle``, its last turn was no progress."""
        if idle:
            self.progress = self._progress_before_turn
        self.wait(
            Wait(
                lambda: True, describe, handle, is_loop=True, is_shared=is_shared, will_end=will_end
            )
        )

    def collective(self, name: str, call: Callable[[], None]) -> None:
        """Runs ``call``, which blocks until all ranks make it, once no other program can go on."""
        if other := self._collective:
            raise SymmemError(
                f"{name} at {here()} was called by program {self.program} while program "
                f"{other.program} was in {other.name} at {other.site}. NVSHMEM's collectives join "
                "ranks, not programs, and two at once corrupt each other on a GPU: call it from "
                "one program, or launch a grid of one"
            )
        own = self._collective = _PendingCollective(name, here(), self.program, call)
        self.wait(Wait(lambda: own.done, lambda: f"{name} at {own.site}"))
        self._collective = None
        self.progress += 1
        if own.error:
            try:
                raise own.error
            finally:
                own.error = None

    def run(self, program: Callable[[], object], interrupt: Callable[[], None]) -> None:
        """Runs the whole grid. ``interrupt`` must end a collective that is under way."""
        try:
            self._turns = self._schedule(program)
            self._workers.append(self._launcher)
            self._run_programs(self._launcher, program)
            self._workers.remove(self._launcher)
            self._run_others()
        finally:
            self._abandoned = True
            for worker in self._workers:
                worker.turn.release()
            if (collective := self._collective) and collective.thread:
                if not collective.done:
                    interrupt()
                collective.thread.join()
            deadline = time.monotonic() + _TIME_TO_UNWIND
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
            self._collective, self._current, self._turns = None, _Worker(), iter(())
            self._launcher.wait = None
            self._workers.clear()
        if self._failures:
            raise self._failures.pop()

    def _run_others(self) -> None:
        """Runs the other workers until it is the launcher's turn, or the grid is over."""
        for worker in self._turns:
            self._current, worker.wait, self._progress_before_turn = worker, None, self.progress
            if worker.program:
                compat.set_program(worker.program)
            if worker is self._launcher:
                return
            worker.turn.release()
            self._back.acquire()
            if worker.wait is None:
                self._workers.remove(worker)
        self._abandoned = True

    def _schedule(self, program: Callable[[], object]) -> Iterator[_Worker]:
        """Yields the worker whose turn it is, and is resumed when that one waits or ends."""
        stalled_at, nap = time.monotonic(), _FIRST_NAP
        verdict: tuple[_Worker, Callable[[], Exception]] | None = None
        while (self._workers or self._unstarted) and not self._failures:
            before = self.progress
            while self._unstarted and len(self._workers) < MOST_AT_ONCE and not self._failures:
                yield self._start_worker(program)
            for worker in list(self._workers):
                if not self._failures and worker.wait and worker.wait.ready():
                    yield worker
            if self.progress != before or self._failures:
                stalled_at, nap, verdict = time.monotonic(), _FIRST_NAP, None
                self._watch = None
                self._awaits_peers = any(
                    each.wait and each.wait.is_shared for each in self._workers
                )
            elif self._collective and not self._collective.started:
                self._start_collective(self._collective)
            elif (
                verdict and verdict[0].wait
            ):  # Every wait has been polled once more since the verdict.
                verdict[0].error = verdict[1]()
                yield verdict[0]
            elif not (verdict := self._judge(time.monotonic() - stalled_at)):
                loops = any(each.wait and each.wait.is_loop for each in self._workers)
                time.sleep(min(nap, _LONGEST_NAP_OF_A_LOOP) if loops else nap)
                nap = min(2 * nap, _LONGEST_NAP)

    def _start_worker(self, program: Callable[[], object]) -> _Worker:
        worker = _Worker()
        thread = threading.Thread(
            target=self._work, args=(worker, program), name="symmem-program", daemon=True
        )
        self._workers.append(worker)
        thread.start()
        self._threads = [each for each in self._threads if each.is_alive()] + [thread]
        return worker

    def _work(self, worker: _Worker, program: Callable[[], object]) -> None:
        worker.turn.acquire()
        try:
            self._run_programs(worker, program)
        finally:
            self._back.release()

    def _run_programs(self, worker: _Worker, program: Callable[[], object]) -> None:
        try:
            while self._unstarted and not self._abandoned:
                self._unstarted -= 1
                worker.program = next(self._indices)
                compat.set_program(worker.program)
                self.progress += 1
                program()
                self.progress += 1
        except _Abandoned:
            pass
        except BaseException as failure:
            if not self._abandoned:
                self._failures.append(failure)

    def _start_collective(self, collective: _PendingCollective) -> None:
        collective.started = True
        if len(self._workers) == 1:
            collective.run()  # On this thread, Ctrl-C reaches it.
            return
        collective.thread = threading.Thread(
            target=collective.run, name="symmem-collective", daemon=True
        )
        collective.thread.start()

    def _judge(self, stalled_for: float) -> tuple[_Worker, Callable[[], Exception]] | None:
        """Picks the program that should give up, if any. A collective has its own deadline."""
        if stalled_for < min(_CHECK_PEERS_AFTER, timeout := self._timeout()):
            return None
        waits = [
            (each, each.wait)
            for each in self._workers
            if each.wait and not (self._collective and self._collective.program == each.program)
        ]
        if stalled_for < timeout and any(wait.will_end for _, wait in waits):
            return None
        asked = set()
        for worker, wait in waits:
            if wait.handle is None or wait.handle.id in asked:
                continue
            asked.add(wait.handle.id)
            if lost := _C.one_sided.lost_sharers(wait.handle):
                return worker, self._error(PeerLostError, worker, f", and {lost}")
        if waits and not self._collective and Programs.watch_stall:
            self._watch = self._watch or Programs.watch_stall()
            hopeless = self._watch.why_hopeless(
                lambda: [wait.describe() for _, wait in waits], is_shared=self._awaits_peers
            )
        else:
            hopeless = ""
        if not hopeless and (stalled_for < timeout or not waits):
            return None
        why = hopeless or f" after {timeout:g} s"
        if self._unstarted:
            why += (
                f". {self._unstarted} programs have not started: as on a GPU, only so many run at "
                f"once ({MOST_AT_ONCE}), so a program must not wait for a much later one"
            )
        return waits[0][0], self._error(PeerTimeoutError, waits[0][0], why)

    def _error(self, kind: type[Exception], first: _Worker, why: str) -> Callable[[], Exception]:
        """The error says what every program is waiting for by the time that it is made."""

        def make() -> Exception:
            waits = {each: each.wait.describe() for each in self._workers if each.wait}
            lines = [f"in program {first.program}, {waits.pop(first, 'a wait failed')}{why}"]
            lines += [f"  in program {each.program}, {what}" for each, what in waits.items()]
            return kind("\n".join(lines))

        return make
