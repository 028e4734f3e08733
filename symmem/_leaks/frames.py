"""Reads the variables of frames, and leaves the frames as they were.

Before Python 3.13, reading ``f_locals`` leaves a copy of the variables in the frame. Left there, it
keeps a tensor alive after ``del``. Emptied, it unbinds the variables if a profiler or a tracer is
at work in that frame, since CPython then writes the copy back. So each version needs its own way.
"""

import contextlib
import gc
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Iterator
from types import FrameType

from .._base import compat


def running() -> Iterator[FrameType]:
    """Yields the frames of every thread, innermost first, starting with this thread's callers."""
    innermost = compat.frames_by_thread()
    yield from _callers(innermost.pop(threading.get_ident()).f_back)
    for frame in innermost.values():
        yield from _callers(frame)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, object]:
    """The frame's local variables. A module's code has none, since its variables are globals."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # Its variables are in a mapping of its own.
        if sys.version_info < (3, 13) and code.co_cellvars:
            return {}
        view = frame.f_locals
        return view.copy() if type(view) is dict and view is not frame.f_globals else {}
    names = list(dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)))
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if sys.version_info >= (3, 12):
        return _one_by_one(frame, names)
    if sys.version_info >= (3, 11):
        return _through_a_copy(frame, names)
    return _from_the_collector(frame, names)


def _one_by_one(frame: FrameType, names: list[str]) -> dict[str, object]:
    variables = {}
    for name in names:
        with contextlib.suppress(NameError):
            variables[name] = compat.frame_function("PyFrame_GetVar")(frame, name)
    return variables


def _through_a_copy(frame: FrameType, names: list[str]) -> dict[str, object]:
    view = frame.f_locals
    # The frame, `view` and the argument make 3. With more, a debugger or locals() has the copy.
    if frame.f_trace is not None or sys.getrefcount(view) > 3:
        return view.copy()
    # Writing a fresh copy back changes nothing, and tells CPython not to write it back again. No
    # bytecode runs between these four steps, so the frame's own thread cannot come between them.
    steps: Iterator[object] = itertools.chain(
        map(getattr, [frame], ["f_locals"]),
        map(dict.copy, [view]),
        map(compat.frame_function("PyFrame_LocalsToFast"), [frame], [0]),
        map(view.pop, names, itertools.repeat(None)),
    )
    return list(steps)[1]  # type: ignore[return-value]


def _from_the_collector(frame: FrameType, names: list[str]) -> dict[str, object]:
    """Python 3.10 shows the collector the variables in order, but skips those that are unbound."""
    code, back = frame.f_code, frame.f_back
    on_this_thread = any(each is frame for each in _callers(inspect.currentframe()))
    elsewhere = not on_this_thread and any(each is frame for each in running())
    if not elsewhere and not (on_this_thread and (frame.f_trace or sys.getprofile())):
        view = frame.f_locals
        variables = view.copy()
        if sys.getrefcount(view) <= 3:
            for name in names:
                view.pop(name, None)
        return variables
    fixed = {id(each) for each in (back, code, frame.f_builtins, frame.f_globals, frame.f_trace)}
    values = [each for each in gc.get_referents(frame) if id(each) not in fixed]
    if len(values) != len(names) or code.co_cellvars:
        return {f"variable {number}": value for number, value in enumerate(values, 1)}
    variables = dict(zip(names, values, strict=True))
    for name in code.co_freevars:
        if type(cell := variables[name]) is types.CellType:
            with contextlib.suppress(ValueError):
                variables[name] = cell.cell_contents
    return variables
