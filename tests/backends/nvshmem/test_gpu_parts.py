"""How `make test-gpu` divides tests/gpu."""

import subprocess
import sys

import pytest

from tests.gpu.conftest import FIRST_PART, matches
from tests.support import ROOT

# The tests are collected as if there were a GPU, and each is skipped.
SKIPPING_ALL = """
import sys, pytest
from symmem._base import cuda

class Skipping:
    def pytest_runtest_setup(self):
        pytest.skip("planted")

cuda.problem = lambda: None
sys.exit(pytest.main(["tests/gpu", "-v", "--gpu-part=first"], [Skipping()]))
"""


def test_each_line_of_the_first_part_names_tests_and_a_part_that_only_skips_fails():
    done = subprocess.run(
        [sys.executable, "-c", SKIPPING_ALL], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, done.stdout + done.stderr
    tests = [line.partition(" SKIPPED")[0] for line in done.stdout.splitlines() if "::" in line]
    assert [each for each in FIRST_PART if not any(matches(test, each) for test in tests)] == []
    assert matches(tests[0], FIRST_PART[0])
    assert len(tests) <= 30
