"""Tells what a kernel needs a strong read to see, so that the race check credits it with no more.

A loop that waits until a counter is 3 may happen to see 4, and an atomic whose result is dropped
may happen to come last. Neither is order that the kernel has earned. Only the source shows that
nothing else depends on the value, so this knows a few plain forms. Any other read needs what it
saw.
"""

import ast
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl

from ..._runtime.observers import ANY_VALUE, Condition
from . import callees, compat, polls

#: For each comparison of a read with a number, the one that ends the loop. The second is for a
#: read on the right.
_ENDS_WHEN = {
    ast.Eq: ("!=", "!="),
    ast.NotEq: ("==", "=="),
    ast.Lt: (">=", "<="),
    ast.LtE: (">", "<"),
    ast.Gt: ("<=", ">="),
    ast.GtE: ("<", ">"),
}


class _ThreadState(threading.local):
    #: What the read that this thread is making needs, if that is known.
    condition: Condition | None = None


thread = _ThreadState()


def _condition(pointer: Any, symbol: str, number: Any) -> Condition | None:
    """Returns ``None`` unless a word of an integer type is compared with one integer."""
    if isinstance(number, tl.constexpr):
        number = number.value
    elif isinstance(number, tl.tensor) and (numbers := compat.array_of(number)).size == 1:
        number = numbers.item()
    element = getattr(getattr(pointer, "dtype", None), "element_ty", None)
    if isinstance(number, int) and element is not None and element.is_int():
        return symbol, number, element.is_int_signed()
    return None


def _needing(function: Any, name: str, *comparison: Any) -> Callable[..., Any]:
    """Wraps ``tl``'s function of that name. Without a ``comparison``, any value will do."""
    if function is not getattr(tl, name, None):
        return function  # type: ignore[no-any-return]

    def read(*args: Any, **kwargs: Any) -> Any:
        pointer = args[0] if args else kwargs.get("pointer")
        thread.condition = _condition(pointer, *comparison) if comparison else ANY_VALUE
        try:
            return callees.resolve(function)(*args, **kwargs)
        finally:
            thread.condition = None

    return read


def _name_called(node: ast.AST) -> str:
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_call else ""  # type: ignore[attr-defined]


def _mark(node: Any, *comparison: ast.expr) -> None:
    if (name := _name_called(node)) == "load" or name.startswith("atomic_"):
        arguments = [node.func, ast.Constant(name), *copy.deepcopy(comparison)]
        node.func = ast.Call(ast.Name("symmem_needing", ast.Load()), arguments, [])


def _names(use: type[ast.expr_context], *nodes: ast.AST) -> list[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, use)]


def _sources(
    variable: str, number: ast.expr, loop: ast.While, before: list[ast.stmt]
) -> Iterator[ast.expr]:
    """What is assigned to the variable in the loop and before it, while ``number`` is the same."""
    inputs = set(_names(ast.Load, number))
    if inputs.isdisjoint(_names(ast.Store, loop)):
        for each in [*loop.body, *reversed(before)]:
            if not inputs.isdisjoint(_names(ast.Store, each)):
                break
            if isinstance(each, ast.Assign) and [*map(ast.unparse, each.targets)] == [variable]:
                yield each.value


def _mark_loop(loop: ast.While, before: list[ast.stmt], uses: list[str]) -> None:
    test = loop.test
    if not isinstance(test, ast.Compare) or len(test.ops) > 1:
        return
    sides = test.left, test.comparators[0]
    symbols = _ENDS_WHEN.get(type(test.ops[0]), ())
    for seen, number, symbol in zip(sides, reversed(sides), symbols, strict=False):
        if any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(number)):
            continue
        reads: list[Any] = [seen]
        if isinstance(seen, ast.Name) and uses.count(seen.id) == 1:
            reads = list(_sources(seen.id, number, loop, before))
        for read in reads:
            is_of_every_word = _name_called(read) == "min" and read.args and ">" in symbol
            _mark(read.args[0] if is_of_every_word else read, ast.Constant(symbol), number)


def rewrite(tree: ast.AST) -> None:
    """This follows ``spinning.MarkLoops``, which has put each loop in a ``with``."""
    nodes = list(ast.walk(tree))
    updated = (each.target for each in nodes if isinstance(each, ast.AugAssign))
    uses = _names(ast.Load, tree) + _names(ast.Store, *updated)
    for block in [block for node in nodes for block in polls.blocks_of(node)]:
        for at, each in enumerate(block):
            if isinstance(each, ast.With) and isinstance(loop := each.body[0], ast.While):
                _mark_loop(loop, block[:at], uses)
            elif isinstance(each, ast.Expr) and _name_called(each.value) != "load":
                _mark(each.value)


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_needing": _needing}
