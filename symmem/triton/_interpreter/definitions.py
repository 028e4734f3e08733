"""Reaching definitions: which of a function's assignments each use of a variable may see."""

import ast
from typing import TypeAlias

from . import trees

#: The values that may still be in their variables, with the variables stored since.
_Reaching: TypeAlias = dict[ast.expr, frozenset[str]]


def _joined(*paths: _Reaching) -> _Reaching:
    joined: _Reaching = {}
    for path in paths:
        for value, since in path.items():
            joined[value] = since.union(joined.get(value, ()))
    return joined


class Definitions:
    """It knows the assignments to plain variables, and may find too many uses for one."""

    def __init__(self, function: ast.FunctionDef) -> None:
        parameters = (each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg))
        #: The function's own, as opposed to its globals.
        self.variables = {*parameters, *trees.names_in(ast.Store, function)}
        self._holders: dict[ast.expr, str] = {}
        #: The uses of each value, with the variables that may be stored on the way to them.
        self._uses: dict[ast.expr, dict[ast.Name, frozenset[str]]] = {}
        #: For each open loop, what reaches its ``break`` and ``continue`` statements.
        self._jumps: list[_Reaching] = []
        self._block(function.body, {})

    def unused(self) -> list[ast.expr]:
        """The values that are assigned and never read."""
        return [each for each, uses in self._uses.items() if not uses]

    def disregard(self, node: ast.expr) -> None:
        """Forgets the node's uses of each value that has others."""
        names = set(ast.walk(node))
        for value, uses in self._uses.items():
            self._uses[value] = {k: v for k, v in uses.items() if k not in names} or uses

    def only_for(self, use: ast.Name, steady: set[str]) -> list[ast.expr]:
        """The values that only this use reads, and since which none of ``steady`` has changed."""
        return [
            each
            for each, uses in self._uses.items()
            if uses.keys() == {use} and steady.isdisjoint(uses[use])
        ]

    def _block(self, block: list[ast.stmt], reaching: _Reaching) -> _Reaching:
        for statement in block:
            reaching = self._statement(statement, reaching)
        return reaching

    def _statement(self, statement: ast.stmt, reaching: _Reaching) -> _Reaching:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return self._assignment(statement, target, self._evaluate(value, reaching))
            case ast.If(test, body, orelse):
                reaching = self._evaluate(test, reaching)
                return _joined(self._block(body, reaching), self._block(orelse, reaching))
            case ast.While(test):
                return self._loop(statement, test, reaching)
            case ast.For(target, values):
                return self._loop(statement, target, self._evaluate(values, reaching))
            case ast.With(items, body):
                for item in items:
                    reaching = self._evaluate(item, reaching)
                return self._block(body, reaching)
            case ast.Break() | ast.Continue():
                self._jumps[-1] = _joined(self._jumps[-1], reaching)
                return {}
            case ast.Return():
                self._evaluate(statement, reaching)
                return {}
        return self._evaluate(statement, reaching)

    def _assignment(self, statement: ast.stmt, target: ast.expr, reaching: _Reaching) -> _Reaching:
        stored, reaching = set(trees.names_in(ast.Store, target)), self._evaluate(target, reaching)
        for variable, part in trees.assignments(statement):
            reaching = {k: v for k, v in reaching.items() if self._holders[k] != variable}
            self._holders[part] = variable
            self._uses.setdefault(part, {})
            reaching[part] = frozenset(stored - {variable})
        return reaching

    def _loop(self, loop: ast.While | ast.For, head: ast.expr, reaching: _Reaching) -> _Reaching:
        before = None
        while reaching != before:
            before = reaching
            self._jumps.append({})
            entering = self._evaluate(head, reaching)
            reaching = _joined(entering, self._block(loop.body, entering), self._jumps.pop())
        return _joined(reaching, self._block(loop.orelse, reaching))

    def _evaluate(self, node: ast.AST, reaching: _Reaching) -> _Reaching:
        """Any other store leaves the assignments standing, and counts as coming before the uses."""
        if stored := trees.names_in(ast.Store, node):
            reaching = {each: since.union(stored) for each, since in reaching.items()}
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        for name in names:
            if isinstance(name.ctx, ast.Store) and not isinstance(node, ast.AugAssign):
                continue
            for value, since in reaching.items():
                if self._holders[value] == name.id:
                    self._uses[value][name] = since
        return reaching
