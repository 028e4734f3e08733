"""Interpreted Triton kernels: their accesses, their own ordering, and NVSHMEM's completion."""

import importlib
import os
import re

from symmem.testing import run_ranks
from tests.races.support import World, both_ways, lines_in, marked_lines, report_of, reports


def test_each_case_with_its_race_and_without():
    def programs():
        return {
            (name, racy, frozenset(marked_lines(case))): program
            for case in importlib.import_module("tests.races.kernel_cases").CASES
            for (name, racy), program in both_ways([case]).items()
        }

    for (name, racy, lines), report in reports(programs, interpret=True).items():
        assert (report is not None) == racy, f"{name}: {report}"
        if racy and lines:
            assert lines_in(report) == lines, f"{name}: {report}"
        if racy and name == "sync_all_completes_no_put":
            assert "(put, until it is complete)" in report
            assert "to mend it: quiet() after the put at" in report


def test_litmus_tests_get_the_advice_that_fits():
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        forms = importlib.import_module("tests.races.litmus").FORMS
        return [(name, report_of(run, World()), advice) for name, (run, advice) in forms.items()]

    wrong = [
        f"{name}: {report}\nshould advise {advice}"
        for name, report, advice in run_ranks(main, 3, timeout=120)[0]
        if set(re.findall("to mend it: (.*)", report or "")) != advice
    ]
    assert not wrong, "\n\n".join(wrong)
