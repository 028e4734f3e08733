"""Tells what a kernel needs a strong read to see, so that the race check credits it with no more.

A loop that waits until a counter is 3 may happen to see 4, and an atomic whose result is dropped
may happen to come last. Neither is order that the kernel has earned. Only the source shows that
nothing else depends on the value, so this knows a few plain forms. Any other read needs what it
saw.
"""

import ast
import builtins
import contextlib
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
OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_SNIPPET = "inline_asm_elementwise"


class _ThreadState(threading.local):
    #: What the read that this thread is making needs, if that is known.
    condition: Condition | None = None
    #: The name of the function that is being called for a loop's test, and the comparison.
    of_call: tuple[str, tuple[Any, ...]] = "", ()
    #: What is needed of the running snippet's result, and that result's width.
    of_snippet: tuple[Condition | None, int] = None, 0


thread = _ThreadState()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Sets that attribute of ``thread`` meanwhile."""
    outer = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, outer)


def _condition(dtype: Any, symbol: str, number: Any) -> Condition | None:
    """Returns ``None`` unless a word of an integer type is compared with one integer."""
    if isinstance(number, tl.constexpr):
        number = number.value
    elif isinstance(number, tl.tensor) and (numbers := compat.array_of(number)).size == 1:
        number = numbers.item()
    if isinstance(number, int) and isinstance(dtype, tl.dtype) and dtype.is_int():
        return symbol, number, dtype.is_int_signed()
    return None


def _needing(function: Any, name: str, *comparison: Any) -> Callable[..., Any]:
    """Wraps a kernel's function, or ``tl``'s of that name. With no comparison, any value does."""
    is_helper = compat.is_interpreted(function)
    if not is_helper and not (_reads(name) and function is getattr(tl, name, None)):
        return function  # type: ignore[no-any-return]

    def need(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, object]:
        if is_helper:
            return "of_call", (function.__name__, comparison)
        if name == _SNIPPET:
            dtype = args[3] if args[3:] else kwargs.get("dtype")
            dtype = dtype.value if isinstance(dtype, tl.constexpr) else dtype
            condition = _condition(dtype, *comparison) if comparison else ANY_VALUE
            return "of_snippet", (condition, getattr(dtype, "primitive_bitwidth", 0))
        pointer = args[0] if args else kwargs.get("pointer")
        element = getattr(getattr(pointer, "dtype", None), "element_ty", None)
        return "condition", _condition(element, *comparison) if comparison else ANY_VALUE

    def read(*args: Any, **kwargs: Any) -> Any:
        with setting(*need(args, kwargs)):
            return callees.resolve(function)(*args, **kwargs)

    return read


def _returned(function: Any, name: str, caller: str) -> Any:
    """Wraps a function whose result ``caller`` only returns, so that it has the same need."""
    called, comparison = thread.of_call
    is_known = called == caller and (comparison or name != "load")
    return _needing(function, name, *comparison) if is_known else function


def _reads(name: str) -> bool:
    return name in ("load", _SNIPPET) or name.startswith("atomic_")


def _name_called(node: ast.AST) -> str:
    """It is empty for Python's builtins, which other rewrites look for."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name)):
            return name
        case ast.Call(func=ast.Name(id=name)) if not hasattr(builtins, name):
            return name
    return ""


def _mark(node: Any, *more: ast.expr, wrapper: str = "symmem_needing") -> None:
    if name := _name_called(node):
        arguments = [node.func, ast.Constant(name), *copy.deepcopy(more)]
        node.func = ast.Call(ast.Name(wrapper, ast.Load()), arguments, [])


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


def _comparisons(test: ast.expr, is_negated: bool) -> Iterator[tuple[ast.Compare, bool]]:
    """The comparisons that a loop's test is made of. A negated one ends the loop by holding."""
    match test:
        case ast.Compare(ops=[_]):
            yield test, is_negated
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            yield from _comparisons(operand, not is_negated)
        case ast.BoolOp(values=parts):
            for part in parts:
                yield from _comparisons(part, is_negated)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            yield from _comparisons(left, is_negated)
            yield from _comparisons(right, is_negated)


def _mark_comparison(
    test: ast.Compare, is_negated: bool, loop: ast.While, before: list[ast.stmt], uses: list[str]
) -> None:
    sides = test.left, test.comparators[0]
    ends = _ENDS_WHEN.get(type(test.ops[0]), ())
    symbols = [OPPOSITES[each] if is_negated else each for each in ends]
    for seen, number, symbol in zip(sides, reversed(sides), symbols, strict=False):
        if any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(number)):
            continue
        reads: list[Any] = [seen]
        if isinstance(seen, ast.Name) and uses.count(seen.id) == 1:
            reads = list(_sources(seen.id, number, loop, before))
        for read in reads:
            is_of_every_word = _name_called(read) == "min" and read.args and ">" in symbol
            _mark(read.args[0] if is_of_every_word else read, ast.Constant(symbol), number)


def _mark_result(function: ast.FunctionDef, uses: list[str]) -> None:
    """Knows ``return read``, and ``name = read`` before the only use of that, ``return name``."""
    *before, last = function.body
    if not isinstance(last, ast.Return) or (read := last.value) is None:
        return
    if isinstance(read, ast.Name) and uses.count(read.id) == 1:
        assignments = (each for each in reversed(before) if isinstance(each, ast.Assign))
        name = [read.id]
        read = next((a.value for a in assignments if [*map(ast.unparse, a.targets)] == name), read)
    _mark(read, ast.Constant(function.name), wrapper="symmem_returned")


def rewrite(tree: ast.AST) -> None:
    """This follows ``spinning.MarkLoops``, which has put each loop in a ``with``."""
    nodes = list(ast.walk(tree))
    updated = (each.target for each in nodes if isinstance(each, ast.AugAssign))
    uses = _names(ast.Load, tree) + _names(ast.Store, *updated)
    for block in [block for node in nodes for block in polls.blocks_of(node)]:
        for at, each in enumerate(block):
            if isinstance(each, ast.With) and isinstance(loop := each.body[0], ast.While):
                for test in _comparisons(loop.test, False):
                    _mark_comparison(*test, loop, block[:at], uses)
            elif isinstance(each, ast.Expr):
                if _reads(name := _name_called(each.value)) and name != "load":
                    _mark(each.value)
            elif isinstance(each, ast.FunctionDef):
                _mark_result(each, uses)


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_needing": _needing, "symmem_returned": _returned}
