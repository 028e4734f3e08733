"""Tells a program that spins from one that works, by what it reads.

A program may be spinning if a ``while`` loop keeps reading the same values from the same places. A
``for`` loop ends by itself. If the reads are *polls*, which are atomics, volatile loads and waits,
then it is taken to be spinning whatever else it does, such as counting its attempts.
"""

import ast
import enum
import functools
import inspect
import linecache
from types import CodeType

#: A program lets the others run each time that it has repeated a read this often.
_REPEATS_IN_A_TURN = 16
_PLACES_REMEMBERED = 1024


class Access(enum.Enum):
    NEW = enum.auto()
    REPEATED = enum.auto()
    #: It is time to let other programs run.
    SPINS = enum.auto()
    #: The same, and nothing that the program has done since the last time counts as progress.
    STILL_SPINS = enum.auto()


class History:
    """What one program has accessed lately. ``outermost`` is the code that calls the kernel."""

    def __init__(self, outermost: CodeType) -> None:
        self._outermost = outermost
        #: By a hash of the addresses: one of the values that were read, and how often since.
        self._places: dict[int, tuple[int, int]] = {}

    def note(self, addresses: bytes, read: bytes | None, *, polls: bool) -> Access:
        place, value = hash((addresses, read is None)), hash(read)
        last, repeats = self._places.get(place, (None, 0))
        if last != value:
            if last is None and len(self._places) == _PLACES_REMEMBERED:
                self._places.clear()
            self._places[place] = value, 0
            return Access.NEW
        self._places[place] = value, (repeats := repeats + 1)
        if read is None or repeats % _REPEATS_IN_A_TURN or not self._is_in_a_while_loop():
            return Access.REPEATED
        return Access.STILL_SPINS if polls and repeats > _REPEATS_IN_A_TURN else Access.SPINS

    def _is_in_a_while_loop(self) -> bool:
        frame = inspect.currentframe()
        frame = frame and frame.f_back
        while frame and frame.f_code is not self._outermost:
            loops = _while_loops(frame.f_code)
            if loops is None or any(frame.f_lineno in each for each in loops):
                return True
            frame = frame.f_back
        return False


@functools.lru_cache(256)
def _while_loops(code: CodeType) -> list[range] | None:
    """The lines of each in the code's file, or ``None`` if that cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)) or "?")
    except (SyntaxError, ValueError):
        return None
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.While)]
    return [range(each.lineno, (each.end_lineno or each.lineno) + 1) for each in loops]
