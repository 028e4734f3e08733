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


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, use)}


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _polled(condition: ast.expr) -> ast.expr:
    return ast.copy_location(_call("symmem_polled", _call("symmem_poll"), condition), condition)


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    blocks = (getattr(node, name, None) for name in ("body", "orelse"))
    return [each for each in blocks if isinstance(each, list) and each]


def _inputs(block: list[ast.stmt], deciding: set[str]) -> set[str]:
    """The variables from which the block computes those that are ``deciding``."""
    found: set[str] = set()
    for each in block:
        if _names(each, ast.Store) & deciding:
            found = found.union(*(_inputs(inner, deciding) for inner in _blocks(each)))
            if isinstance(each, ast.If | ast.While):
                found |= _names(each.test, ast.Load)
            elif not _blocks(each):
                found |= _names(each, ast.Load)
    return found


def _mark(block: list[ast.stmt], places: range, deciding: set[str]) -> None:
    for at in places:
        if not _names(each := block[at], ast.Store) & deciding:
            continue
        if isinstance(each, ast.If):
            each.test = _polled(each.test)
        for inner in _blocks(each):
            _mark(inner, range(len(inner)), deciding)
        if not _blocks(each):
            marker = ast.withitem(_call("symmem_polling"))
            block[at] = ast.copy_location(ast.With([marker], [each]), each)


def rewrite(tree: ast.AST) -> None:
    """This follows ``spinning.MarkLoops``, which has put each loop in a ``with``."""
    for block in [block for node in ast.walk(tree) for block in _blocks(node)]:
        for at, loop in enumerate(block):
            if isinstance(loop, ast.With) and isinstance(loop.body[0], ast.While):
                _mark_loop(loop.body[0], block, at)


def _mark_loop(loop: ast.While, block: list[ast.stmt], at: int) -> None:
    deciding = _names(loop.test, ast.Load)
    while more := _inputs(loop.body, deciding) - deciding:
        deciding |= more
    _mark(block, range(at), deciding & _names(loop, ast.Store))
    _mark(loop.body, range(len(loop.body)), deciding)
    loop.test = _polled(loop.test)


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_polling": polling, "symmem_poll": _begin, "symmem_polled": _end}
