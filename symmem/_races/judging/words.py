"""What the strong writes to a word have released, and which of them a reader may rely on.

A wait for ``>= 1`` may happen to see 2, and a flag that is always set to 1 may happen to have been
set again. Neither is order that the program has earned. So a reader acquires only from the
*earliest* write that could have satisfied it: no earlier than the last that it knew of already.
"""

import array
import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..._runtime.observers import COMPARISONS, EITHER_WAY, Condition
from ..events import Buffer, Label
from .clocks import NOTHING, Agent, Clock, Stamp, all_cover, merged
from .timelines import Reach, ScFence, scope_between

#: A reader that may need an older value than these makes the check fail.
_VALUES_REMEMBERED = 8192
#: A reader that needs no particular value, and is further behind, relies on the oldest.
_VALUES_SEARCHED = 1024


class StrongAccess(NamedTuple):
    agent: Agent
    scope: int
    #: The remaining fields are for reports. ``owner`` is the rank that has the word.
    label: Label
    effect: int
    owner: int
    reach: Reach

    def with_reach(self, reach: Reach) -> "StrongAccess":
        return StrongAccess(*self[:-1], reach)

    def meets(self, other: "StrongAccess") -> bool:
        """Whether the scope of each includes the other's actor."""
        needed = scope_between(self.agent.rank, other.agent.rank)
        return min(self.scope, other.scope) >= needed or self.agent is other.agent


class ReleaseSequence(NamedTuple):
    """A release sequence: a write, and the updates that have followed it."""

    #: What it releases to every actor, and what to the actors of each writer's rank.
    to_all: Clock
    to_rank: dict[int, Clock]
    #: Whether ``to_rank`` may have anything that ``to_all`` lacks.
    is_uneven: bool
    #: All that came before its writes. A reader comes after that on this word, even if relaxed.
    past: Clock
    last: StrongAccess | None
    #: For reports, one of each kind of its writes that did not release everything to all.
    narrow: dict[Hashable, StrongAccess]

    def then(self, update: "ReleaseSequence") -> "ReleaseSequence":
        """Continues this with the sequence of one write, unless their scopes keep them apart."""
        assert update.last
        if self.last is None or not self.last.meets(update.last):
            return update
        rank, to_all = update.last.agent.rank, merged(self.to_all, update.to_all)
        releases_all = self.past is self.to_all and update.past is update.to_all
        return ReleaseSequence(
            to_all,
            self.to_rank | {rank: merged(self.to_rank.get(rank, NOTHING), update.to_rank[rank])},
            self.is_uneven or update.is_uneven,
            to_all if releases_all else merged(self.past, update.past),
            update.last,
            self.narrow | update.narrow if update.narrow else self.narrow,
        )


_NO_WRITES = ReleaseSequence(NOTHING, {}, False, NOTHING, None, {})


class Value(NamedTuple):
    bits: int
    sequence: ReleaseSequence
    #: When each actor first wrote this value, or relied on it.
    witnesses: dict[Agent, int]

    def is_known_to(self, clock: Clock) -> bool:
        return any(map(clock.covers, self.witnesses.items()))


class TooFarBehind(Exception):
    """A reader may have been satisfied by a value that is no longer remembered."""


class WordHistory:
    __slots__ = ("dropped", "fenced_readers", "values")

    def __init__(self, bits: int) -> None:
        self.values = [Value(bits, _NO_WRITES, {})]
        #: The bits of the values between the first and the second, if there were too many.
        self.dropped: array.array[int] | None = None
        #: The ``fence.sc`` that came before each program's read of the latest value.
        self.fenced_readers: dict[Agent, ScFence] = {}

    def earliest(
        self, reader: Agent, clock: Clock, satisfies: Callable[[int], bool] | None
    ) -> Value:
        """If ``satisfies`` is ``None``, any value does."""
        earliest, oldest = self.values[-1], self.values[0]
        for value in reversed(self.values if satisfies else self.values[-_VALUES_SEARCHED:]):
            if not satisfies or satisfies(value.bits):
                earliest = value
            if value is not oldest and (reader in value.witnesses or value.is_known_to(clock)):
                return earliest
        if not satisfies:
            return oldest
        # If all the values that are forgotten would do, it does not matter which the reader knows.
        answers = set(map(satisfies, self.dropped or ()))
        if True in answers and (False in answers or earliest is not oldest):
            raise TooFarBehind(f"was more than {_VALUES_REMEMBERED} writes behind on its word")
        return earliest

    def write(self, bits: int, stamp: Stamp, sequence: ReleaseSequence) -> None:
        self.values.append(Value(bits, sequence, {stamp[0]: stamp[1]}))
        if len(self.values) > _VALUES_REMEMBERED + 1:
            self.dropped = self.dropped or array.array("Q")
            self.dropped.append(self.values.pop(1).bits)
        self.fenced_readers.clear()


def test_of(condition: Condition, size: int, seen: int) -> Callable[[int], bool]:
    """Returns a function that says whether a word's bits would do for a read that saw ``seen``."""
    symbol, number, signed = condition
    compare = COMPARISONS[symbol.removesuffix(EITHER_WAY)]
    mask, sign = (1 << 8 * size) - 1, 1 << 8 * size - 1 if signed else 0
    wanted = not symbol.endswith(EITHER_WAY) or compare((seen & mask ^ sign) - sign, number)
    return lambda bits: bool(compare((bits & mask ^ sign) - sign, number) == wanted)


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
                        word.dropped = None
                        break
                readers = word.fenced_readers
                for reader in [each for each in readers if all_cover(horizon, readers[each].stamp)]:
                    del readers[reader]
                past = values[-1].sequence.past.stamps()
                if (
                    len(values) == 1
                    and not readers
                    and all(all_cover(horizon, each) for each in past)
                ):
                    del words[offset]
                else:
                    left += len(values)
            if not words:
                del self._words[name]
        return left
