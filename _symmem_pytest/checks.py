"""Reads what the markers and options ask of one test, and checks it."""

import contextlib
import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

import pytest
import torch.distributed as dist

import symmem
from symmem._base.units import format_bytes, parse_bytes
from symmem._leaks.checks import LeakCheck, LeakError
from symmem._leaks.inventory import Inventory
from symmem._leaks.watching import Track, Watcher, tracks_all
from symmem._runtime import accounting
from symmem.testing._races import RaceCheck, RaceError

T = TypeVar("T")

# This many can say what was active at the peak of most tests. The peak itself is always exact.
_BUFFERS_REMEMBERED = 10_000


def read_marker(marker: pytest.Mark, reader: Callable[..., T]) -> T:
    """Calls ``reader`` with the marker's arguments. A mistake in them fails the test."""
    try:
        inspect.signature(reader).bind(*marker.args, **marker.kwargs)
        return reader(*marker.args, **marker.kwargs)
    except (TypeError, symmem.SymmemError) as error:
        raise pytest.fail.Exception(f"{marker.name}: {error}", pytrace=False) from None


def _closest(item: pytest.Item, *names: str) -> pytest.Mark | None:
    return next((marker for marker in item.iter_markers() if marker.name in names), None)


def _no_leaks(track: Track) -> Track:
    return "all" if tracks_all(track) else "symmetric"


def _limit(size: int | str, track: Track = "symmetric") -> tuple[int, bool]:
    return parse_bytes(size, "size"), tracks_all(track)


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    #: What the leak check tracks, if there is one.
    leaks: Track | None
    #: The limit in bytes, and whether ordinary tensors count.
    limit: tuple[int, bool] | None
    races: bool
    stacks: bool

    @staticmethod
    def of(item: pytest.Item) -> "CheckOptions":
        usual: Track = item.config.option.symmem_track
        leaks = usual if item.config.option.symmem_check_leaks else None
        if marker := _closest(item, "symmem_no_leaks", "symmem_allow_leaks"):
            allowed = marker.name == "symmem_allow_leaks"
            leaks = None if allowed else read_marker(marker, lambda track=usual: _no_leaks(track))
        races = item.config.option.symmem_check_races
        if marker := _closest(item, "symmem_no_races", "symmem_allow_races"):
            read_marker(marker, lambda: None)  # Neither takes an argument.
            races = marker.name == "symmem_no_races"
        limit = item.get_closest_marker("symmem_limit")
        stacks = item.config.option.symmem_stacks
        return CheckOptions(leaks, read_marker(limit, _limit) if limit else None, races, stacks)


class ItemChecks:
    """One test's checks, which are under way from their making until ``finish``."""

    def __init__(self, options: CheckOptions) -> None:
        self._test_failed = False
        self._races: RaceCheck | None = None
        self._options = options
        self._excused: set[int] = set()
        self._open = contextlib.ExitStack()
        if options.stacks:
            self._open.enter_context(symmem.capture_stacks())
        if options.limit:
            self._usage = Watcher(ordinary=options.limit[1], capacity=_BUFFERS_REMEMBERED)
            self._open.callback(self._usage.close)
            self._baseline = self._usage.summary().peak_active
        self._leaks = LeakCheck(options.leaks) if options.leaks else None
        if self._leaks:
            self._leaks.open()

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """What is allocated inside is not the test's."""
        limit = self._options.limit
        inventory = Inventory(ordinary=self._options.leaks == "all" or bool(limit and limit[1]))
        try:
            yield
        finally:
            inventory.update()
            self._excused.update(inventory.new(persistent=True))
            inventory.close()

    def before_body(self) -> None:
        """The race check is collective, so it waits until the fixtures have made the world."""
        is_fake = dist.is_initialized() and dist.get_backend() == "fake"  # It has no peers.
        if self._options.races and not is_fake:
            check = RaceCheck(implied=True)
            check.open()
            self._races = check

    def after_body(self) -> None:
        """Checks races and the limit. This is called only if the test has not raised."""
        try:
            self._end_races(None)
        except RaceError as error:
            raise pytest.fail.Exception(f"RaceError: {error}", pytrace=False) from None
        self._check_limit()

    def note_failure(self) -> None:
        self._test_failed = True
        self._end_races(pytest.fail.Exception())

    def _end_races(self, error: BaseException | None) -> None:
        check, self._races = self._races, None
        if check:
            check.close(error)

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
        used, limit = summary.peak_active - self._baseline - excused, self._options.limit[0]
        if used > limit:
            own = (accounting.record_of(life) for life in at_peak if life.id not in self._excused)
            pytest.fail(
                f"the limit is {format_bytes(limit)}, but the test held {format_bytes(used)} "
                f"({used - limit} bytes more). Active at its peak:\n{accounting.describe(own)}",
                pytrace=False,
            )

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
            try:
                self._leaks.close(None)
            except LeakError as error:
                raise pytest.fail.Exception(f"LeakError: {error}", pytrace=False) from None


def _clear_frames_with_exception_info() -> None:
    """``with pytest.raises(...) as info`` ties the test's frame, and its tensors, into a cycle."""
    for frame in [each for each in gc.get_objects() if type(each) is FrameType]:
        if any(type(each) is pytest.ExceptionInfo for each in gc.get_referents(frame)):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
