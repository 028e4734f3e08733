"""What the atomic writes to a word have released, and which of them a reader may rely on.

A wait for ``>= 1`` may happen to see 2, and a flag that is always set to 1 may happen to have been
set again. Neither is order that the program has earned. So a reader acquires only from the
*earliest* write that could have satisfied it: no earlier than the last that it knew of already.
"""

import collections
import operator
from collections.abc import Callable
from typing import NamedTuple

from ..events import Buffer, Condition
from .clocks import Clock, Stamp, all_cover, covers

#: A reader that is further behind acquires from the oldest that is left, which may hide a race.
_VALUES_REMEMBERED = 1024

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _Value(NamedTuple):
    bits: int
    #: The clock that was released by the write that gave the word this value.
    released: Clock
    #: The first write of each rank that left the word at this value.
    writes: dict[int, Stamp]

    def is_known_to(self, clock: Clock) -> bool:
        return any(covers(clock, stamp) for stamp in self.writes.values())


class WordHistory:
    __slots__ = ("values",)

    def __init__(self, bits: int) -> None:
        self.values = [_Value(bits, {}, {})]

    @property
    def released(self) -> Clock:
        return self.values[-1].released

    def released_to(self, reader: Clock, satisfies: Callable[[int], bool]) -> Clock:
        earliest = self.released
        for value in reversed(self.values):
            if satisfies(value.bits):
                earliest = value.released
            if value.is_known_to(reader):
                break
        return earliest

    def write(self, bits: int, stamp: Stamp, released: Clock) -> None:
        if bits != self.values[-1].bits:
            self.values.append(_Value(bits, released, {}))
            del self.values[:-_VALUES_REMEMBERED]
        self.values[-1].writes.setdefault(stamp[0].rank, stamp)


def test_of(condition: Condition, size: int) -> Callable[[int], bool]:
    """Returns a function that tests the bits of a word of ``size`` bytes for the condition."""
    symbol, number, signed = condition
    compare, sign = _COMPARISONS[symbol], 1 << 8 * size - 1 if signed else 0
    return lambda bits: bool(compare((bits ^ sign) - sign, number))


class WordHistories:
    def __init__(self) -> None:
        self._words: collections.defaultdict[tuple[int, int], dict[int, WordHistory]]
        self._words = collections.defaultdict(dict)

    def at(self, buffer: Buffer, offset: int, bits: int) -> WordHistory:
        """``bits`` are what the word holds now. If unexpected, a plain store ended its history."""
        words = self._words[buffer[:2]]
        word = words.get(offset)
        if word is None or word.values[-1].bits != bits:
            word = words[offset] = WordHistory(bits)
        return word

    def forget(self, horizon: list[Clock]) -> int:
        """Drops what none of these clocks can learn from, and returns how many values are left."""
        left = 0
        for name, words in list(self._words.items()):
            for offset, word in list(words.items()):
                values = word.values
                for at in reversed(range(len(values))):
                    if all(map(values[at].is_known_to, horizon)):
                        del values[:at]
                        break
                if len(values) == 1 and all(all_cover(horizon, s) for s in word.released.items()):
                    del words[offset]
                else:
                    left += len(values)
            if not words:
                del self._words[name]
        return left
