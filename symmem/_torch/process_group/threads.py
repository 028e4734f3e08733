"""Names each thread as the other ranks do, and finds those that race in a group.

Calls from threads pair by their order alone. If ranks make a call from threads with different
names, each looks among its own for the others' names. Such a thread is a *rival* if it uses the
group too: the ranks have then ordered the two differently. csrc/engine/pairing.cpp asks.

Any worker of a ``ThreadPoolExecutor`` may take any task, so there each task counts as a thread.
A pool with one worker runs its tasks in turn, and is just that thread.
"""

import dataclasses
import functools
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from types import FrameType
from typing import Any

from ..._base import _C, compat
from ..._base.errors import BackendUnavailableError
from ..._runtime.context import Service, context

#: The packages of the standard library that have thread pools.
_POOLS = {"concurrent", "multiprocessing"}
#: How long a call waits for a possible rival to show which group it uses.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.001


@dataclasses.dataclass(eq=False)
class _CallingThread:
    """A thread that may make calls, or a pool's task that counts as one."""

    name: str
    #: The queues to which this thread has made a call.
    entered: set[int] = dataclasses.field(default_factory=set)
    #: The queues in which a peer's thread of this name was paired with another thread here.
    displaced_in: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class _Task(_CallingThread):
    function: str = ""
    started: bool = False
    #: If the size of its pool is unknown, its calls cannot be paired, and raise this text.
    problem: str = ""


class _ThreadDirectory(Service):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: weakref.WeakKeyDictionary[threading.Thread, _CallingThread]
        self._threads = weakref.WeakKeyDictionary()
        #: The tasks that have not ended, by name. A cancelled one goes when its pool drops it.
        self._tasks: weakref.WeakValueDictionary[str, _Task] = weakref.WeakValueDictionary()
        #: The tasks that are running, by the id of the thread that runs each.
        self._running: dict[int, _Task] = {}
        #: This entry stands for all the threads that Python did not start.
        self._native = _CallingThread("a native thread")
        #: Only recent names are remembered, since a program may never repeat one.
        self._numbers_for: Callable[[str], Iterator[int]]
        self._numbers_for = functools.lru_cache(1024)(lambda _: itertools.count(1))

    def as_task(self, pool: object, function: Callable[..., Any]) -> Callable[..., Any]:
        problem = ""
        try:
            if compat.max_workers_of(pool) == 1:
                return function
        except BackendUnavailableError as error:
            problem = str(error)
        name = name_of(function)
        task = _Task(self._numbered(name), function=name, problem=problem)
        self._tasks[task.name] = task
        return functools.partial(self._run, task, function)

    def _run(
        self, task: _Task, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        __tracebackhide__ = True
        self._running[threading.get_ident()], task.started = task, True
        _C.engine.forget_thread()
        try:
            return function(*arguments, **keywords)
        finally:
            self._tasks.pop(task.name, None)
            del self._running[threading.get_ident()]
            _C.engine.forget_thread()
            del function, arguments, keywords  # A failed task's future keeps this frame.

    def enter(self, queue: int) -> tuple[str, bool]:
        ident = threading.get_ident()
        if ident == threading.main_thread().ident:
            return "", False
        own = self._running.get(ident) or self._living().get(ident, self._native)
        if isinstance(own, _Task) and own.problem:
            raise BackendUnavailableError(own.problem)
        own.entered.add(queue)
        return own.name, queue in own.displaced_in

    def is_rival(self, name: str, queue: int) -> bool:
        """Whether the named thread uses the queue. If it does so later, that call is refused."""
        if (caller := self._at_work(name)) is None:
            return False
        deadline = time.monotonic() + _GRACE_SECONDS
        while not (caller.entered or caller.displaced_in or caller is self._native):
            if time.monotonic() > deadline or self._at_work(name) is not caller:
                break
            time.sleep(_POLL_SECONDS)
        # `enter` takes these two steps the other way round, so one of us sees the other.
        caller.displaced_in.add(queue)
        return queue in caller.entered

    def _numbered(self, name: str) -> str:
        number = next(self._numbers_for(name))
        return name if number == 1 else f"{name} #{number}"

    def _living(self) -> dict[int, _CallingThread]:
        """Lists the threads. Those with one name are numbered in their order of starting."""
        living = {}
        with self._lock:
            for thread in threading.enumerate():
                # Python makes up a "Dummy" for a native thread that asks which one it is.
                if thread.ident is None or thread.name.startswith("Dummy-"):
                    continue
                if thread not in self._threads:
                    self._threads[thread] = _CallingThread(self._numbered(thread.name or "''"))
                living[thread.ident] = self._threads[thread]
        return living

    def _at_work(self, name: str) -> _CallingThread | None:
        if name == self._native.name:
            return self._native
        if task := self._tasks.get(name):
            # A task that is queued behind one of its kind is taking turns with it.
            running = [each.function for each in list(self._running.values())]
            return task if task.started or task.function not in running else None
        for ident, caller in self._living().items():
            if caller.name == name and not _is_idle_worker(compat.frames_by_thread().get(ident)):
                return caller
        return None


def name_of(function: object) -> str:
    """Names a function in the same way on every rank, so without an address or a path."""
    while isinstance(function, functools.partial):
        # This is how asyncio.to_thread passes a function on.
        in_context = isinstance(getattr(function.func, "__self__", None), Context)
        function = function.args[0] if in_context and function.args else function.func
    if code := getattr(function, "__code__", None):
        return f"{code.co_name}:{code.co_firstlineno}"
    return type(function).__name__


def watch() -> None:
    _C.engine.set_thread_directory(_enter, _is_rival)
    usual: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(usual)
    def submit(pool: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if type(pool) is ThreadPoolExecutor:  # A subclass may look at the function, or pickle it.
            function = context.service(_ThreadDirectory).as_task(pool, function)
        return usual(pool, function, *arguments, **keywords)

    compat.hide_from_compiler(submit)
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def _enter(queue: int) -> tuple[str, bool]:
    return context.service(_ThreadDirectory).enter(queue)


def _is_rival(name: str, queue: int) -> bool:
    return context.service(_ThreadDirectory).is_rival(name, queue)


def _is_idle_worker(innermost: FrameType | None) -> bool:
    """Whether a stack is that of a pool's worker, and has nothing but the standard library.

    No pool says which threads are its own or when they are idle, and its workers may be older than
    the first group, so they cannot register.
    """
    stack = traceback.walk_stack(innermost) if innermost else ()
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack}
    return bool(packages & _POOLS) and packages <= sys.stdlib_module_names


compat.hide_from_compiler(_enter, _is_rival)
