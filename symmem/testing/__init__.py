"""Checks that no symmetric memory is left, and a way to run a test on real ranks."""

from .._leaks.checks import (
    LeakError,
    assert_all_freed,
    assert_no_active_allocations,
    assert_no_leaks,
    expect_persistent,
)
from .._leaks.growth import assert_no_growth
from ._races import RaceError, assert_no_races
from ._ranks import RankError, run_ranks

__all__ = [
    "LeakError",
    "RaceError",
    "RankError",
    "assert_all_freed",
    "assert_no_active_allocations",
    "assert_no_growth",
    "assert_no_leaks",
    "assert_no_races",
    "expect_persistent",
    "run_ranks",
]
