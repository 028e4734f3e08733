"""``and``, ``or``, ``not`` and ``x if c else y``, as Triton's compiler has them.

A GPU applies the first three to each element. Python would ask for the truth of a whole block,
and Triton's interpreter says that it is true.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl

from .. import compat, trees


def _join(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """As in Triton's compiler, only a constant keeps the later operands from being evaluated.

    A scalar that is not a boolean compiles only where Triton makes it a constant, as it does an
    argument of 1. So it counts as one here.
    """
    tensors = []
    for evaluate in operands:
        value = evaluate()
        if isinstance(value, tl.tensor) and (value.shape or value.dtype.is_int1()):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    join = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return functools.reduce(join, tensors) if tensors else value


def _negate(value: Any) -> Any:
    return ~value.to(tl.int1) if isinstance(value, tl.tensor) else not value


def _choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """A value that a tensor chooses is no constant, so it does not take the type of a block."""
    value = if_true() if condition else if_false()
    return compat.tensor_if_number(value) if isinstance(condition, tl.tensor) else value


#: A rewritten kernel calls these by name.
GLOBALS: dict[str, Callable[..., Any]] = {
    "symmem_join": _join,
    "symmem_not": _negate,
    "symmem_choose": _choose,
}


class Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return _call_in_place_of(node, "symmem_join", [is_and, *map(trees.deferred, node.values)])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        arguments = [node.test, trees.deferred(node.body), trees.deferred(node.orelse)]
        return _call_in_place_of(node, "symmem_choose", arguments)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return _call_in_place_of(node, "symmem_not", [node.operand]) if is_not else node


def _call_in_place_of(node: ast.expr, name: str, arguments: list[ast.expr]) -> ast.AST:
    return ast.copy_location(trees.call(name, *arguments), node)
