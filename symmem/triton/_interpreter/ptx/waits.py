"""Finds what a snippet's reads need to see, as ``needs`` does for a kernel's own.

It knows a snippet that is one read, and a read that only a ``setp`` uses, for a branch back to it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from ...._runtime.observers import ANY_VALUE, Condition
from .. import needs
from .datatypes import INTEGERS, TYPES, DataType
from .lanes import Chosen, Lanes, Reader, Step, reader
from .syntax import Address, Operand, Register, Statement, Vector

Need = Callable[[Lanes, Chosen], Condition | None]

_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SYMBOLS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_WITHOUT_RESULT = ("st", "red", "nanosleep", "bar", "barrier")


def _slots_in(operands: Sequence[Operand | None]) -> Iterator[int]:
    for each in operands:
        if isinstance(each, Register):
            yield each.slot
        elif isinstance(each, Vector):
            yield from _slots_in(each.items)
        elif isinstance(each, Address):
            yield from _slots_in([each.base])


def _type_of(statement: Statement) -> DataType | None:
    return next((TYPES[each] for each in statement.modifiers if each in INTEGERS), None)


def _of_the_result(width: int, lanes: Lanes, chosen: Chosen) -> Condition | None:
    condition, wanted = needs.thread.of_snippet
    return condition if wanted == width and condition is not ANY_VALUE else None


def _of_a_loop(
    symbol: str, number: Reader, kind: DataType, is_result: bool, lanes: Lanes, chosen: Chosen
) -> Condition | None:
    numbers = set(kind.values(number(lanes, chosen)).tolist())
    if len(numbers) > 1 or (is_result and needs.thread.of_snippet[0] is not ANY_VALUE):
        return None
    return symbol, numbers.pop(), kind.is_signed


def find(statements: Sequence[Statement], operands: Sequence[int]) -> dict[int, Need]:
    """Maps the indices of reads to their needs. No statement may have been decoded yet."""
    found: dict[int, Need] = {}
    slots = [slot for each in statements for slot in _slots_in([*each.operands, each.guard])]
    for at, read in enumerate(statements):
        if read.opcode not in ("ld", "atom") or not (kind := _type_of(read)):
            continue
        match read.operands:
            case [Register(slot), *_] if len(statements) == 1 and slot == 0:
                found[at] = functools.partial(_of_the_result, kind.width)
            case [Register(slot), *_] if slots.count(slot) == 2:
                if need := _in_a_loop(statements, at, slot, kind.width, slots, operands):
                    found[at] = need
    return found


def _in_a_loop(
    statements: Sequence[Statement],
    at: int,
    slot: int,
    width: int,
    slots: list[int],
    operands: Sequence[int],
) -> Need | None:
    rest = [each for each in statements[at + 1 :] if each.opcode != "nanosleep"]
    if len(rest) < 2 or (rest[0].opcode, rest[1].opcode) != ("setp", "bra") or rest[0].guard:
        return None
    (test, branch, *_), kind = rest, _type_of(rest[0])
    symbol = next((_SYMBOLS[each] for each in test.modifiers if each in _SYMBOLS), None)
    if not symbol or not kind or kind.width != width or branch.target() > at:
        return None
    match [*test.operands, branch.guard]:
        case [Register(holds), Register(seen), number, Register(guard, is_negated)] if (
            seen == slot and holds == guard and holds not in operands and number is not None
        ):
            if slots.count(holds) != 2 * sum(_is_tested(each, holds) for each in statements):
                return None
            symbol = symbol if is_negated else needs.OPPOSITES[symbol]
            read = reader(test, number, kind)
            return functools.partial(_of_a_loop, symbol, read, kind, slot in operands)
    return None


def _is_tested(statement: Statement, predicate: int) -> bool:
    """Whether the statement is a branch on that predicate."""
    return statement.opcode == "bra" and predicate in _slots_in([statement.guard])


def is_one_wait(statements: Sequence[Statement]) -> bool:
    """Whether all its reads are in one loop, whose passes leave each other only their count."""
    jumps = {at: each.target() for at, each in enumerate(statements) if each.opcode == "bra"}
    backward = [range(to, at + 1) for at, to in jumps.items() if to <= at]
    if len(backward) != 1 or any(to in backward[0][1:] for to in jumps.values()):
        return False
    (loop,) = backward
    if any(each.opcode in ("ld", "atom") for at, each in enumerate(statements) if at not in loop):
        return False
    body = statements[loop.start : loop.stop]
    used: set[int] = set()
    fresh: set[int] = set()
    for each in body:
        used |= _inputs(each) - fresh
        results = _results(each) - fresh
        if results and (each.guard or (results & used and not _counts_passes(each, body))):
            return False
        fresh |= results
    return True


def _results(statement: Statement) -> set[int]:
    return set(_slots_in(statement.operands[: statement.opcode not in _WITHOUT_RESULT]))


def _inputs(statement: Statement) -> set[int]:
    sources = statement.operands[statement.opcode not in _WITHOUT_RESULT :]
    return set(_slots_in([*sources, statement.guard]))


def _counts_passes(update: Statement, body: Sequence[Statement]) -> bool:
    """Whether it steps a register that the loop only sleeps by, or compares with a fixed bound."""
    own, varying = _results(update), {slot for each in body for slot in _results(each)}
    users = [each for each in body if each is not update and own & _inputs(each)]
    return (
        update.opcode in ("add", "sub", "shl")
        and all(each.opcode in ("setp", "nanosleep") for each in users)
        and all(_inputs(each) & varying == own for each in (update, *users))
    )


def with_need(step: Step, need: Need) -> Step:
    def needing(lanes: Lanes, chosen: Chosen) -> None:
        with needs.setting("condition", need(lanes, chosen)):
            step(lanes, chosen)

    return needing
