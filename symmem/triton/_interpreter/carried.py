"""Tells from a ``while`` loop's source what one attempt of it passes on to the next."""

import ast
from collections.abc import Iterator

from . import loops, polls, trees


def variables(loop: ast.While) -> tuple[set[str], bool]:
    """Those through which an attempt can change what a later one means, and whether the loop's
    condition depends on what its body has read.
    """
    others = set(trees.names_in(ast.Store, loop)) - _counters(loop)
    return others - _fresh(loop), not others.isdisjoint(trees.variables_of(loop.test))


def _fresh(loop: ast.While) -> set[str]:
    """Those that each attempt assigns before it uses them."""
    used: set[str] = set()
    fresh: set[str] = set()
    for each in loop.body:
        used |= _inputs(each)
        if isinstance(each, ast.Assign | ast.AnnAssign):
            fresh |= {*trees.names_in(ast.Store, each)} - used
    return fresh


def _inputs(statement: ast.AST) -> set[str]:
    updated = (each.target for each in ast.walk(statement) if isinstance(each, ast.AugAssign))
    return {*trees.names_in(ast.Load, statement), *trees.names_in(ast.Store, *updated)}


def _counters(loop: ast.While) -> set[str]:
    """Those that depend only on the number of attempts, as a timeout or a back-off does."""
    stored, deciding = set(trees.names_in(ast.Store, loop)), polls.deciding_variables(loop)
    counters, ways_out = stored.copy(), dict(loops.ways_out(loop))

    def is_arithmetic(node: ast.expr) -> bool:
        return trees.can_be_repeated(node) and trees.variables_of(node) & stored <= counters

    def in_some_attempts(node: ast.AST) -> list[ast.AST]:
        """The parts that may run in one failed attempt and not in another, by what they saw."""
        if node is loop or (isinstance(node, ast.If) and is_arithmetic(node.test)):
            return []
        if isinstance(node, ast.If) and node.test in ways_out:
            return [*(node.body if ways_out[node.test] else node.orelse)]
        return [node] if trees.blocks_of(node) else []

    def others(node: ast.AST) -> Iterator[str]:
        """The variables that the node sets otherwise, or lets decide more than when to give up."""
        match node:
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign() if trees.assignments(node):
                for variable, value in trees.assignments(node):
                    if variable not in counters or not is_arithmetic(value):
                        yield from (variable, *others(value))
            case ast.Compare() if is_arithmetic(node):
                pass
            case ast.Expr():
                pass
            case ast.Name(variable, use) if variable in deciding or isinstance(use, ast.Store):
                yield variable
            case _:
                yield from trees.names_in(ast.Store, *in_some_attempts(node))
                for each in ast.iter_child_nodes(node):
                    yield from others(each)

    while not counters.isdisjoint(found := set(others(loop))):
        counters -= found
    return counters


def first_attempt(loop: ast.While, kept: set[str], before: list[ast.stmt]) -> int:
    """The index in ``before`` from which the code makes the loop's first attempt for it.

    ``kept`` are the loop's ``variables``.
    """
    stored = set(trees.names_in(ast.Store, loop))
    tried, first = stored & polls.deciding_variables(loop), len(before)
    for at, each in reversed(list(enumerate(before))):
        targets = set(trees.names_in(ast.Store, each))
        if any(isinstance(node, ast.While | ast.Return) for node in ast.walk(each)):
            break
        if targets & kept:
            if not trees.can_be_repeated(each):
                break  # Later attempts use what this reads.
            kept = kept | _inputs(each)
        if targets & tried and targets <= stored:
            first = at
        elif _inputs(each) & tried:
            break
    return first
