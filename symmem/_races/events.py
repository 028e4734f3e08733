"""What a rank tells the judge. It is all plain data, so that ``marshal`` can carry it.

An event is a tuple: the name of a method of ``judging.replay.Replay``, the time, the program of a
kernel that acts or else ``None``, and that method's further arguments. Ranks are in the world.
"""

from collections.abc import Hashable
from typing import Any, TypeAlias

from .regions import Region

Event: TypeAlias = tuple[Any, ...]
Program: TypeAlias = Hashable

#: One rank's counterpart: its owner and its id there, which name it, then the site of the logging
#: rank's own counterpart, and the offset of the signal pad.
Buffer: TypeAlias = tuple[int, int, str, int]
#: This id in a Buffer stands for all of a rank's ordinary memory, where only atomics are logged.
ORDINARY = 0

#: The kind of an access is a combination of these.
READ, WRITE, ATOMIC = 0, 1, 2
Touch: TypeAlias = tuple[int, Buffer, list[Region]]

#: An operation's name, the user's line, and how long its accesses last: one of the next four.
Label: TypeAlias = tuple[str, str, str]
AT_ONCE, UNTIL_WAITED, UNTIL_QUIET = "", "until it is waited for", "until it is complete"
WHILE_EXPORTED = "for as long as that export lives"

#: The effect of an atomic operation is a combination of these. One that ``REPLACES`` does not
#: pass on what the word's earlier writers released. In a kernel, one that ``LOADS`` acquires at the
#: kernel's end if not at once, and one that ``STORES`` releases at least what preceded the launch.
LOADS, STORES, ACQUIRES, RELEASES, REPLACES = 1, 2, 4, 8, 16
#: A word's offset, and its bits before and after.
Change: TypeAlias = tuple[int, int, int]
#: What a wait asked for: a comparison such as ">=", a number, and whether the word is signed.
Condition: TypeAlias = tuple[str, int, bool]
#: Which process's ticket lock an atomic operation went through, and its place in that one's order.
Ticket: TypeAlias = tuple[int, int]

#: The event at the start of a nested check, and at the end of any. The judge itself handles it. Its
#: arguments say whether it is a start, whether the rank waits for a reply, and the user's line.
BOUNDARY = "boundary"
#: The reply to a check that found no race, but may have missed one. The session goes on after it.
UNJUDGED = "unjudged"
#: The name of an exception's class and its message. Both are empty if all is well.
Reply: TypeAlias = tuple[str, str]
