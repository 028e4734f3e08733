"""Numbers the attempts of a kernel's waits, so that the race check can take back those that failed.

A loop that waits for a flag may happen to see it cleared and then set. Had it come sooner, a stale
flag would have let it through. So an attempt that leaves the loop's variables as they were counts
for nothing once the next is made. Unlike ``needs``, this does not have to know what the kernel
computes from the values.
"""

import ast
import contextlib
import copy
import inspect
import itertools
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from ..._runtime.observers import Attempt
from . import carried, compat, trees

_next_name = itertools.count().__next__


class _Wait:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.name, self.number, self.carried = _next_name(), 0, names
        #: Whether it is testing a condition that depends on what the body has read.
        self.tests_the_body = False
        self.kernel: FrameType | None = None
        #: What the carried variables held at the last read. Triton keeps only those that were set
        #: before the loop.
        self.state: dict[str, Any] = {}

    def variables(self) -> dict[str, Any]:
        scope = self.kernel.f_locals if self.kernel else {}
        return {name: scope[name] for name in self.carried if name in scope}


class _ThreadState(threading.local):
    wait: _Wait | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def waiting(names: tuple[str, ...] | None) -> Iterator[None]:
    """Encloses a loop that carries these variables, and any first attempt before it. With ``None``,
    all of the loop's reads count.
    """
    outer, _thread.wait = _thread.wait, None if names is None else _Wait(names)
    try:
        yield
    finally:
        _thread.wait = outer


def begin(tests_the_body: bool = False) -> None:
    """The caller is about to test its loop's condition."""
    if not (wait := _thread.wait):
        return
    if not wait.number and wait.carried:
        wait.kernel = getattr(inspect.currentframe(), "f_back", None)
        wait.state = wait.variables()
    wait.number, wait.tests_the_body = wait.number + 1, tests_the_body


def _enter_body() -> None:
    if wait := _thread.wait:
        wait.tests_the_body = False


def current(threads: NDArray[np.bool_] | None) -> Attempt | None:
    """Names a read's attempt. If the loop has come to know something, it is in a new wait."""
    if not (wait := _thread.wait):
        return None
    if wait.tests_the_body:
        # This read and the body's may rely on each other, so nothing says where an attempt ends.
        _thread.wait = None
        return None
    if wait.state:
        last, now = wait.state, wait.variables()
        wait.state = {name: now.get(name) for name in last}
        if not all(_is_unchanged(last[name], wait.state[name], threads) for name in last):
            wait.name = _next_name()
    return wait.name, wait.number


def _is_unchanged(old: Any, new: Any, threads: NDArray[np.bool_] | None) -> bool:
    if old is new:
        return True
    old, new = compat.tensor_if_number(old), compat.tensor_if_number(new)
    if not all(isinstance(x, tl.tensor) and type(x.handle) is compat.Value for x in (old, new)):
        return False
    if old.type != new.type:
        return False
    same = compat.array_of(old) == compat.array_of(new)
    # A scalar may have an element for each thread, and some threads may have left the loop.
    return bool((same if new.shape or threads is None else same | ~threads).all())


def rewrite(tree: ast.AST) -> None:
    """It must see the source as written."""
    found = [
        (block, at, loop, carried.variables(loop))
        for block in trees.all_blocks(tree)
        for at, loop in enumerate(block)
        if isinstance(loop, ast.While)
    ]
    for block, at, loop, (names, tests_the_body) in reversed(found):
        first = carried.first_attempt(loop, names, block[:at])
        beginning = _call(loop, "symmem_attempt", ast.Constant(tests_the_body))
        loop.body = [_call(loop, "symmem_body"), *loop.body, copy.deepcopy(beginning)]
        given = ast.Tuple([*map(ast.Constant, sorted(names))], ast.Load())
        marker = ast.withitem(trees.call("symmem_waiting", given))
        body = [*block[first:at], beginning, loop]
        block[first : at + 1] = [ast.copy_location(ast.With([marker], body), loop)]


def _call(loop: ast.While, name: str, *arguments: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(trees.call(name, *arguments)), loop)


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_waiting": waiting, "symmem_attempt": begin, "symmem_body": _enter_body}
