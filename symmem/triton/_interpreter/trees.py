"""Reads and builds the pieces of Python's syntax trees, for the rewrites of a kernel's source."""

import ast
from collections.abc import Iterator

SYMBOLS: dict[type, str] = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
CASTS, EXTREMES = ("to", "cast"), ("min", "max")
_PURE = {"num_programs", "program_id", "n_pes", "my_pe", "cdiv", "minimum", "maximum", "where"}
_PURE |= {*CASTS, *EXTREMES, "pointer_type", "condition"}


def call(name: str, *arguments: ast.expr) -> ast.Call:
    """A call of the global function with that name."""
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def deferred(node: ast.expr) -> ast.expr:
    """A function of no arguments that evaluates the node."""
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def names_in(use: type[ast.expr_context], *nodes: ast.AST) -> list[str]:
    """The variables that the nodes load, or store, once for each time that they do."""
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, use)]


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """The node's body and its ``else``, where it has them."""
    blocks = (getattr(node, name, None) for name in ("body", "orelse"))
    return [each for each in blocks if isinstance(each, list) and each]


def all_blocks(tree: ast.AST) -> list[list[ast.stmt]]:
    """Each block in the tree, before those inside it."""
    return [block for node in ast.walk(tree) for block in blocks_of(node)]


def variables_of(node: ast.AST) -> set[str]:
    """Those that are needed to evaluate the node. A deferred one need not have a value yet."""
    if isinstance(node, ast.Name):
        return {node.id}
    children = () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    return {name for each in children for name in variables_of(each)}


def assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Each plain variable that the statement gives a value of its own, with that value."""
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return list(_paired(target, value))
        case ast.AugAssign(ast.Name(variable), operator, value):
            return [(variable, ast.BinOp(ast.Name(variable, ast.Load()), operator, value))]
    return []


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Name(variable), _:
            yield variable, value
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            for each in zip(targets, values, strict=True):
                yield from _paired(*each)


def name_called(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return ""


def is_pure(node: ast.AST) -> bool:
    """Whether it calls a function that is known to use no memory."""
    return name_called(node) in _PURE


def can_be_repeated(node: ast.AST) -> bool:
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Call | ast.NamedExpr))
    return all(map(is_pure, parts))
