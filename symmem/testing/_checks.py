"""Runs the checks that options or markers ask for, around a test or a rank's work."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from _symmem_launch.files import CheckOptions

from .._base.errors import SymmemError
from .._base.units import format_bytes
from .._leaks.checks import LeakCheck, LeakError
from .._leaks.inventory import Inventory
from .._leaks.stacks import capture_stacks
from .._leaks.watching import Watcher
from .._runtime import accounting
from ._races import RaceError
from ._worlds import RaceChecks

# This many can say what was active at the peak of most tests. The peak itself is always exact.
_BUFFERS_REMEMBERED = 10_000


class LimitError(AssertionError):
    """More memory was held than ``symmem_limit`` allows."""


#: What the checks raise. A ``SymmemError`` says why one could not judge.
FINDINGS = (RaceError, LeakError, LimitError, SymmemError)


def describe(error: Exception) -> str:
    return str(error) if type(error) is LimitError else f"{type(error).__name__}: {error}"


class Checks:
    """One test's or one rank's checks, which are under way from their making until ``finish``."""

    def __init__(self, options: CheckOptions) -> None:
        self._test_failed = False
        self._races: RaceChecks | None = None
        #: The pair of sites of each race that was passed over.
        self.ignored: list[tuple[str, str]] = []
        self._options = options
        self._excused: set[int] = set()
        self._open = contextlib.ExitStack()
        if options.stacks:
            self._open.enter_context(capture_stacks())
        if options.limit:
            self._usage = Watcher(ordinary=options.limit_counts_all, capacity=_BUFFERS_REMEMBERED)
            self._open.callback(self._usage.close)
            self._baseline = self._usage.summary().peak_active
        self._leaks = LeakCheck(options.leaks) if options.leaks else None
        if self._leaks:
            self._leaks.open()

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """What is allocated inside is not the test's."""
        options = self._options
        inventory = Inventory(ordinary=options.leaks == "all" or options.limit_counts_all)
        try:
            yield
        finally:
            inventory.update()
            self._excused.update(inventory.new(persistent=True))
            inventory.close()

    def before_body(self) -> None:
        """The race check is collective, so it waits until the fixtures have made the world."""
        if self._options.races:
            self._races = RaceChecks(self._options.ignored_races)

    def after_body(self) -> None:
        """Checks races and the limit. This is called only if the test has not raised."""
        self._end_races(None)
        self._check_limit()

    def note_failure(self) -> None:
        self._test_failed = True
        self._end_races(AssertionError())

    def _end_races(self, error: BaseException | None) -> None:
        check, self._races = self._races, None
        if check:
            try:
                check.close(error)
            finally:
                self.ignored += check.ignored

    def _check_limit(self) -> None:
        if not self._options.limit:
            return
        summary = self._usage.summary()
        peak = summary.peak.step
        at_peak = [
            life
            for life in summary.lives()
            if life.born.step <= peak <= (life.released or summary.now).step
        ]
        excused = sum(life.nbytes for life in at_peak if life.id in self._excused)
        used, limit = summary.peak_active - self._baseline - excused, self._options.limit
        if used > limit:
            own = (accounting.record_of(life) for life in at_peak if life.id not in self._excused)
            raise LimitError(
                f"the limit is {format_bytes(limit)}, but the test held {format_bytes(used)} "
                f"({used - limit} bytes more). Active at its peak:\n{accounting.describe(own)}"
            )

    def has_suspects(self) -> bool:
        """Whether anything is active that would be a leak if it stayed."""
        return self._leaks is not None and self._leaks.has_suspects()

    def finish(self, forget_arguments: Callable[[], None]) -> None:
        with self._open:
            self._end_races(KeyboardInterrupt())  # Only an interrupt leaves it open till now.
            if not self._leaks:
                return
            if self._test_failed:  # Its traceback holds its variables.
                self._leaks.abandon()
                return
            self._leaks.excused |= self._excused
            if self._leaks.has_suspects():
                forget_arguments()
                _clear_frames_with_exception_info()
            self._leaks.close(None)


def _clear_frames_with_exception_info() -> None:
    """``with pytest.raises(...) as info`` ties the test's frame, and its tensors, into a cycle."""
    if (pytest := sys.modules.get("pytest")) is None:
        return
    for frame in [each for each in gc.get_objects() if type(each) is FrameType]:
        if any(type(each) is pytest.ExceptionInfo for each in gc.get_referents(frame)):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
