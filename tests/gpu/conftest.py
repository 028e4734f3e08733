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
    # Ranks simulated on the streams of one process.
    # Faults that only a kernel can see.
    "test_gpu.py::TestOneCardMemory::test_a_barrier_that_a_rank_misses*2]",
    "test_gpu.py::TestOneCardCollectives::test_*calls_that_differ*",
    "test_gpu.py::TestOneCardCollectives::test_bad_splits",
    # torch's own API, DDP and NCCL.
    "test_bridge.py::test_handles_reach_peers",
    "test_bridge.py::test_torchs_all_reduce_kernels",
    "test_gpu.py::TestOneRank::test_calls_go_to_a_real_nccl",
    "test_gpu.py::TestOneCardCollectives::test_ddp*2]",
    "test_gpu.py::TestOneCardMemory::test_torchs_allocations_are_captured*2]",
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
