"""How `make test-gpu` divides tests/gpu, and goes on after a job that hangs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.conftest import FIRST_PART, matches
from tests.support import ROOT
from tests.support.ranks import eventually, torchrun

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
    files = {path.name for path in (ROOT / "tests/gpu").glob("test_*.py")}
    # Linking Triton kernels is too slow for the first part, whose selftest has one.
    assert files - {Path(test.partition("::")[0]).name for test in tests} == {"test_kernels.py"}


def test_a_job_that_runs_out_of_time_shows_its_output_and_leaves_no_rank(tmp_path, monkeypatch):
    """A rank that was left would keep its GPU from the tests that follow."""
    noted, communicate = tmp_path / "pid", subprocess.Popen.communicate
    hangs = f"echo the last words; echo $$ > {noted}; exec sleep 60"

    def until_the_rank_hangs(process, *arguments, timeout=None):
        if timeout:
            eventually(lambda: noted.exists() and noted.read_text(), timeout)
        return communicate(process, *arguments, timeout=timeout and 0.01)

    monkeypatch.setattr(subprocess.Popen, "communicate", until_the_rank_hangs)
    with pytest.raises(AssertionError, match=r"(?s)did not finish within 180 s.*the last words"):
        torchrun(1, "--no-python", "sh", "-c", hangs)
    assert not Path("/proc", noted.read_text().strip()).exists()
