"""The parent's side: it gives orders to the ranks under it, and gathers their reports."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from . import environment
from .files import VERDICT_SIGNAL, CheckOptions, Emulation, Orders, Report, read_report

#: How long ranks that were told to end, but were not waited for, get to do so.
_ENDING_SECONDS = 1.0
#: How long a rank that is asked for its verdict may search for the holders of its leaks.
_VERDICT_SECONDS = 60.0

_DIED = "it was killed or crashed before its checks ended"
_STILL_RUNNING = "it is still running; wait for it to end, or have it destroy its process group"


class Supervisor:
    """Every Python process that this one starts before ``close`` is under it."""

    def __init__(self, emulation: Emulation | None = None) -> None:
        self._emulation = emulation
        self.folder = Path(tempfile.mkdtemp(prefix="symmem-checks-"))
        self.order(CheckOptions())
        self._path_before = os.environ.get("PYTHONPATH")
        os.environ.update(environment.variables([*environment.folders(), self.folder], os.environ))
        environment.pass_on()

    def close(self) -> None:
        others = os.pathsep.join(str(each) for each in environment.folders() if each != self.folder)
        for name, text in [(environment.SUPERVISORS, others), ("PYTHONPATH", self._path_before)]:
            os.environ.pop(name, None)
            if text:
                os.environ[name] = text
        shutil.rmtree(self.folder, ignore_errors=True)

    def order(self, checks: CheckOptions, test: str = "") -> None:
        Orders(os.getpid(), checks, test, self._emulation).write(self.folder)

    def running(self) -> list[Report]:
        """The reports of the living ranks whose checks have not ended."""
        return [report for _, report, pid in self._read() if pid and report.state != "finished"]

    def settle(self, matters: Callable[[Report], bool]) -> None:
        """Gives ranks a moment to end. Those that outlive their groups then give their verdicts."""

        def awaited() -> list[Report]:
            return [each for each in self.running() if each.checks.can_fail and matters(each)]

        _wait_until(lambda: not awaited(), _ENDING_SECONDS)
        asked = set()
        for path, report, pid in self._read():
            if pid and report.state == "holding":
                asked.add(path)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, VERDICT_SIGNAL)
        _wait_until(lambda: not any(read_report(path)[1] for path in asked), _VERDICT_SECONDS)

    def take(self, matters: Callable[[Report], bool], *, last: bool = False) -> list[Report]:
        """Removes and returns the reports that are final. At the ``last`` call, all are."""
        taken = []
        for path, report, pid in self._read():
            if not matters(report):
                continue
            if report.state != "finished":
                if pid and not last:
                    continue
                if report.checks.can_fail:
                    report.findings.append(("unchecked", _STILL_RUNNING if pid else _DIED))
            path.unlink()
            taken.append(report)
        return taken

    def _read(self) -> Iterator[tuple[Path, Report, int | None]]:
        for path in self.folder.glob("*.report"):
            report, pid = read_report(path)
            if report:
                yield path, report, pid


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def describe(reports: Iterable[Report], test: str = "") -> str:
    """Lists each finding once, under the ranks that made it and, if it is another, their test."""
    ranks_of: dict[tuple[str, str, str], set[int]] = {}
    for report in sorted(reports, key=lambda report: (report.test, report.rank)):
        for kind, text in report.findings:
            ranks_of.setdefault((report.test, kind, text), set()).add(report.rank)
    parts = []
    for (their_test, kind, text), ranks in ranks_of.items():
        who = ", ".join(f"rank {rank}" for rank in sorted(ranks))
        origin = "" if their_test == test else f", started by {their_test}"
        parts.append(f"--- {who}{origin} ---\n{'not checked: ' * (kind == 'unchecked')}{text}")
    return "\n\n".join(parts)
