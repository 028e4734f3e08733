"""Tells from a ``while`` loop's source whether it only waits, and which of its tests are polls."""

import ast
from collections.abc import Iterator

from ..._runtime.observers import COMPARISONS
from . import polls, trees


def variant(loop: ast.While) -> set[str]:
    """The variables that the loop stores, but for those that get the same value in every turn."""
    stored = trees.names_in(ast.Store, loop)
    for each in loop.body:
        match each:
            case ast.Assign([ast.Name(variable)], value) if trees.can_be_repeated(value):
                if trees.variables_of(value).isdisjoint(stored):
                    stored.remove(variable)
    return set(stored)


def ways_out(loop: ast.While) -> Iterator[tuple[ast.expr, bool]]:
    """The inner tests that can end the loop, each with the outcome that does."""
    for branch in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
        if_true, if_false = (_ends(loop, arm) for arm in (branch.body, branch.orelse))
        if if_true != if_false:
            yield branch.test, if_true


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


def _ends(loop: ast.While, block: list[ast.stmt]) -> bool:
    """Whether the block makes the loop's condition false, or nothing else can change it."""
    constants = {}
    for each in block:
        match each:
            case ast.Assign([ast.Name(variable)], ast.Constant(int(value))):
                constants[variable] = value
    tested = trees.variables_of(loop.test)
    inside, in_all = (
        sum(each in tested for each in trees.names_in(ast.Store, *nodes))
        for nodes in (block, loop.body)
    )
    is_alone = 0 < inside == in_all and trees.can_be_repeated(loop.test)
    return is_alone or _is_false(loop.test, constants)


def _is_false(test: ast.expr, constants: dict[str, int]) -> bool:
    match test:
        case ast.BoolOp(ast.And(), parts):
            return any(_is_false(each, constants) for each in parts)
        case ast.BinOp(left, ast.BitAnd(), right):
            return _is_false(left, constants) or _is_false(right, constants)
        case ast.Call(args=[inner, *_]) if trees.name_called(test) == "condition":
            return _is_false(inner, constants)
        case ast.Name(name):
            return constants.get(name) == 0
        case ast.UnaryOp(ast.Not() | ast.Invert(), ast.Name(name)):
            return bool(constants.get(name))
        case ast.Compare(ast.Name(name), [kind], [ast.Constant(int(number))]) if (
            name in constants and type(kind) in trees.SYMBOLS
        ):
            return not COMPARISONS[trees.SYMBOLS[type(kind)]](constants[name], number)
    return False


def other_work(loop: ast.While) -> list[ast.AST] | None:
    """What the loop does besides polling. Gives ``None`` if it makes no poll, so is no wait."""
    work: list[ast.AST] = []
    steps: list[ast.AST] = [loop.test]
    deciding = polls.deciding_variables(loop)
    for part, target in _parts(loop.body):
        if not deciding.isdisjoint(trees.names_in(ast.Store, target)):
            steps.append(part)
        elif trees.blocks_of(target):
            work += filter(_is_a_plain_load, ast.walk(part))
        else:
            work.append(part)
    calls = (each for step in steps for each in ast.walk(step) if isinstance(each, ast.Call))
    is_a_wait = any(not trees.is_pure(each) and not _is_a_plain_load(each) for each in calls)
    return work if is_a_wait else None


def _parts(block: list[ast.stmt]) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each piece of code in the block, with the node that has the stores which depend on it."""
    for statement in block:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from zip(values, targets, strict=True)
            case ast.If(head) | ast.While(head) | ast.For(iter=head):
                yield head, statement
            case _ if not trees.blocks_of(statement):
                yield statement, statement
        for inner in trees.blocks_of(statement):
            yield from _parts(inner)


def _is_a_plain_load(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or trees.name_called(node) != "load":
        return False
    flags = (each.value for each in node.keywords if each.arg == "volatile")
    return all(isinstance(each, ast.Constant) and not each.value for each in flags)
