"""Leaves out the polls that find nothing new, so that a spin does not keep the judge busy."""

from collections.abc import Hashable
from typing import NamedTuple

from ..._runtime.observers import Attempt
from ..events import Change, has_changed


class _Place(NamedTuple):
    changes: list[Change]
    #: The attempt that polled it last, and the one under which the judge has that poll.
    attempt: Attempt | None
    logged_as: Attempt | None


class Polls:
    """Those of one program's current wait."""

    def __init__(self) -> None:
        self._wait: Hashable = None
        self._places: dict[Hashable, _Place] = {}
        #: The polls that would tell the judge nothing if they found the same again.
        self._known: set[Hashable] = set()

    def interrupt(self) -> None:
        """The program does something other than poll."""
        self._known.clear()
        if self._wait is None:  # Nothing else would ever drop these.
            self._places.clear()

    def is_new(
        self, place: Hashable, poll: Hashable, changes: list[Change], attempt: Attempt | None
    ) -> bool:
        """News in one place may change what the others' values mean, so they are all new again."""
        if (wait := attempt and attempt[0]) != self._wait:
            self._wait, self._places = wait, {}
            self._known.clear()
        last = self._places.get(place)
        if (last and last.changes != changes) or has_changed(changes):
            self._known.clear()
        is_new = (place, poll) not in self._known
        self._known.add((place, poll))
        # If an attempt's first poll of a place is left out, its second must not take that back.
        logged_as = last.logged_as if last and (last.attempt == attempt or not is_new) else attempt
        self._places[place] = _Place(changes, attempt, logged_as)
        return is_new

    def attempt_at(self, place: Hashable) -> Attempt | None:
        """The attempt under which to log the poll that has just been found new."""
        return self._places[place].logged_as
