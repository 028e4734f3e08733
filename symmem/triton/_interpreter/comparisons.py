"""Follows each comparison in a kernel's source back to the reads that only it uses.

Each such read is wrapped in code that works out its need, from the functions in ``needs``.
"""

import ast
import builtins
import copy

from . import loops, trees
from .definitions import Definitions

#: What a comparison's symbol becomes if its sides are swapped.
_SWAPPED = str.maketrans("<>", "><")
#: The variable in which a rewritten function keeps what its caller needs of its result.
_RESULT = "symmem_result"


def _is_pythons(function: ast.expr) -> bool:
    """Other rewrites look for Python's builtins, so they must stay as they are."""
    return isinstance(function, ast.Name) and hasattr(builtins, function.id)


def _operands(call: ast.Call, variables: set[str]) -> list[ast.expr]:
    """The arguments, after the value whose method is called."""
    arguments = [*call.args, *(each.value for each in call.keywords if each.arg == "dtype")]
    if isinstance(call.func, ast.Attribute) and variables & {*trees.names_in(ast.Load, call.func)}:
        return [call.func.value, *arguments]
    return arguments


class _Marker:
    """Follows an expression back to the reads that only it uses."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._marked: set[ast.expr] = set()
        #: The variables that may differ between the turns of the loop that is being marked.
        self._moving: set[str] = set()

    def mark_condition(self, loop: ast.While) -> None:
        need = _need_of(loop, self._definitions.variables)
        self._moving = loops.variant(loop)
        for test in loops.idle_tests(loop, self._definitions.variables):
            self._definitions.disregard(test)
        for test, outcome in loops.ways_out(loop):
            self._mark_compared(test, need, "==" if outcome else "!=", ast.Constant(0))
        self.mark(loop.test, need)
        self._moving = set()

    def mark(self, node: ast.expr, need: ast.expr) -> None:
        """``need`` is code that gives the node's need. A node keeps the first that it gets."""
        if node in self._marked:
            return
        self._marked.add(node)
        match node:
            case ast.Compare(left, [test], [right]) if type(test) in trees.SYMBOLS:
                symbol = trees.SYMBOLS[type(test)]
                left_as_written = copy.deepcopy(left)
                self._mark_compared(left, need, symbol, right)
                self._mark_compared(right, need, symbol.translate(_SWAPPED), left_as_written)
            case ast.UnaryOp(ast.Not(), operand):
                self._mark_compared(operand, need, "==", ast.Constant(0))
            case ast.UnaryOp(ast.Invert(), operand):
                negated = trees.call("symmem_compared", need, ast.Constant("=="), ast.Constant(0))
                self.mark(operand, trees.call("symmem_of_a_boolean", negated))
            case ast.BoolOp(values=parts):
                for part in parts:
                    self.mark(part, need)
            case ast.IfExp(test, ast.Constant(0 | 1 as one), ast.Constant(0 | 1 as other)) if (
                one != other
            ):
                self._mark_compared(test, need, "!=" if one else "==", ast.Constant(0))
            case ast.IfExp(body=body, orelse=orelse):
                for part in (body, orelse):
                    self.mark(part, need)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
                for part in (left, right):
                    self.mark(part, trees.call("symmem_of_a_boolean", need))
            case ast.Name():
                for value in self._definitions.only_for(node, trees.variables_of(need)):
                    self.mark(value, need)
            case ast.Call(function) if (name := trees.name_called(node)) and not _is_pythons(
                function
            ):
                self._mark_call(node, name, need)

    def _mark_call(self, call: ast.Call, name: str, need: ast.expr) -> None:
        match _operands(call, self._definitions.variables):
            case [value, dtype] if name in trees.CASTS and trees.can_be_repeated(dtype):
                self.mark(value, trees.call("symmem_before_cast", need, dtype))
            case [block, *_] if name in trees.EXTREMES:
                self.mark(block, trees.call("symmem_of_an_extreme", need))
            case [test, *_] if name == "condition":
                self.mark(test, need)
            case _:
                # A read whose address or bound moves on is not tried again.
                if self._moving & (trees.variables_of(call) | trees.variables_of(need)):
                    need = trees.call("symmem_either_way", need)
                arguments = call.func, ast.Constant(name), trees.deferred(copy.deepcopy(need))
                call.func = trees.call("symmem_needing", *arguments)

    def _mark_compared(self, seen: ast.expr, need: ast.expr, symbol: str, number: ast.expr) -> None:
        if trees.can_be_repeated(number):
            self.mark(seen, trees.call("symmem_compared", need, ast.Constant(symbol), number))


def _need_of(loop: ast.While, variables: set[str]) -> ast.expr:
    """A loop only waits, unless its other work uses memory."""
    if (work := loops.other_work(loop)) is None:
        return _need_of_a_branch()
    called = {trees.name_called(node) for each in work for node in ast.walk(each)}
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
