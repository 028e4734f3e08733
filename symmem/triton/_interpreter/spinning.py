"""Tells a program that spins from one that works, by what it reads.

A program may be spinning if a ``while`` loop keeps reading the same values from the same places. A
``for`` loop ends by itself. If the reads are *polls*, which are atomics, volatile loads and waits,
then it is taken to be spinning whatever else it does, such as counting its attempts.
"""

import ast
import enum
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import compat

#: A program lets the others run each time that it has repeated a read this often.
_REPEATS_IN_A_TURN = 16
_PLACES_REMEMBERED = 1024


class Progress(enum.Enum):
    NEW = enum.auto()
    REPEATED = enum.auto()
    #: It is time to let other programs run.
    SPINS = enum.auto()
    #: It is time again, and nothing that the program has done since counts as progress.
    STILL_SPINS = enum.auto()


class History:
    """What one program has accessed lately. The program enters it around each ``while`` loop."""

    def __init__(self, open_loops: int) -> None:
        self._open_loops = open_loops
        #: This maps a hash of the addresses to a hash of the values read, and the repeats since.
        self._places: dict[int, tuple[int, int]] = {}

    def note(self, addresses: bytes, read: bytes | None, *, polls: bool) -> Progress:
        place, value = hash((addresses, read is None)), hash(read)
        last, repeats = self._places.get(place, (None, 0))
        if last != value:
            if last is None and len(self._places) == _PLACES_REMEMBERED:
                self._places.clear()
            self._places[place] = value, 0
            return Progress.NEW
        self._places[place] = value, (repeats := repeats + 1)
        if read is None or repeats % _REPEATS_IN_A_TURN or not self._open_loops:
            return Progress.REPEATED
        return Progress.STILL_SPINS if polls and repeats > _REPEATS_IN_A_TURN else Progress.SPINS

    def __enter__(self) -> None:
        self._open_loops += 1

    def __exit__(self, *_: object) -> None:
        self._open_loops -= 1


_thread = threading.local()


def history() -> History:
    """The history of the program that this thread is running."""
    return _thread.history  # type: ignore[no-any-return]


def run(function: Callable[..., object], values: dict[str, Any], is_rewritten: bool) -> None:
    """Runs one program. A kernel that Triton could not rewrite counts as one ``while`` loop."""
    _thread.history = History(open_loops=0 if is_rewritten else 1)
    function(**values)


class _MarkLoops(ast.NodeTransformer):
    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        marker = ast.withitem(ast.Call(ast.Name("symmem_while", ast.Load()), [], []))
        return ast.copy_location(ast.With([marker], [node]), node)


def _around_a_loop() -> AbstractContextManager[None]:
    """Triton's own launch runs the rewritten kernels too, and has no history."""
    return getattr(_thread, "history", None) or nullcontext()


compat.override_source(_MarkLoops().visit, {"symmem_while": _around_a_loop})
