"""Divides the tests into the parts of `make test-gpu`, and fails a part that ran nothing."""

from fnmatch import fnmatch

import pytest

#: What `make test-gpu-first` runs, in this order: patterns for the start of a test's id, after its
#: folder. All need only one card, and together they must take about 5 minutes.
FIRST_PART = [
    "test_gpu.py::TestOneRank::test_the_doctor_agrees",
    "test_programs.py::test_the_selftest_passes*one card",
    "test_programs.py::test_an_exit_without_finalize",
    "test_gpu.py::TestOneRank::test_an_idle_rank",
    "test_simulated_ranks.py::*::test_2_to_8_ranks",
    # torch's own API, DDP and NCCL.
    "test_bridge.py::test_handles_reach_peers",
    "test_bridge.py::test_torchs_all_reduce_kernels",
    "test_gpu.py::TestOneRank::test_calls_go_to_a_real_nccl",
    "test_gpu.py::TestOneCardCollectives::test_ddp*2]",
    "test_gpu.py::TestOneCardMemory::test_torchs_allocations_are_captured*2]",
    # Faults that only a kernel can see, one of each kind. A miss costs a whole timeout.
    "test_programs.py::test_a_fault_is_printed",
    "test_gpu.py::TestOneCardCollectives::test_a_work_that_timed_out",
    "test_gpu.py::TestOneCardCollectives::test_calls_that_differ",
    "test_gpu.py::TestOneCardCollectives::test_without_early_checks_calls_that_differ*size]",
    "test_gpu.py::TestOneCardCollectives::test_bad_splits*overflow]",
    "test_gpu.py::TestOneCardMemory::test_a_barrier_that_a_rank_misses*2]",
    "test_simulated_ranks.py::*::test_a_simulated_rank_that_stays_away",
]


def matches(test_id, pattern):
    return fnmatch(test_id, f"*/{pattern}*")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-part", choices=["first", "rest", "both"], help="fails unless a test of it has run"
    )


def pytest_collection_modifyitems(config, items):
    def place(item):
        return next((at for at, each in enumerate(FIRST_PART) if matches(item.nodeid, each)), None)

    if (part := config.getoption("--gpu-part", None)) in ("first", "rest"):
        first = sorted((item for item in items if place(item) is not None), key=place)
        rest = [item for item in items if place(item) is None]
        items[:], others = (first, rest) if part == "first" else (rest, first)
        config.hook.pytest_deselected(items=others)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    in_a_part = session.config.getoption("--gpu-part", None)
    if in_a_part and session.exitstatus == pytest.ExitCode.OK and not reporter.stats.get("passed"):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED  # All were skipped.
