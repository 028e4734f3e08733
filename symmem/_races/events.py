"""What a rank tells the judge. It is all plain data, so that ``marshal`` can carry it.

An event is a tuple: the name of a method of ``judging.replay.Replay``, the time, the ``Actor``,
and that method's further arguments. Ranks are in the world.
"""

from collections.abc import Hashable
from typing import Any, TypeAlias

from .regions import Region

Event: TypeAlias = tuple[Any, ...]
#: A kernel's program: the number of its launch, and its index. ``None`` is code outside a kernel.
Program: TypeAlias = tuple[int, Hashable] | None
#: A program, the name of a stream, or ``None`` for the host.
Actor: TypeAlias = Program | str
#: The number of the thread that opened the check. Another's events stand between two that switch
#: to it and back.
FIRST_THREAD = 0

#: One rank's counterpart: its owner and its id there, which name it, then the site of the logging
#: rank's own counterpart, and the offset of the signal pad.
Buffer: TypeAlias = tuple[int, int, str, int]
#: This id in a Buffer stands for all of a rank's ordinary memory, where only atomics are logged.
ORDINARY = 0

#: The kind of an access is a combination of these.
READ, WRITE, ATOMIC = 0, 1, 2
#: These refine a kind. A ``SET`` can erase an ``ADD``, though both are atomic. A ``POLL`` may wait
#: for a plain write that is ``POLLABLE``, as a put or a kernel's store is.
SET, ADD, POLL, POLLABLE = 4, 8, 16, 32
Touch: TypeAlias = tuple[int, Buffer, list[Region]]

#: An operation's name, the user's line, and how long its accesses last: one of the next five.
Label: TypeAlias = tuple[str, str, str]
AT_ONCE, UNTIL_WAITED, UNTIL_QUIET = "", "until it is waited for", "until it is complete"
WHILE_EXPORTED = "for as long as that export lives"
FROM_FIRST_CALL = "from when any rank calls it"

#: The scope of an atomic or a fence: which actors it includes. Each includes those before it.
ONE_PROGRAM, ONE_RANK, ALL_RANKS = 0, 1, 2

#: The effect of an atomic operation, or of a fence, is a combination of these. One that
#: ``REPLACES`` does not pass on what the word's earlier writers released. One that ``ADDS``
#: combines its operand with whatever the word holds. One that ``POLLS`` is repeated until the word
#: is right. One that ``PUTS`` is a put of a flag, whose access has been logged already.
LOADS, STORES, ACQUIRES, RELEASES, REPLACES, ADDS, POLLS, PUTS = (1 << bit for bit in range(8))
#: These effects mark an operation whose result is dropped, and PTX's ``fence.sc``.
UNUSED, SEQUENTIAL = 1 << 8, 1 << 9
#: A word's offset, and its bits before and after.
Change: TypeAlias = tuple[int, int, int]
#: Which process's ticket lock an atomic operation went through, and its place in that one's order.
Ticket: TypeAlias = tuple[int, int]

#: The event at the start of a nested check, and at the end of any. The judge itself handles it. Its
#: arguments say whether it is a start, whether the rank waits for a reply, the user's line, and
#: the sites to ignore.
BOUNDARY = "boundary"
#: The reply to a check that found no race, but may have missed one. The session goes on after it.
UNJUDGED = "unjudged"
#: The name of an exception's class and its message. Both are empty if all is well. The pair of
#: sites of each race that was ignored follows.
Reply: TypeAlias = tuple[str, str, list[tuple[str, str]]]


def has_changed(changes: list[Change]) -> bool:
    return any(old != new for _, old, new in changes)
