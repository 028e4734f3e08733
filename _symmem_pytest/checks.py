"""Reads what the markers and options ask of one test, and turns findings into its failure."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TypeVar

import pytest

import symmem
from _symmem_launch.files import CheckOptions
from symmem._base.units import parse_bytes
from symmem._leaks.watching import Track, Watcher, tracks_all
from symmem.testing import _supervised
from symmem.testing._checks import FINDINGS, Checks, describe

T = TypeVar("T")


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


def options_of(item: pytest.Item) -> CheckOptions:
    option = item.config.option
    usual: Track = option.symmem_track
    leaks = usual if option.symmem_check_leaks else None
    if marker := _closest(item, "symmem_no_leaks", "symmem_allow_leaks"):
        allowed = marker.name == "symmem_allow_leaks"
        leaks = None if allowed else read_marker(marker, lambda track=usual: _no_leaks(track))
    races = option.symmem_check_races
    if marker := _closest(item, "symmem_no_races", "symmem_allow_races"):
        read_marker(marker, lambda: None)  # Neither takes an argument.
        races = marker.name == "symmem_no_races"
    marker = item.get_closest_marker("symmem_limit")
    limit, counts_all = read_marker(marker, _limit) if marker else (None, False)
    ignored = tuple(option.symmem_ignore_races)
    return CheckOptions(leaks, limit, counts_all, races, ignored, option.symmem_stacks)


def orders_for(item: pytest.Item) -> CheckOptions:
    """The checks for the ranks that the test starts, which may be forks of this process."""
    _supervised.attach()
    with contextlib.suppress(pytest.fail.Exception):  # A bad marker fails the test as it starts.
        if not item.get_closest_marker("symmem_ranks"):  # Those ranks make their own checks.
            return options_of(item)
    return CheckOptions()


class ItemChecks(Checks):
    """One test's checks in the process that runs its body."""

    def __init__(self, options: CheckOptions) -> None:
        super().__init__(options)
        self._symmetric = Watcher(ordinary=False, capacity=1)
        self._open.callback(self._symmetric.close)

    def is_idle(self) -> bool:
        """Whether there are checks, and this process has held no memory that they track."""
        options = self._options
        has_ordinary = options.leaks == "all" or options.limit_counts_all
        return options.can_fail and not (has_ordinary or self._symmetric.summary().peak_active)

    def after_body(self) -> None:
        with _failing():
            super().after_body()

    def finish(self, forget_arguments: Callable[[], None]) -> None:
        with _failing():
            super().finish(forget_arguments)


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except FINDINGS as error:
        raise pytest.fail.Exception(describe(error), pytrace=False) from None
