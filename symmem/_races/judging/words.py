"""What the strong writes to a word have released, and which of them a reader may rely on.

A wait for ``>= 1`` may happen to see 2, and a flag that is always set to 1 may happen to have been
set again. Neither is order that the program has earned. So a reader acquires only from the
*earliest* write that could have satisfied it: no earlier than the last that it knew of already.
"""

import collections
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..events import ALL_RANKS, ONE_RANK, Buffer, Condition, Label
from .clocks import NOTHING, Agent, Clock, Stamp, all_cover, merged
from .timelines import Reach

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


def scope_between(rank: int, other: int) -> int:
    """The narrowest scope that includes two different actors of these ranks."""
    return ONE_RANK if rank == other else ALL_RANKS


class StrongAccess(NamedTuple):
    agent: Agent
    scope: int
    #: The remaining fields are for reports. ``owner`` is the rank that has the word.
    label: Label
    effect: int
    owner: int
    reach: Reach

    def meets(self, other: "StrongAccess") -> bool:
        """Whether the scope of each includes the other's actor."""
        needed = scope_between(self.agent.rank, other.agent.rank)
        return min(self.scope, other.scope) >= needed or self.agent is other.agent


class Sequence(NamedTuple):
    """A release sequence: a write, and the updates that have followed it."""

    #: What it releases to every actor, and what to the actors of each writer's rank.
    to_all: Clock
    to_rank: dict[int, Clock]
    #: All that came before its writes. A reader comes after that on this word, even if relaxed.
    past: Clock
    last: StrongAccess | None
    #: For reports, one of each kind of its writes that did not release everything to all.
    narrow: dict[Hashable, StrongAccess]

    def then(self, update: "Sequence") -> "Sequence":
        """Continues this with the sequence of one write, unless their scopes keep them apart."""
        assert update.last
        if self.last is None or not self.last.meets(update.last):
            return update
        rank, to_all = update.last.agent.rank, merged(self.to_all, update.to_all)
        releases_all = self.past is self.to_all and update.past is update.to_all
        return Sequence(
            to_all,
            self.to_rank | {rank: merged(self.to_rank.get(rank, NOTHING), update.to_rank[rank])},
            to_all if releases_all else merged(self.past, update.past),
            update.last,
            self.narrow | update.narrow if update.narrow else self.narrow,
        )


_NO_WRITES = Sequence(NOTHING, {}, NOTHING, None, {})


class Value(NamedTuple):
    bits: int
    sequence: Sequence
    #: When each actor first wrote this value, or relied on it.
    witnesses: dict[Agent, int]

    def is_known_to(self, clock: Clock) -> bool:
        return any(map(clock.covers, self.witnesses.items()))


class WordHistory:
    __slots__ = ("values",)

    def __init__(self, bits: int) -> None:
        self.values = [Value(bits, _NO_WRITES, {})]

    def earliest(self, reader: Agent, clock: Clock, satisfies: Callable[[int], bool]) -> Value:
        earliest, oldest = self.values[-1], self.values[0]
        for value in reversed(self.values):
            if satisfies(value.bits):
                earliest = value
            if value is oldest or reader in value.witnesses or value.is_known_to(clock):
                break
        return earliest

    def write(self, bits: int, stamp: Stamp, sequence: Sequence) -> None:
        self.values.append(Value(bits, sequence, {stamp[0]: stamp[1]}))
        del self.values[:-_VALUES_REMEMBERED]


def test_of(condition: Condition, size: int) -> Callable[[int], bool]:
    """Returns a function that tests the bits of a word of ``size`` bytes for the condition."""
    symbol, number, signed = condition
    compare, sign = _COMPARISONS[symbol], 1 << 8 * size - 1 if signed else 0
    mask = (1 << 8 * size) - 1
    return lambda bits: bool(compare((bits & mask ^ sign) - sign, number))


class WordHistories:
    def __init__(self) -> None:
        self._words: collections.defaultdict[tuple[int, int], dict[int, WordHistory]]
        self._words = collections.defaultdict(dict)

    def at(self, buffer: Buffer, offset: int, size: int, bits: int) -> WordHistory:
        """``bits`` are what the word holds now. If unexpected, a plain store ended its history."""
        words = self._words[buffer[:2]]
        word = words.get(offset)
        if word is None or (word.values[-1].bits ^ bits) % (1 << 8 * size):
            word = words[offset] = WordHistory(bits)
        return word

    def forget(self, horizon: list[Clock]) -> int:
        """Drops what none of these clocks can learn from, and returns how many values are left."""
        left = 0
        for name, words in list(self._words.items()):
            for offset, word in list(words.items()):
                values = word.values
                for at in reversed(range(1, len(values))):
                    if all(map(values[at].is_known_to, horizon)):
                        del values[:at]
                        break
                past = values[-1].sequence.past.stamps()
                if len(values) == 1 and all(all_cover(horizon, each) for each in past):
                    del words[offset]
                else:
                    left += len(values)
            if not words:
                del self._words[name]
        return left
