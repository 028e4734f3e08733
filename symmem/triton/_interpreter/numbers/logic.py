"""``and``, ``or`` and ``not``, which a GPU applies to each element of a comparison's result.

Python would ask for the truth of a whole block, and Triton's interpreter says that it is true.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl


def _join(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """As in Triton's compiler, only a constant keeps the later operands from being evaluated."""
    tensors = []
    for evaluate in operands:
        value = evaluate()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    join = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return functools.reduce(join, tensors) if tensors else value


def _negate(value: Any) -> Any:
    return ~value.to(tl.int1) if isinstance(value, tl.tensor) else not value


#: What a rewritten kernel calls.
GLOBALS: dict[str, Callable[..., Any]] = {"symmem_join": _join, "symmem_not": _negate}


class Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_parameters, each) for each in node.values]
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return _call_in_place_of(node, "symmem_join", [is_and, *operands])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return _call_in_place_of(node, "symmem_not", [node.operand]) if is_not else node


def _call_in_place_of(node: ast.expr, name: str, arguments: list[ast.expr]) -> ast.AST:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), arguments, []), node)
