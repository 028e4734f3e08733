"""Tells a program that spins from one that works, by what it reads.

A program may be spinning if a ``while`` loop keeps reading the same values from the same places. A
``for`` loop ends by itself. If the reads are *polls*, which are atomics, volatile loads and waits,
then it is taken to be spinning whatever else it does, such as counting its attempts.
"""

import ast
import contextlib
import enum
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import triton.language as tl

from . import compat, trees

#: A program lets the others run each time that it has repeated a read, or a poll, this often.
_READS_IN_A_TURN, _POLLS_IN_A_TURN = 16, 2
#: Outside loops, only this many are remembered. A loop may go round any number.
_PLACES_REMEMBERED = 1024


class Progress(enum.Enum):
    NEW = enum.auto()
    REPEATED = enum.auto()
    #: It is time to let other programs run.
    SPINS = enum.auto()
    #: It is time again, and nothing that the program has done since counts as progress.
    STILL_SPINS = enum.auto()


class Loop(NamedTuple):
    #: This gives words for what it is waiting for.
    wanted: Callable[[], str]
    #: Whether it has a timeout of its own.
    will_end: bool


class History:
    """What one program has accessed lately."""

    def __init__(self) -> None:
        #: The ``while`` loops that the program is in.
        self._open_loops: list[Loop] = []
        #: This maps a hash of the addresses to a hash of the values read, and the repeats since.
        self._places: dict[int, tuple[int, int]] = {}

    def note(self, addresses: bytes, read: bytes | None, *, polls: bool) -> Progress:
        place, value = hash((addresses, read is None)), hash(read)
        last, repeats = self._places.get(place, (None, 0))
        if last != value:
            if last is None and not self._open_loops and len(self._places) >= _PLACES_REMEMBERED:
                self._places.clear()
            self._places[place] = value, 0
            return Progress.NEW
        self._places[place] = value, (repeats := repeats + 1)
        turn = _POLLS_IN_A_TURN if polls else _READS_IN_A_TURN
        if read is None or repeats % turn or not self._open_loops:
            return Progress.REPEATED
        is_idle = polls and repeats > turn and not all(each.will_end for each in self._open_loops)
        return Progress.STILL_SPINS if is_idle else Progress.SPINS

    @contextlib.contextmanager
    def loop(self, wanted: Callable[[], str], *, will_end: bool = False) -> Iterator[None]:
        self._open_loops.append(Loop(wanted, will_end))
        try:
            yield
        finally:
            self._open_loops.pop()

    @property
    def innermost_loop(self) -> Loop:
        return self._open_loops[-1]


_thread = threading.local()


def history() -> History:
    """The history of the program that this thread is running."""
    return _thread.history  # type: ignore[no-any-return]


def run(function: Callable[..., object], values: dict[str, Any], is_rewritten: bool) -> None:
    """Runs one program. A kernel that Triton could not rewrite counts as one ``while`` loop."""
    own = _thread.history = History()
    try:
        with contextlib.nullcontext() if is_rewritten else own.loop(lambda: "in a loop"):
            function(**values)
    finally:
        del _thread.history


class MarkLoops(ast.NodeTransformer):
    """Puts each ``while`` loop inside ``History.loop``. It must see the source as written."""

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        names = tuple(dict.fromkeys(_names_outside_calls(node.test)))
        arguments: list[ast.expr] = [
            ast.Constant(each) for each in (ast.unparse(node.test), *names)
        ]
        marker = ast.withitem(trees.call("symmem_while", *arguments))
        return ast.copy_location(ast.With([marker], [node]), node)


def _names_outside_calls(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif not isinstance(node, ast.Call):
        for child in ast.iter_child_nodes(node):
            yield from _names_outside_calls(child)


def _condition(source: str, names: tuple[str, ...], frame: FrameType) -> str:
    """Words such as "in `while tl.load(flag) != turn`, with turn = 3"."""
    scope, values = {**frame.f_globals, **frame.f_locals}, []
    for name in names:
        value = scope.get(name)
        if isinstance(value, tl.constexpr):
            value = value.value
        elif isinstance(value, tl.tensor) and not value.shape and value.dtype.is_int():
            numbers = compat.array_of(value)  # There are several if the threads' differ.
            value = numbers.item() if numbers.size == 1 else None
        if isinstance(value, int | float):
            values.append(f"{name} = {value}")
    return f"in `while {source}`" + (f" with {', '.join(values)}" if values else "")


def _around_a_loop(source: str, *names: str) -> AbstractContextManager[None]:
    """Triton's own launch runs the rewritten kernels too, and has no history."""
    if not hasattr(_thread, "history"):
        return contextlib.nullcontext()
    kernel = getattr(inspect.currentframe(), "f_back", None)
    assert kernel
    return history().loop(lambda: _condition(source, names, kernel))


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_while": _around_a_loop}
