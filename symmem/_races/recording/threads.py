"""Logs the order among a rank's threads, so that the judge credits none that is only chance.

Threads hand over through *channels*: one comes after all that others had done when they released
the channel that it acquires. Most of Python's tools for threads are built on ``Condition``, so each
of those is a channel. So is each ``SimpleQueue``, and each lock that the program takes.

symmem's own threads and native ones have no number. They act for the thread that opened the check.
"""

import concurrent.futures
import contextlib
import inspect
import itertools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..._base import compat
from ..events import FIRST_THREAD
from .patches import Patches
from .recorder import Recorder

_Method = Callable[..., Any]
_WAITING = threading.Condition.wait.__code__
_LOCKS = type(threading.Lock()), type(threading.RLock())
#: These packages lock their own state, so the order that their locks give, as a log's does, is
#: chance. The two exceptions act for the program.
_LIBRARIES = {*sys.stdlib_module_names, "symmem", "torch", "triton"} - {
    "contextlib",
    "multiprocessing",
}


class _AnyNativeChannel:
    """Each lock and ``SimpleQueue`` releases this too. A thread that was blocked when the check
    began does not show for which of them.
    """


class Threads:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: A thread's number is also that of the channel which its end releases.
        self._next_number = itertools.count(FIRST_THREAD + 1).__next__
        self._running: dict[threading.Thread, int] = {}
        #: This keeps a second thread that joins from logging that before the end is in the log.
        self._ending = threading.RLock()
        self._channels: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        #: The channel for which each thread that is older than the check may have been waiting.
        self._awaited: dict[threading.Thread, object] = {}
        #: Without a second thread, nothing is logged.
        self._has_several = False

    def open(self, patches: Patches) -> None:
        self._recorder.thread.number = FIRST_THREAD
        self._recorder.identify_thread = self._identify
        wrappers: list[tuple[object, str, _Method]] = [
            (threading.Thread, "start", self._start),
            (threading.Thread, "join", self._after_join),
            (threading.Thread, "is_alive", self._after_join),
            (threading.Condition, "__enter__", self._acquiring),
            (threading.Condition, "__exit__", self._releasing),
            (threading.Condition, "wait", self._wait),
            (threading.Condition, "notify", self._releasing),
            (threading.Event, "set", self._before_set),
            (threading.Event, "is_set", self._after_is_set),
            *((lock, name, self._locking) for lock in _LOCKS for name in ("__enter__", "acquire")),
            *((lock, name, self._giving) for lock in _LOCKS for name in ("__exit__", "release")),
            *((queue.SimpleQueue, name, self._giving) for name in ("put", "put_nowait")),
            *((queue.SimpleQueue, name, self._getting) for name in ("get", "get_nowait")),
            (concurrent.futures.Future, "__init__", self._after_new_future),
            (*compat.place_of("lock_futures"), self._after_locking_futures),
            (compat.Future, "set_result", self._set_result),
            (compat.Future, "wait", self._after_torchs_future),
            (compat.Future, "value", self._after_torchs_future),
            (compat.Future, "done", self._after_done),
        ]
        for owner, name, wrapper in wrappers:
            patches.wrap(owner, name, wrapper)
        frames = compat.frames_by_thread()
        for thread in threading.enumerate():
            if thread.ident != threading.get_ident() and not isinstance(thread, compat.DummyThread):
                condition = _condition_awaited_in(frames.get(thread.ident or 0))
                self._awaited[thread] = condition or _AnyNativeChannel
                self._add(thread)

    def calling_back(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Call this where a callback is given to a future, and run the callback in the result."""
        recorder, giver, given = self._recorder, self._recorder.this_thread(), threading.Lock()
        self._log("release", given)

        @contextlib.contextmanager
        def running() -> Iterator[None]:
            own = recorder.this_thread()
            with recorder.as_thread(giver if own is None else own):
                self._log("acquire", given)
                try:
                    yield
                finally:
                    self._log("release", compat.Future)

        return running

    def note_wait(self, waitable: object, *, is_first: bool) -> None:
        """Only the first thread that waits for a call logs its end, so the others follow that."""
        self._log("release" if is_first else "acquire", waitable)

    def _add(self, thread: threading.Thread) -> None:
        if not thread.name.startswith("symmem-"):
            number = self._channels[thread] = self._next_number()
            self._has_several = True
            self._recorder.log_between_threads("start", number)
            self._running[thread] = number

    def _identify(self) -> int | None:
        # `current_thread` would make an object for a native thread, and use a Condition for that.
        for thread in threading.enumerate():
            if thread.ident == threading.get_ident() and thread in self._running:
                number = self._recorder.thread.number = self._running[thread]
                if channel := self._awaited.pop(thread, None):
                    self._log("acquire", channel)
                return number
        return None

    def _log(self, action: str, channel: object) -> None:
        if self._has_several and self._recorder.this_thread() is not None:
            if isinstance(channel, threading.Condition):  # Those of a Queue share their lock.
                channel = compat.lock_of_condition(channel)
            number = self._channels.setdefault(channel, self._next_number())
            self._recorder.log_between_threads(action, number)

    def _note_ends(self) -> None:
        with self._ending:
            begun = {each for each in list(self._running) if each.ident is not None}
            for thread in begun.difference(threading.enumerate()):
                if number := self._running.pop(thread, None):
                    self._recorder.log_between_threads("end", number)

    # These wrap the methods of threads, and of what they wait on.

    def _start(self, usual: _Method, thread: threading.Thread) -> None:
        self._note_ends()
        if thread.ident is None:
            self._add(thread)
        usual(thread)

    def _after_join(self, usual: _Method, thread: Any, *args: Any, **named: Any) -> Any:
        result = usual(thread, *args, **named)
        if thread in self._channels and thread not in threading.enumerate():
            self._note_ends()
            self._log("acquire", thread)
        return result

    def _acquiring(self, usual: _Method, channel: object, *args: Any, **named: Any) -> Any:
        result = usual(channel, *args, **named)
        self._log("acquire", channel)
        return result

    def _releasing(self, usual: _Method, channel: object, *args: Any, **named: Any) -> Any:
        self._log("release", channel)
        return usual(channel, *args, **named)

    def _locking(self, usual: _Method, lock: object, *args: Any, **named: Any) -> Any:
        if (has_it := usual(lock, *args, **named)) and self._has_several and _is_the_programs():
            self._log("acquire", lock)
        return has_it

    def _getting(self, usual: _Method, channel: object, *args: Any, **named: Any) -> Any:
        item = usual(channel, *args, **named)
        if _is_the_programs():
            self._log("acquire", channel)
        return item

    def _giving(self, usual: _Method, channel: object, *args: Any, **named: Any) -> Any:
        if self._has_several and _is_the_programs():
            self._log("release", channel)
            if self._awaited:
                self._log("release", _AnyNativeChannel)
        return usual(channel, *args, **named)

    def _wait(self, usual: _Method, condition: object, *args: Any, **named: Any) -> Any:
        self._log("release", condition)
        return self._acquiring(usual, condition, *args, **named)

    def _before_set(self, usual: _Method, event: threading.Event) -> None:
        self._log("release", compat.condition_of_event(event))
        usual(event)

    def _after_is_set(self, usual: _Method, event: threading.Event) -> Any:
        """This takes no lock, since a signal handler may ask while its thread has the event's."""
        if is_set := usual(event):
            self._log("acquire", compat.condition_of_event(event))
        return is_set

    def _after_new_future(self, usual: _Method, future: object) -> None:
        """A pool's worker uses a task's future first, so it follows that task's submission."""
        usual(future)
        self._log("release", compat.condition_of_future(future))

    def _after_locking_futures(self, usual: _Method, locker: Any) -> None:
        usual(locker)
        for future in locker.futures:
            self._log("acquire", compat.condition_of_future(future))

    # One of torch's futures may complete any other in native code, so they all share a channel.

    def _set_result(self, usual: _Method, future: object, result: object) -> None:
        self._log("release", compat.Future)
        usual(future, result)

    def _after_torchs_future(self, usual: _Method, future: object) -> Any:
        result = usual(future)
        self._log("acquire", compat.Future)
        return result

    def _after_done(self, usual: _Method, future: object) -> Any:
        if is_done := usual(future):
            self._log("acquire", compat.Future)
        return is_done


def _is_the_programs() -> bool:
    """Whether the program has called the wrapped method whose wrapper is asking."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _condition_awaited_in(frame: FrameType | None) -> threading.Condition | None:
    while frame and frame.f_code is not _WAITING:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
