"""A decoded snippet, and how its lanes go through it.

The lanes make passes over the statements together, each skipping those that are before its own
place. One that branches backward goes on in the next pass. So a lane that spins holds up no other,
as on a GPU since Volta.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...._base.errors import SymmemError
from .. import attempts, polls, spinning
from ..regions import here
from . import accesses, arithmetic, threads, waits
from .datatypes import PREDICATE, U32
from .lanes import OF_THE_THREAD, Chosen, Lanes, Reader, Step, reader
from .syntax import Name, Operand, Parser, Statement, Vector


def _nothing(lanes: Lanes, chosen: Chosen) -> None:
    pass


def _sleep(statement: Statement) -> Step:
    """PTX lets a sleep be as short as 0. A loop around it gives way by itself."""
    statement.require("u32")
    reader(statement, statement.expect(1)[0], U32)
    return _nothing


def _order_grids(statement: Statement) -> Step:
    """Kernels run one after another here, so the one before is always complete."""
    statement.require("wait", "launch_dependents")
    statement.expect(0)
    return _nothing


def _trap(statement: Statement) -> Step:
    def step(lanes: Lanes, chosen: Chosen) -> None:
        raise SymmemError(f"the inline PTX at {here()} ran trap, which ends the kernel")

    return step


def _barrier(statement: Statement) -> Step:
    """The step runs once no lane can go further. Other threads cannot join from elsewhere."""
    statement.take("cta")
    statement.take("aligned")
    statement.require("sync")
    operands = statement.expect(2 if len(statement.operands) > 1 else 1)
    _, *counts = (reader(statement, each, U32) for each in operands)

    def step(lanes: Lanes, chosen: Chosen) -> None:
        share = int(threads.active().sum()) * len(chosen) // lanes.count
        wanted = int(counts[0](lanes, chosen)[0]) if counts else threads.count()
        if share != wanted:
            raise statement.error(f"waits for {wanted} threads, but {share} reach it together")

    return step


_BARRIERS = ("bar", "barrier")
_DECODERS: dict[str, Callable[[Statement], Step]] = {
    **arithmetic.DECODERS,
    **accesses.DECODERS,
    **dict.fromkeys(_BARRIERS, _barrier),
    "nanosleep": _sleep,
    "griddepcontrol": _order_grids,
    "trap": _trap,
}


@dataclass(frozen=True)
class _Instruction:
    guard: Reader | None
    step: Step
    #: The index of the instruction at which the lanes that ran this one go on.
    next: int
    is_barrier: bool


def _decoded(index: int, statement: Statement, need: waits.Need | None) -> _Instruction:
    step: Step = _nothing
    following = index + 1
    if statement.opcode == "bra":
        statement.take("uni")
        following = statement.target()
    elif decode := _DECODERS.get(statement.opcode):
        step = waits.with_need(decode(statement), need) if need else decode(statement)
    else:
        raise statement.unsupported(statement.opcode)
    if statement.modifiers:
        raise statement.unsupported(f".{statement.modifiers[0]} there")
    guard = reader(statement, statement.guard, PREDICATE) if statement.guard else None
    return _Instruction(guard, step, following, statement.opcode in _BARRIERS)


def _names_the_thread(operand: Operand) -> bool:
    if isinstance(operand, Vector):
        return any(map(_names_the_thread, operand.items))
    return isinstance(operand, Name) and operand.text in OF_THE_THREAD


class Snippet:
    def __init__(self, text: str, operands: Sequence[int]) -> None:
        parser = Parser(text, operands)
        statements = parser.parse()
        self.slots = parser.slots
        self.reads_the_thread = any(_names_the_thread(o) for s in statements for o in s.operands)
        words = {word for each in statements for word in (each.opcode, *each.modifiers)}
        #: If so, it matters how many threads run it.
        self.has_atomics = not words.isdisjoint(("atom", "red"))
        self.writes = self.has_atomics or "st" in words
        needs = waits.find(statements, operands)
        self._is_one_wait = waits.is_one_wait(statements)
        self._instructions = [
            _decoded(at, each, needs.get(at)) for at, each in enumerate(statements)
        ]
        self._operands = operands
        #: The text of each loop, by the index of its first instruction.
        self._loops = {
            each.next: " ".join(inside.text for inside in statements[each.next : index + 1])
            for index, each in enumerate(self._instructions)
            if each.next <= index
        }

    def _wanted(self, lanes: Lanes, places: Chosen) -> str:
        """Words for the loop that the first unfinished lane is in."""
        lane = int(places.argmin())
        loop = self._loops[
            max((at for at in self._loops if at <= places[lane]), default=min(self._loops))
        ]
        numbers = dict.fromkeys(map(int, re.findall(r"(?<!\[)\$(\d+)", loop)))
        values = [f"${n} = {lanes.registers[self._operands[n], lane]}" for n in numbers]
        return f"in the loop `{loop}`" + (f" with {', '.join(values)}" if values else "")

    def run(self, lanes: Lanes) -> None:
        places, end = np.zeros(lanes.count, np.intp), len(self._instructions)
        with np.errstate(all="ignore"), contextlib.ExitStack() as loop:
            if self._loops:
                loop.enter_context(spinning.history().loop(lambda: self._wanted(lanes, places)))
                loop.enter_context(polls.polling())
                loop.enter_context(attempts.waiting(() if self._is_one_wait else None))
            while (first := int(places.min())) < end:
                if self._loops:
                    attempts.begin()
                if not self._pass(lanes, places, first):
                    self._leave_barrier(lanes, places)

    def _pass(self, lanes: Lanes, places: Chosen, first: int) -> bool:
        """Says whether any lane has moved. One that reaches a barrier stays there."""
        moved = False
        for index, instruction in enumerate(self._instructions[first:], first):
            (chosen,) = (places == index).nonzero()
            if len(chosen) and instruction.guard:
                holds = instruction.guard(lanes, chosen) != 0
                places[chosen[~holds]] = index + 1
                moved, chosen = moved or not holds.all(), chosen[holds]
            if len(chosen) and not instruction.is_barrier:
                instruction.step(lanes, chosen)
                places[chosen], moved = instruction.next, True
        return moved

    def _leave_barrier(self, lanes: Lanes, places: Chosen) -> None:
        (waiting,) = (places < len(self._instructions)).nonzero()
        self._instructions[places.min()].step(lanes, waiting)
        places[waiting] += 1
