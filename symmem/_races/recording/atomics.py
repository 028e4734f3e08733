"""Logs atomic operations and waits, with their place in the order of all on the same memory.

Values alone would not tell that order: a lock's word goes from 0 to 1 for every rank. So each
operation takes the ticket lock of the process that owns the memory, and notes its ticket.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..._base import _C
from ..._runtime.observers import Attempt, Condition
from ..events import (
    ACQUIRES,
    ADDS,
    ALL_RANKS,
    LOADS,
    ORDINARY,
    POLLS,
    PUTS,
    RELEASES,
    REPLACES,
    STORES,
    Program,
)
from .polls import Polls
from .recorder import Recorder

UPDATE = LOADS | STORES | ACQUIRES | RELEASES
#: A signal returns nothing, so it acquires nothing. Only the host's signals release.
SIGNAL_ADD = STORES | RELEASES | ADDS
SIGNAL_SET = STORES | RELEASES | REPLACES
#: A put of more bytes than this is data. A poll may wait for it, but it orders nothing else.
_LONGEST_PUT_OF_FLAGS = 64
_WORDS: dict[int, Callable[[int], Any]] = {
    ctypes.sizeof(each): each.from_address
    for each in (ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64)
}


def bits_at(address: int, size: int) -> int:
    return _WORDS[size](address).value  # type: ignore[no-any-return]


@contextlib.contextmanager
def logged(
    recorder: Recorder,
    name: str,
    words: Sequence[Sequence[int]],
    size: int,
    effect: int,
    condition: Condition | None = None,
    program: Program = None,
    scope: int = ALL_RANKS,
    polls: Polls | None = None,
    attempt: Attempt | None = None,
) -> Iterator[None]:
    """Logs the operation made inside. ``words`` has the ascending addresses in each allocation."""
    label, ordinary = recorder.label(name), (recorder.rank, ORDINARY, "", 0)
    # Locks are taken in the order of their owners, so that two ranks cannot deadlock.
    places = sorted([(recorder.place_of(each[0]) or (ordinary, each[0]), each) for each in words])
    turns: dict[int, _C.races.TicketLockGuard] = {}
    entered = []
    try:
        for (buffer, offset), addresses in places:
            turn = turns.get(buffer[0]) if buffer is not ordinary else None
            if buffer is not ordinary and not turn:
                turn = _C.races.TicketLockGuard(recorder.heap, addresses[0])
                turns[buffer[0]] = turn
            olds = [(at, bits_at(at, size)) for at in addresses]
            entered.append((turn, buffer, offset - addresses[0], olds))
        yield
        for turn, buffer, shift, olds in entered:
            changes = [(at + shift, old, bits_at(at, size)) for at, old in olds]
            place, logged_as = (olds[0][0], len(olds)), attempt
            if polls:
                if not polls.is_new(place, (label, effect, condition), changes, attempt):
                    continue
                logged_as = polls.attempt_at(place)
            ticket = turn.take_ticket() if turn else None
            arguments = ticket, label, buffer, size, changes, effect, condition, scope, logged_as
            recorder.log("atomic", program, *arguments)
    finally:
        for turn in turns.values():
            turn.end()


def log_wait(
    recorder: Recorder,
    name: str,
    word: int,
    size: int,
    condition: Condition,
    program: Program = None,
) -> None:
    """Logs a wait that has returned, as a poll that acquires."""
    with logged(recorder, name, [[word]], size, LOADS | ACQUIRES | POLLS, condition, program):
        pass


@contextlib.contextmanager
def in_turn(recorder: Recorder, places: dict[int, int], program: Program) -> Iterator[None]:
    """Keeps polls away from the plain write made inside, which they would take for their own. The
    judge then plays it before those that see it. ``places`` has an address for each owner.
    """
    with contextlib.ExitStack() as held:
        turns = []
        for _, address in sorted(places.items()):
            turns.append(turn := _C.races.TicketLockGuard(recorder.heap, address))
            held.callback(turn.end)
        yield
        for ticket in filter(None, (turn.take_ticket() for turn in turns)):
            recorder.log("turn", program, ticket)


def putting(
    recorder: Recorder, name: str, dest: int, nbytes: int, effect: int, program: Program = None
) -> AbstractContextManager[None]:
    """Logs the put made inside as a write of flags, if it could be one."""
    if not 0 < nbytes <= _LONGEST_PUT_OF_FLAGS or (dest | nbytes) % 4:
        return in_turn(recorder, {0: dest}, program)
    words = [range(dest, dest + nbytes, 4)]
    return logged(recorder, name, words, 4, effect | STORES | REPLACES | PUTS, None, program)
