"""Tells ``symmem emulate`` whether this process has ever allocated symmetric memory."""

from _symmem_launch.files import Tally

from .._base import _C
from .._runtime.context import Service, context


class Allocations(Service):
    def __init__(self) -> None:
        self._tallies: list[Tally] = []
        self._watch: _C.diagnostics.Watch | None = None

    def watch_for(self, tallies: list[Tally]) -> None:
        self._tallies, self._watch = tallies, _C.diagnostics.Watch(0)

    def report(self) -> None:
        """This is called wherever the process may be about to end."""
        if self._watch and self._watch.summary().peak_active:
            self._watch.close()
            self._watch = None
            for tally in self._tallies:
                tally.note_allocation()

    def at_exit(self) -> None:
        self.report()

    def hand_over(self) -> None:
        if self._watch:
            context.service(Allocations).watch_for(self._tallies)
