"""Interpreted Triton kernels: their accesses, their own ordering, and NVSHMEM's completion."""

import importlib
import inspect
import os
import re
import time

import torch

import symmem
from symmem.testing import run_ranks
from tests.races.support import World, both_ways, lines_in, marked_lines, report_of, reports

FORM = re.compile(r'form == "(.*?)"')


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


def test_a_poll_does_not_take_a_peers_store_for_its_own_write():
    """The delays would put the store between the poll's two looks at the word."""

    def programs():
        forms = importlib.import_module("tests.races.idioms").FORMS
        launch = importlib.import_module("symmem.triton._interpreter.launch")
        usual = launch.RunningKernel.perform

        def perform(self, operation, pointers, mask, run):
            def late(real):
                time.sleep(0.05 if operation.stores else 0.03)
                return run(real)

            usual(self, operation, pointers, mask, late)

        launch.RunningKernel.perform = perform
        return dict.fromkeys(range(3), forms["a_writer_reads_the_word_that_is_polled", ()][0])

    assert reports(programs, interpret=True) == dict.fromkeys(range(3))


def test_litmus_tests_get_the_advice_that_fits():
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        forms = importlib.import_module("tests.races.idioms").FORMS
        importlib.import_module("tests.races.waits")
        if hasattr(importlib.import_module("triton.language"), "atomic_poll"):
            importlib.import_module("tests.races.atomic_flags")
        return [(name, report_of(run, World()), advice) for name, (run, advice) in forms.items()]

    wrong = [
        f"{name}: {report}\nshould advise {advice}"
        for name, report, advice in run_ranks(main, 3, timeout=120)[0]
        if set(re.findall("to mend it: (.*)", report or "")) != advice
    ]
    assert not wrong, "\n\n".join(wrong)


def test_a_wait_in_any_form_follows_only_what_it_needs_and_any_number_of_flags_orders():
    forms = ("helper", "and", "not", "ptx", "loop in ptx", "cast", "method", "imported")
    forms += ("branch", "a helper compares", "a helper negates", "a variable compares")
    forms += ("read before a branch", "read in each branch", "constants", "sets a variable")
    forms += (
        "an arm goes on",
        "where",
        "counts programs",
        "no bound yet",
        "widened and signed again",
    )
    forms += ("other casts", "widened", "bound on the left", "least of bounds", "tuple", "extremes")
    always_right = ("looks", "recursion", "the bound changes", "the bound changes in a tuple")
    signals = [("relaxed", 0), ("release", 1), (None, 0), ("ptx", 0), ("floats", 0)]

    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        idioms = importlib.import_module("tests.races.idioms")

        def races(kernel, *arguments):
            t, flags = (symmem.zeros(512, dtype=torch.int64) for _ in range(2))
            return report_of(kernel, t, flags, *arguments) is not None

        arrivals = importlib.import_module("tests.races.waits").arrivals_in_any_form[(3,)]
        return (
            {form: [races(arrivals, n, form) for n in (1, 2)] for form in forms + always_right},
            [races(idioms.many_flags[(2,)], *each) for each in signals],
        )

    waits, flags = run_ranks(main, 1)[0]
    assert waits == {form: [form in forms, False] for form in forms + always_right}
    assert flags == [True, False, False, False, False]


def test_a_failed_attempt_counts_only_if_the_loop_remembers_it():
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        attempts = importlib.import_module("tests.races.attempts")

        def races(wait, form):
            t, flags = (symmem.zeros(4, dtype=torch.int64) for _ in range(2))
            flags[:2] = 1
            return report_of(attempts.a_stale_flag[(3,)], t, flags, wait, form) is not None

        return [
            {form: races(wait, form) for form in FORM.findall(inspect.getsource(wait.fn))}
            for wait in (attempts.too_trusting, attempts.careful)
        ]

    too_trusting, careful = run_ranks(main, 1)[0]
    assert too_trusting
    assert [form for form, races in too_trusting.items() if not races] == []
    assert careful
    assert [form for form, races in careful.items() if races] == []
