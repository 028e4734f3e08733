"""Follows each comparison in a kernel's source back to the reads that only it uses.

Each such read is wrapped in code that works out its need, from the functions in ``needs``.
"""

import ast
import builtins
import copy
from collections.abc import Iterator

from . import polls, trees
from .definitions import Definitions

#: Each comparison's symbol, and the one with its sides swapped.
_COMPARISONS: dict[type, tuple[str, str]] = {
    ast.Eq: ("==", "=="),
    ast.NotEq: ("!=", "!="),
    ast.Lt: ("<", ">"),
    ast.LtE: ("<=", ">="),
    ast.Gt: (">", "<"),
    ast.GtE: (">=", "<="),
}
_CASTS, _EXTREMES = ("to", "cast"), ("min", "max")
_PURE = {"num_programs", "program_id", "n_pes", "my_pe", "cdiv", "minimum", "maximum", "where"}
_PURE |= {*_CASTS, *_EXTREMES, "pointer_type"}
#: The variable in which a rewritten function keeps what its caller needs of its result.
_RESULT = "symmem_result"


def _name_called(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return ""


def _is_pythons(function: ast.expr) -> bool:
    """Other rewrites look for Python's builtins, so they must stay as they are."""
    return isinstance(function, ast.Name) and hasattr(builtins, function.id)


def _operands(call: ast.Call, variables: set[str]) -> list[ast.expr]:
    """The arguments, after the value whose method is called."""
    arguments = [*call.args, *(each.value for each in call.keywords if each.arg == "dtype")]
    if isinstance(call.func, ast.Attribute) and variables & {*trees.names_in(ast.Load, call.func)}:
        return [call.func.value, *arguments]
    return arguments


def _variables_of(node: ast.AST) -> set[str]:
    """Those that are needed to evaluate the node. A deferred one need not have a value yet."""
    if isinstance(node, ast.Name):
        return {node.id}
    children = () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    return {name for each in children for name in _variables_of(each)}


def _can_be_repeated(node: ast.expr) -> bool:
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Call | ast.NamedExpr))
    return all(_name_called(each) in _PURE for each in parts)


def _variant(loop: ast.While) -> set[str]:
    """The variables that the loop stores, but for those that get the same value in every turn."""
    stored = trees.names_in(ast.Store, loop)
    for each in loop.body:
        match each:
            case ast.Assign([ast.Name(variable)], value) if _can_be_repeated(value):
                if _variables_of(value).isdisjoint(stored):
                    stored.remove(variable)
    return set(stored)


def _is_the_way_out(block: list[ast.stmt], loop: ast.While) -> bool:
    """Whether nothing but the block can change the loop's condition."""
    tested = _variables_of(loop.test)
    inside, in_all = (
        sum(each in tested for each in trees.names_in(ast.Store, *nodes))
        for nodes in (block, loop.body)
    )
    return 0 < inside == in_all and _can_be_repeated(loop.test)


class _Marker:
    """Follows an expression back to the reads that only it uses."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._marked: set[ast.expr] = set()
        #: The variables that may differ between the turns of the loop that is being marked.
        self._moving: set[str] = set()

    def mark_condition(self, loop: ast.While) -> None:
        need = _need_of(loop, self._definitions.variables)
        self._moving = _variant(loop)
        # A test that bars the loop's only way out is a poll, as if it were the loop's own.
        for branch in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
            if _is_the_way_out(branch.body, loop):
                self._mark_compared(branch.test, need, "==", ast.Constant(0))
            elif _is_the_way_out(branch.orelse, loop):
                self.mark(branch.test, need)
        self.mark(loop.test, need)
        self._moving = set()

    def mark(self, node: ast.expr, need: ast.expr) -> None:
        """``need`` is code that gives the node's need. A node keeps the first that it gets."""
        if node in self._marked:
            return
        self._marked.add(node)
        match node:
            case ast.Compare(left, [test], [right]) if type(test) in _COMPARISONS:
                symbol, swapped = _COMPARISONS[type(test)]
                left_as_written = copy.deepcopy(left)
                self._mark_compared(left, need, symbol, right)
                self._mark_compared(right, need, swapped, left_as_written)
            case ast.UnaryOp(ast.Not(), operand):
                self._mark_compared(operand, need, "==", ast.Constant(0))
            case ast.UnaryOp(ast.Invert(), operand):
                negated = trees.call("symmem_compared", need, ast.Constant("=="), ast.Constant(0))
                self.mark(operand, trees.call("symmem_of_a_boolean", negated))
            case ast.BoolOp(values=parts):
                for part in parts:
                    self.mark(part, need)
            case ast.IfExp(body=body, orelse=orelse):
                for part in (body, orelse):
                    self.mark(part, need)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
                for part in (left, right):
                    self.mark(part, trees.call("symmem_of_a_boolean", need))
            case ast.Name():
                for value in self._definitions.only_for(node, _variables_of(need)):
                    self.mark(value, need)
            case ast.Call(function) if (name := _name_called(node)) and not _is_pythons(function):
                self._mark_call(node, name, need)

    def _mark_call(self, call: ast.Call, name: str, need: ast.expr) -> None:
        match _operands(call, self._definitions.variables):
            case [value, dtype] if name in _CASTS and _can_be_repeated(dtype):
                self.mark(value, trees.call("symmem_before_cast", need, dtype))
            case [block, *_] if name in _EXTREMES:
                self.mark(block, trees.call("symmem_of_an_extreme", need))
            case [test, *_] if name == "condition":
                self.mark(test, need)
            case _:
                # A read whose address or bound moves on is not tried again.
                if self._moving & (_variables_of(call) | _variables_of(need)):
                    need = trees.call("symmem_either_way", need)
                arguments = call.func, ast.Constant(name), trees.deferred(copy.deepcopy(need))
                call.func = trees.call("symmem_needing", *arguments)

    def _mark_compared(self, seen: ast.expr, need: ast.expr, symbol: str, number: ast.expr) -> None:
        if _can_be_repeated(number):
            self.mark(seen, trees.call("symmem_compared", need, ast.Constant(symbol), number))


def _is_a_plain_load(node: ast.AST) -> bool:
    match node:
        case ast.Call(keywords=keywords) if _name_called(node) == "load":
            return all(each.arg != "volatile" for each in keywords)
    return False


def _other_work(block: list[ast.stmt], deciding: set[str]) -> Iterator[ast.AST]:
    """The parts of a loop's body that are no poll, and no step from a poll to its condition."""
    for statement in block:
        if deciding.isdisjoint(trees.names_in(ast.Store, statement)):
            yield statement
            continue
        yield from filter(_is_a_plain_load, ast.walk(statement))
        for inner in trees.blocks_of(statement):
            yield from _other_work(inner, deciding)
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=False):
                    if deciding.isdisjoint(trees.names_in(ast.Store, target)):
                        yield value


def _need_of(loop: ast.While, variables: set[str]) -> ast.expr:
    """A loop only waits, unless its other work uses memory."""
    work = list(_other_work(loop.body, polls.deciding_variables(loop)))
    called = {_name_called(node) for each in work for node in ast.walk(each)}
    if any(name.startswith(("load", "store", "atomic_")) for name in called):
        return _need_of_a_branch()
    used = sorted(variables.intersection(trees.names_in(ast.Load, *work)))
    values = (trees.deferred(ast.Name(each, ast.Load())) for each in used)
    return trees.call("symmem_of_a_loop", *values)


def _need_of_a_branch() -> ast.expr:
    return ast.Name("symmem_of_a_branch", ast.Load())


def rewrite(tree: ast.AST) -> None:
    nodes = list(ast.walk(tree))
    function = next(each for each in nodes if isinstance(each, ast.FunctionDef))
    marker = _Marker(definitions := Definitions(function))
    for value in definitions.unused():
        marker.mark(value, trees.call("symmem_need"))
    for node in nodes:
        match node:
            case ast.While():
                marker.mark_condition(node)
            case ast.If(test) | ast.IfExp(test):
                marker.mark(test, _need_of_a_branch())
            case ast.Expr(value):
                marker.mark(value, trees.call("symmem_need"))
            case ast.Return(ast.expr() as result):
                marker.mark(result, ast.Name(_RESULT, ast.Load()))
    for node in nodes:
        if isinstance(node, ast.Compare):
            marker.mark(node, ast.Constant(None))
    need = trees.call("symmem_of_result", ast.Constant(function.name))
    taking = ast.Expr(ast.NamedExpr(ast.Name(_RESULT, ast.Store()), need))
    function.body.insert(0, ast.copy_location(taking, function))
