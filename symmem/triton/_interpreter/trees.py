"""Reads and builds the pieces of Python's syntax trees, for the rewrites of a kernel's source."""

import ast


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
