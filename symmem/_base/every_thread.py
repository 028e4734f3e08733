"""Keeps a thread-local setting, such as one of torch's modes, on every thread of Python's.

A thread can change only its own settings. One that starts later does so before it runs its target.
One that is running already is given a trace function, which Python calls before that thread's next
instruction. The function brings the thread's settings up to date, and then takes itself away.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import compat

_HANDLERS = ("__torch_dispatch__", "__torch_function__")


class ThreadSetting:
    """A setting that every thread has from ``start`` to ``stop``.

    ``put`` gives the calling thread the setting, and must do no harm if it has it already.
    ``remove`` takes it away, and must do no harm if it has not. Neither may raise. A thread that
    native code has started is reached only if it is running Python at ``start``, or by ``update``.
    """

    def __init__(self, put: Callable[[], None], remove: Callable[[], None]) -> None:
        self.put, self.remove = put, remove

    def start(self) -> None:
        _watch_new_threads()
        _wanted.append(self)
        _update_all()

    def stop(self) -> None:
        """A thread that is asleep loses the setting when it wakes."""
        if self in _wanted:
            _wanted.remove(self)
            _update_all()


_wanted: list[ThreadSetting] = []
#: This keeps a thread from taking its trace function away just as it is being given a new one.
_tracing = threading.RLock()


class _Held:
    """One thread's settings, which it gives up as it ends. torch would otherwise drop a mode after
    Python has let the thread go, and abort the process if that is exiting by then.
    """

    def __init__(self) -> None:
        self.settings: list[ThreadSetting] = []
        self._thread = threading.get_ident()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self._thread == threading.get_ident():
            for setting in reversed(self.settings):
                setting.remove()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.held = _Held()


_this_thread = _ThisThread()


def update(*, removing: bool = True) -> None:
    """Gives the calling thread the settings that have been started, and only those."""
    held, wanted = _this_thread.held.settings, list(_wanted)
    for setting in [each for each in reversed(held) if removing and each not in wanted]:
        setting.remove()
        held.remove(setting)
    for setting in wanted:
        setting.put()
        if setting not in held:
            held.append(setting)


def _update_all() -> None:
    update()
    if len(compat.frames_by_thread()) == 1:
        return
    compat.hide_from_compiler(_trace)
    with _tracing:
        compat.trace_other_threads(_trace)
        # A frame that has begun reports to a trace function only if it has one of its own.
        for thread, innermost in compat.frames_by_thread().items():
            if thread != threading.get_ident():
                innermost.f_trace_opcodes = True
                for frame in _stack_of(innermost):
                    frame.f_trace = functools.partial(_trace, displaced=_own_tracer(frame))


def _own_tracer(frame: FrameType) -> Any:
    """The trace function that a debugger or a coverage tool has given the frame, if any."""
    tracer: Any = frame.f_trace
    if getattr(tracer, "func", tracer) is not _trace:
        return tracer
    return None if tracer is _trace else tracer.keywords["displaced"]


def _stack_of(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _trace(frame: FrameType, *_: object, displaced: object = None) -> compat.TraceFunction | None:
    """``displaced`` only keeps the frame's own trace function, until that is put back."""
    again = frame.f_trace or _trace
    stack = _stack_of(frame)
    if any(each.f_code is _update_all.__code__ for each in stack):
        return None  # This thread has updated itself, and will put its own trace function back.
    with _tracing:
        for each in stack:
            each.f_trace_opcodes = False
        if any(each.f_code in (update.__code__, _Held.__del__.__code__) for each in stack):
            return again  # The thread is in the middle of changing its settings.
        # torch takes a mode off its stack while that handles a call.
        if any(each.f_code.co_name in _HANDLERS for each in stack):
            return again
        # At the end of these two, torch puts back the state that the thread had at their start.
        is_temporary = torch.is_inference_mode_enabled() or compat.backward_pass() != -1
        update(removing=not is_temporary)
        if is_temporary:
            return again
        for each in stack:
            each.f_trace = _own_tracer(each)
        if sys.gettrace() is _trace:
            # Python cannot read another thread's trace function. A tool that follows threads names
            # it to `threading`, and pdb, which does not, gives the same one to each frame.
            of_frames = (each.f_trace for each in stack if each.f_trace)
            sys.settrace(threading.gettrace() or next(of_frames, None))
    return None


@functools.cache
def _watch_new_threads() -> None:
    def run_thread(usual: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        update()
        usual(thread)

    def start_thread(usual: Callable[..., int], function: Any, *rest: Any) -> int:
        def run(*arguments: Any, **keywords: Any) -> None:
            update()
            function(*arguments, **keywords)

        return usual(run if callable(function) else function, *rest)

    compat.wrap("run_thread", run_thread)
    compat.wrap("start_bare_thread", start_thread)
