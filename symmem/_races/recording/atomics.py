"""Logs atomic operations and waits, with their place in the order of all on the same memory.

Values alone would not tell that order: a lock's word goes from 0 to 1 for every rank. So each
operation takes the ticket lock of the process that owns the memory, and notes its ticket.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

from ..._base import _C
from ..events import ACQUIRES, ORDINARY, RELEASES, REPLACES, STORES, Condition, Program
from .recorder import Recorder

UPDATE = STORES | ACQUIRES | RELEASES
#: A signal returns nothing, so it acquires nothing.
SIGNAL_ADD = STORES | RELEASES
SIGNAL_SET = SIGNAL_ADD | REPLACES


def bits_at(address: int, size: int) -> int:
    return int.from_bytes(ctypes.string_at(address, size), "little")


@contextlib.contextmanager
def logged(
    recorder: Recorder,
    name: str,
    words: Sequence[Sequence[int]],
    size: int,
    effect: int,
    condition: Condition | None = None,
    program: Program = None,
) -> Iterator[None]:
    """Logs the operation made inside. ``words`` has the ascending addresses in each allocation."""
    label, ordinary = recorder.label(name), (recorder.rank, ORDINARY, "", 0)
    # Locks are taken in the order of their owners, so that two ranks cannot deadlock.
    places = sorted((recorder.place_of(each[0]) or (ordinary, each[0]), each) for each in words)
    turns: dict[int, _C.races.TicketLockGuard] = {}
    entered, done = [], False
    try:
        for (buffer, offset), addresses in places:
            ticket = None
            if buffer is not ordinary:
                turn = turns.get(buffer[0]) or _C.races.TicketLockGuard(recorder.heap, addresses[0])
                if ticket := turn.take_ticket():
                    turns[buffer[0]] = turn
            olds = [(at, bits_at(at, size)) for at in addresses]
            entered.append((ticket, buffer, offset - addresses[0], olds))
        yield
        done = True
    finally:
        # A failed operation is logged too, or the judge would wait for its ticket.
        for ticket, buffer, shift, olds in entered:
            changes = [(at + shift, old, bits_at(at, size)) for at, old in olds if done]
            recorder.log("atomic", program, ticket, label, buffer, size, changes, effect, condition)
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
    """Logs a wait that has returned, as an atomic load that acquires."""
    with logged(recorder, name, [[word]], size, ACQUIRES, condition, program):
        pass
