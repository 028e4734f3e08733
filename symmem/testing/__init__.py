"""Checks that no symmetric memory is left, and a way to run a test on real ranks."""

from ._growth import assert_no_growth
from ._leaks import (
    LeakError,
    assert_all_freed,
    assert_no_active_allocations,
    assert_no_leaks,
    expect_persistent,
)
from ._ranks import RankError, run_ranks

__all__ = [
    "LeakError",
    "RankError",
    "assert_all_freed",
    "assert_no_active_allocations",
    "assert_no_growth",
    "assert_no_leaks",
    "expect_persistent",
    "run_ranks",
]
