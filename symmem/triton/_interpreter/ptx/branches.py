"""``if`` and ``while`` on a per-thread scalar.

Python takes one branch, but a GPU's threads may take both. So each statement is rewritten to ask a
*fork*, which runs one branch after the other, each with its threads active. Afterwards a variable
has, in each thread, the value that the thread gave it.
"""

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from .. import bases, compat
from ..regions import invalid
from . import threads, uneven
from .threads import Mask

Variables = Mapping[str, Any]


def _merged(takes_new: Mask, new: Any, old: Any) -> Any:
    if isinstance(new, tuple) and isinstance(old, tuple) and len(new) == len(old):
        pairs = zip(new, old, strict=True)
        return compat.tuple_like(new, [_merged(takes_new, *each) for each in pairs])
    if new is old or new is None:
        return old
    new, old = compat.tensor_if_number(new), compat.tensor_if_number(old)
    # Triton refuses to change a variable's type, so the old value cannot be in scope.
    if not isinstance(new, tl.tensor) or not isinstance(old, tl.tensor) or new.type != old.type:
        return new
    for each in (new, old):
        if isinstance(each.handle, threads.Unshared):
            return each
    if shape := compat.shape_of(new.type):
        if not threads.has_known_layout(shape):
            threads.refuse_layout("a branch", "assigns a block in only some threads", shape)
        takes_new = takes_new[: shape[0]]
    merged = compat.tensor_of(np.where(takes_new, *map(compat.array_of, (new, old))), new.type)
    if new.dtype in (tl.int64, tl.uint64):
        bases.attach(merged.handle, np.where(takes_new, bases.of(new.handle), bases.of(old.handle)))
    if uneven.is_among((new, old)):
        uneven.mark(merged)
    return merged


def _check_kept(value: Any, before: Any) -> None:
    """A block has one value for each element, which is that of the first thread to hold it."""
    if isinstance(value, tuple) and isinstance(before, tuple):
        for each in zip(value, before, strict=False):
            _check_kept(*each)
    elif value is not before and isinstance(value, tl.tensor) and isinstance(before, tl.tensor):
        shape = compat.shape_of(value.type)
        if not shape or not threads.has_known_layout(shape):
            return
        (assigning,) = (active := threads.active()).nonzero()
        if len(lost := assigning[~active[assigning % shape[0]]]):
            raise invalid(
                "a branch",
                f"assigns a block in thread {lost[0]} but not in thread {lost[0] % shape[0]}, "
                "which holds the same element. That cannot be interpreted; give it a new name",
            )


class Fork:
    """One run of an ``if`` or a ``while``. ``names`` are the variables that it may assign."""

    def __init__(self, *names: str) -> None:
        self.diverges = False
        self.takes_body = self.takes_else = False
        self._names = names
        self._outer: Mask | None = None
        #: The threads that have finished the statement, and their variables.
        self._finished: list[tuple[Mask, list[Any]]] = []

    def _values(self, variables: Variables) -> list[Any]:
        return [variables.get(name) for name in self._names]

    def _checked_values(self, variables: Variables) -> list[Any]:
        values = self._values(variables)
        _check_kept(tuple(values), tuple(self._before))
        return values

    def test(self, condition: Any) -> bool:
        """Says whether the active threads disagree. If so, ``leave_behind`` must follow."""
        if isinstance(condition, tl.condition):
            condition = condition.condition
        if not threads.is_per_thread(condition):
            self.takes_body = bool(condition)
            self.takes_else = not self.takes_body
            return False
        holds, active = compat.array_of(condition) != 0, threads.active()
        self._in_body, self._in_else = active & holds, active & ~holds
        self.takes_body, self.takes_else = bool(self._in_body.any()), bool(self._in_else.any())
        return self.takes_body and self.takes_else

    def leave_behind(self, variables: Variables) -> bool:
        """Goes on with the threads for which the condition holds."""
        if not self.diverges:
            self.diverges, self._outer = True, threads.only()
        self._before = self._values(variables)
        self._finished.append((self._in_else, self._before))
        threads.activate(self._in_body)
        return True

    def turn_to_else(self, variables: Variables) -> Sequence[Any]:
        """Returns the variables as they were before the body."""
        values = self._checked_values(variables)
        waiting, _ = self._finished.pop()
        self._finished.append((threads.active(), values))
        threads.activate(waiting)
        return self._before

    def join(self, variables: Variables) -> Sequence[Any]:
        values = self._checked_values(variables)
        for finished, theirs in self._finished:
            values = [_merged(finished, *each) for each in zip(theirs, values, strict=True)]
        threads.activate(self._outer)
        return values

    def before_jump(self) -> None:
        if self.diverges:
            raise invalid(
                "a return",
                "is in a branch that only some threads take, which cannot be interpreted; put "
                "the rest of the function in the other branch",
            )


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


#: What takes each statement's place. It opens no block, since Python nests only 20 of those.
_IF = """
if ({fork} := symmem_fork({quoted})).test(...): {fork}.leave_behind(symmem_locals())
if {fork}.takes_body: ...
if {fork}.diverges: [{names}] = {fork}.turn_to_else(symmem_locals())
if {fork}.takes_else: ...
if {fork}.diverges: [{names}] = {fork}.join(symmem_locals())
"""
_WHILE = """
({fork} := symmem_fork({quoted}))
while {fork}.leave_behind(symmem_locals()) if {fork}.test(...) else {fork}.takes_body: ...
if {fork}.diverges: [{names}] = {fork}.join(symmem_locals())
"""


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        #: The forks of the statements around the node that is being visited.
        self._open: list[str] = []

    def _filled(self, template: str, node: ast.If | ast.While) -> list[Any]:
        names, fork = sorted(set(_assigned(node))), f"symmem_fork_{next(self._numbers)}"
        self._open.append(fork)
        self.generic_visit(node)
        self._open.pop()
        text = template.format(fork=fork, names=", ".join(names), quoted=repr(names)[1:-1])
        statements = _parsed_at(node, text)
        for each in [each for statement in statements for each in ast.walk(statement)]:
            match each:
                case ast.Call(func=ast.Attribute(attr="test")):
                    each.args = [node.test]
        return statements

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        test, body, turn, orelse, join = self._filled(_IF, node)
        body.body, orelse.body = node.body, node.orelse
        return [test, body, turn, orelse, join] if node.orelse else [test, body, join]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        begin, loop, join = self._filled(_WHILE, node)
        loop.body, loop.orelse = node.body, node.orelse
        return [begin, loop, join]

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        checks = "\n".join(f"{fork}.before_jump()" for fork in self._open)
        return [*_parsed_at(node, checks), node]


def _parsed_at(place: ast.stmt, text: str) -> list[ast.stmt]:
    """Statements that tracebacks and sites take for the first line of ``place``."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
    return tree.body


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_fork": Fork, "symmem_locals": locals}


def rewrite(tree: ast.AST) -> None:
    _Rewriter().visit(tree)
