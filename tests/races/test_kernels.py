"""Interpreted Triton kernels: their accesses, their own ordering, and NVSHMEM's completion."""

import importlib

from tests.races.support import both_ways, lines_in, marked_lines, reports


def run(**options):
    """Each case's reports, with and without its race; and whether it needs `strict`."""

    def programs():
        module = importlib.import_module("tests.races.kernel_cases")
        cases = [*module.ANYWHERE, *module.STRICT, module.the_end_of_a_kernel_completes_no_put]
        return {
            (name, racy, case in module.ANYWHERE, frozenset(marked_lines(case))): program
            for case in cases
            for (name, racy), program in both_ways([case]).items()
        }

    return reports(programs, interpret=True, **options)


def test_by_the_gpus_rules():
    for (name, racy, _, lines), report in run(strict=True).items():
        assert (report is not None) == racy, f"{name}: {report}"
        if racy and lines:
            assert lines_in(report) == lines, f"{name}: {report}"
        if racy and name == "sync_all_completes_no_put":
            assert "(put, until it is complete)" in report
            assert "to mend it: barrier_all(), or quiet() and a signal, after" in report


def test_otherwise_a_put_is_complete_on_return():
    for (name, racy, anywhere, _), report in run().items():
        assert (report is not None) == (racy and anywhere), f"{name}: {report}"
