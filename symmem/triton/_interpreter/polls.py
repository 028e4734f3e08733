"""Tells the strong reads that poll from those that happen once.

A poll may wait for a plain store, as where data is its own flag. Any other read races with that
store. Whether a loop goes round again depends on timing, so the source decides: a read polls if a
``while`` loop's condition depends on it. That includes a first try just before the loop.
"""

import ast
import contextlib
import threading
from collections.abc import Iterator
from typing import TypeVar

from .trees import all_blocks, blocks_of, call, names_in

T = TypeVar("T")


class _ThreadState(threading.local):
    depth = 0


_thread = _ThreadState()


def is_polling() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def polling() -> Iterator[None]:
    outer = _begin()
    try:
        yield
    finally:
        _thread.depth = outer


def _begin() -> int:
    _thread.depth += 1
    return _thread.depth - 1


def _end(outer: int, condition: T) -> T:
    _thread.depth = outer
    return condition


def _polled(condition: ast.expr) -> ast.expr:
    return ast.copy_location(call("symmem_polled", call("symmem_poll"), condition), condition)


def _inputs(block: list[ast.stmt], deciding: set[str]) -> set[str]:
    """The variables from which the block computes those that are ``deciding``."""
    found: set[str] = set()
    for each in block:
        if deciding.intersection(names_in(ast.Store, each)):
            found = found.union(*(_inputs(inner, deciding) for inner in blocks_of(each)))
            if isinstance(each, ast.If | ast.While):
                found.update(names_in(ast.Load, each.test))
            elif not blocks_of(each):
                found.update(names_in(ast.Load, each))
    return found


def deciding_variables(loop: ast.While) -> set[str]:
    """Those on which the loop's condition depends."""
    deciding = set(names_in(ast.Load, loop.test))
    while more := _inputs(loop.body, deciding) - deciding:
        deciding |= more
    return deciding


def _mark(block: list[ast.stmt], places: range, deciding: set[str]) -> None:
    for at in places:
        if deciding.isdisjoint(names_in(ast.Store, each := block[at])):
            continue
        if isinstance(each, ast.If):
            each.test = _polled(each.test)
        for inner in blocks_of(each):
            _mark(inner, range(len(inner)), deciding)
        if not blocks_of(each):
            marker = ast.withitem(call("symmem_polling"))
            block[at] = ast.copy_location(ast.With([marker], [each]), each)


def rewrite(tree: ast.AST) -> None:
    """This follows ``attempts.rewrite``, which has put each loop at the end of a ``with``, and
    ``spinning.MarkLoops``, which has put it in another.
    """
    for block in all_blocks(tree):
        for at, wait in enumerate(block):
            match wait:
                case ast.With(body=[*_, ast.With(body=[ast.While() as loop])]):
                    deciding = deciding_variables(loop)
                    tried = deciding.intersection(names_in(ast.Store, loop))
                    _mark(block, range(at), tried)
                    _mark(wait.body, range(len(wait.body) - 1), tried)
                    _mark(loop.body, range(len(loop.body)), deciding)
                    loop.test = _polled(loop.test)


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_polling": polling, "symmem_poll": _begin, "symmem_polled": _end}
