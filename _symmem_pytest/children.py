"""Has the ranks that tests start checked, and fails the right test with what they find."""

import multiprocessing

import pytest

from _symmem_launch.files import CheckOptions, Report
from _symmem_launch.supervisor import Supervisor, describe

_OLDER = (
    "it was running before this test, without this test's checks; ask for them with the options, "
    "or start the ranks in the test"
)
_UNREACHED = (
    "not checked: no rank was reached. The test's work may have run in processes that were started "
    "before the tests were collected ({}); start those in a fixture"
)


class ChildRanks:
    def __init__(self) -> None:
        self._unreached = multiprocessing.active_children()
        #: Whether the latest test's body has had any rank under its checks.
        self.has_checked_ranks = False
        self._supervisor = Supervisor()
        self._test, self._checks = "", CheckOptions()
        self._has_passed = True
        self._failed_tests: set[str] = set()

    def close(self) -> None:
        self._supervisor.close()

    def begin(self, test: str, checks: CheckOptions | None) -> None:
        self._test, self._checks, self._has_passed = test, checks or CheckOptions(), True
        self._supervisor.order(self._checks, test)

    def note_failure(self, *, is_failure: bool) -> None:
        """The test has not passed. Unless that ``is_failure``, it has skipped or xfailed."""
        self._has_passed = False
        if is_failure:
            self._failed_tests.add(self._test)

    def after_body(self, ignored: set[tuple[str, str]]) -> None:
        """Reports on the test's ranks that have ended. It adds the ignored races to ``ignored``."""
        running = self._supervisor.running()
        reports = self._supervisor.take(lambda report: report.test == self._test)
        self.has_checked_ranks = bool(reports) or any(
            each.state == "running" or each.test == self._test for each in running
        )
        for report in running:
            if report.state == "running" and not report.checks.covers(self._checks):
                report.findings.append(("unchecked", _OLDER))
                reports.append(report)
        self._judge(reports, ignored)

    def refuse_unreached(self) -> None:
        """Fails the test if workers that are older than the supervisor could have done its work."""
        if names := [
            each.name for each in self._unreached if each in multiprocessing.active_children()
        ]:
            pytest.fail(_UNREACHED.format(", ".join(names)), pytrace=False)

    def after_teardown(self, ignored: set[tuple[str, str]], *, is_last: bool) -> None:
        """Reports on all ranks that have ended, such as those of a wider fixture."""
        self._supervisor.settle(lambda report: is_last or report.test == self._test)
        reports = self._supervisor.take(lambda _: True, last=is_last)
        for report in reports:
            # That a test's ranks were cut short is no news if the test has not passed.
            is_own = report.test == self._test
            if (is_own and not self._has_passed) or report.test in self._failed_tests:
                report.findings = [each for each in report.findings if each[0] != "unchecked"]
        self._judge(reports, ignored)

    def _judge(self, reports: list[Report], ignored: set[tuple[str, str]]) -> None:
        ignored.update(pair for report in reports for pair in report.ignored)
        if text := describe(reports, self._test):
            pytest.fail(f"the ranks failed symmem's checks\n\n{text}", pytrace=False)
