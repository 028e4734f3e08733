"""Tells from a ``while`` loop's source what one attempt of it passes on to the next."""

import ast
from collections.abc import Iterator

from . import polls, trees


def carried(loop: ast.While, function: ast.AST) -> set[str]:
    """The variables through which an attempt can change what a later one means."""
    return set(trees.names_in(ast.Store, loop)) - _fresh(loop) - _counters(loop, function)


def _fresh(loop: ast.While) -> set[str]:
    """Those that each attempt assigns before it uses them."""
    used = set() if trees.can_be_repeated(loop.test) else trees.variables_of(loop.test)
    fresh: set[str] = set()
    for each in loop.body:
        used |= _inputs(each)
        if isinstance(each, ast.Assign | ast.AnnAssign):
            fresh |= {*trees.names_in(ast.Store, each)} - used
    return fresh


def _inputs(statement: ast.AST) -> set[str]:
    updated = (each.target for each in ast.walk(statement) if isinstance(each, ast.AugAssign))
    return {*trees.names_in(ast.Load, statement), *trees.names_in(ast.Store, *updated)}


def _counters(loop: ast.While, function: ast.AST) -> set[str]:
    """Those that only count attempts, for a timeout or a back-off."""
    stored, deciding = set(trees.names_in(ast.Store, loop)), polls.deciding_variables(loop)
    # What only some attempts add to may count what they saw.
    irregular = set(trees.names_in(ast.Store, *filter(trees.blocks_of, loop.body)))
    counters = stored - (irregular - deciding).intersection(_used_after(loop, function))

    def is_arithmetic(node: ast.expr) -> bool:
        return trees.can_be_repeated(node) and trees.variables_of(node) & stored <= counters

    def others(node: ast.AST) -> Iterator[str]:
        """The variables that the node sets otherwise, or lets decide more than when to give up."""
        if updates := trees.assignments(node):
            for variable, value in updates:
                if not (is_arithmetic(value) and trees.variables_of(value) & stored):
                    yield from (variable, *others(value))
        elif isinstance(node, ast.Compare) and is_arithmetic(node):
            if isinstance(node.ops[0], ast.Eq | ast.NotEq):  # This is how a phase is tested.
                yield from trees.variables_of(node) & irregular & deciding
        elif isinstance(node, ast.Name):
            if node.id in deciding or isinstance(node.ctx, ast.Store):
                yield node.id
        elif not isinstance(node, ast.Expr):
            for each in ast.iter_child_nodes(node):
                yield from others(each)

    while not counters.isdisjoint(found := set(others(loop))):
        counters -= found
    return counters


def _used_after(loop: ast.While, function: ast.AST) -> Iterator[str]:
    for block in trees.all_blocks(function):
        for at, each in enumerate(block):
            if loop in ast.walk(each):
                yield from trees.names_in(ast.Load, *block[at + 1 :])


def first_attempt(loop: ast.While, before: list[ast.stmt]) -> int:
    """The index in ``before`` from which the code makes the loop's first attempt for it."""
    stored = set(trees.names_in(ast.Store, loop))
    tried, first = stored & polls.deciding_variables(loop), len(before)
    for at, each in reversed(list(enumerate(before))):
        targets = set(trees.names_in(ast.Store, each))
        if any(isinstance(node, ast.While | ast.Return) for node in ast.walk(each)):
            break
        if targets & tried and targets <= stored:
            first = at
        elif not trees.can_be_repeated(each) or _inputs(each) & tried:
            break
    return first


def idle_tests(loop: ast.While, variables: set[str]) -> Iterator[ast.expr]:
    """The inner tests whose arms use none of the ``variables``, as those that only sleep."""
    for branch in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
        nodes = [each for arm in branch.body + branch.orelse for each in ast.walk(arm)]
        if not any(
            isinstance(each, ast.Break | ast.Continue | ast.Return)
            or (isinstance(each, ast.Name) and each.id in variables)
            for each in nodes
        ):
            yield branch.test
