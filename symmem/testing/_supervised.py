"""A rank's side of supervision: it runs the checks that it is ordered to, and reports.

Races are judged when the group ends. So are leaks, if nothing is active by then. But the function
that destroys the group usually still has its tensors, so otherwise the verdict waits until the
process ends, or until the supervisor asks for it.
"""

import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch.distributed as dist

from _symmem_launch import environment
from _symmem_launch.files import VERDICT_SIGNAL, Orders, Report, ReportFile

from .._base import compat, imports
from .._runtime.context import Service, context
from . import _worlds
from ._allocations import Allocations
from ._checks import FINDINGS, Checks, describe
from ._scripts import ScriptVariables
from ._termination import SigtermRepeater

_KINDS = {"RaceError": "race", "LeakError": "leak", "LimitError": "limit"}
_IN_SCOPE = (
    "it {} before its function returned, so a leak cannot be told from a variable that is still "
    "in scope. Return from that function, or release these first. {}"
)


class _ReportedChecks:
    """The checks that one supervisor has ordered, with their report."""

    def __init__(self, folder: Path, orders: Orders) -> None:
        self.orders = orders
        self.report = Report(dist.get_rank(), os.getpid(), orders.test, orders.checks)
        self._file = ReportFile(folder)
        self._file.write(self.report)
        self._checks = Checks(orders.checks)

    @contextlib.contextmanager
    def _step(self, state: Any) -> Iterator[None]:
        """The program goes on, whatever a check finds. Only the supervisor hears of it."""
        try:
            yield
        except FINDINGS as error:
            kind = _KINDS.get(type(error).__name__, "unchecked")
            self.report.findings.append((kind, describe(error)))
        self.report.state, self.report.ignored = state, self._checks.ignored
        self._file.write(self.report)

    def begin(self) -> None:
        with self._step("running"):
            self._checks.before_body()

    def end_races(self) -> None:
        if self.report.state == "running":
            with self._step("running"):
                self._checks.after_body()
            self.report.state = "holding"

    def hold(self) -> bool:
        """Leaves the verdict on leaks for later, if anything is active."""
        holds = self._checks.has_suspects()
        if holds and _answers_signals():  # Otherwise the supervisor must not send one.
            self._file.write(self.report)
        return holds

    def finish(self, forget: Callable[[], None], cut_short: str = "") -> None:
        with self._step("finished"):
            try:
                self._checks.finish(forget)
            except FINDINGS as error:
                if not cut_short or "held by local" not in str(error):
                    raise
                why = _IN_SCOPE.format(cut_short, describe(error))
                self.report.findings.append(("unchecked", why))

    def abandon(self, why: str) -> None:
        """Gives no verdict. ``why`` is empty if the test cannot pass without one either."""
        with self._step("finished"):
            if why and self.orders.checks.can_fail:
                self.report.findings.append(("unchecked", why))
            self._checks.note_failure()
            self._checks.finish(lambda: None)


class _Rank(Service):
    """This process's open checks. A forked child has none until it makes a world of its own."""

    def __init__(self) -> None:
        self.open: dict[Path, _ReportedChecks] = {}
        #: Whether the process is a worker that runs many tests in one world.
        self.runs_tests = False
        #: The argument of the latest call of ``sys.exit``.
        self.exit_status: object = None
        #: While verdicts are being reached, the signals that have come meanwhile.
        self.postponed: list[int] | None = None
        self._script_variables: ScriptVariables | None = None

    def begin(self) -> None:
        self.exit_status = None
        self._script_variables = self._script_variables or ScriptVariables()
        ordered = orders()
        for folder, checks in list(self.open.items()):
            if checks.orders != ordered.get(folder):
                self.open.pop(folder).finish(lambda: None)
        for folder, given in ordered.items():
            if folder not in self.open:
                self.open[folder] = _ReportedChecks(folder, given)
            self.open[folder].begin()
        if self.open:
            watch_exits()

    def end_world(self) -> None:
        context.service(Allocations).report()
        for folder, checks in reversed(list(self.open.items())):
            checks.end_races()
            if not checks.hold():
                self.open.pop(folder).finish(lambda: None)

    def finish(self, forget: Callable[[], None], cut_short: str = "") -> None:
        context.service(Allocations).report()
        for checks in reversed(self.open.values()):
            checks.end_races()
        postponed: list[int] = []
        self.postponed = postponed
        try:
            while self.open:
                self.open.popitem()[1].finish(forget, cut_short)
        finally:
            self.postponed = None
            for number in postponed:
                signal.raise_signal(number)

    def abandon(self, why: str) -> None:
        context.service(Allocations).report()
        while self.open:
            self.open.popitem()[1].abandon(why)

    def exit(self, status: object, cut_short: str = "") -> None:
        """A rank that has failed does not wait for its peers, which may be waiting for it."""
        # pytest sets this variable too, but to a traceback that does not reach the outermost frame.
        printed = getattr(sys, "last_traceback", None)
        if printed and printed.tb_frame.f_back is None:
            self.abandon("it ended in an exception")
        elif status:
            self.abandon("" if _is_a_skip(status) else f"it exited with status {status}")
        else:
            self.finish(self._leave_scope, cut_short)

    def at_exit(self) -> None:
        self.exit(self.exit_status)

    def _leave_scope(self) -> None:
        _forget_test_cases()
        if self._script_variables:
            self._script_variables.drop()


def _is_a_skip(status: object) -> bool:
    """A rank of one of torch's test classes skips by exiting with a status from this table."""
    tests = sys.modules.get(compat.PATHS["distributed_tests"])
    return tests is not None and any(each.exit_code == status for each in tests.TEST_SKIPS.values())


def _forget_test_cases() -> None:
    """What a finished test has left on ``self`` is no leak, here as in pytest's own process."""
    for each in gc.get_objects():
        if issubclass(type(each), unittest.TestCase):
            vars(each).clear()


def orders() -> dict[Path, Orders]:
    """What each supervisor above this process asks now, by its folder, outermost first."""
    found = ((folder, Orders.read(folder)) for folder in environment.folders())
    return {folder: each for folder, each in found if each and each.supervisor != os.getpid()}


class _Listener(_worlds.WorldListener):
    def world_begins(self) -> None:
        if not (rank := context.service(_Rank)).runs_tests:
            rank.begin()

    def world_ends(self) -> None:
        if not (rank := context.service(_Rank)).runs_tests:
            rank.end_world()

    def world_is_missed(self, why: str) -> None:
        for folder, given in orders().items():
            _ReportedChecks(folder, given).abandon(why)


@functools.cache
def _listen() -> None:
    listener = _Listener()
    _worlds.listen(listener)
    environment.pass_on()
    imports.after_import(compat.PATHS["distributed_tests"], _check_each_continuous_test)
    if dist.is_initialized() and not _worlds.has_no_peers():
        listener.world_is_missed(
            "it started without symmem's folder in PYTHONPATH, and imported symmem only after "
            "init_process_group"
        )


def attach() -> None:
    """From now on, this process and its forks check each world, if a supervisor orders it."""
    if environment.folders():
        _listen()


def end() -> None:
    """Ends the checks of a rank whose work is over, though its process is not."""
    context.service(_Rank).finish(_forget_test_cases)


def abandon() -> None:
    """Drops the checks of a rank whose work has raised an exception that its parent will raise."""
    context.service(_Rank).abandon("")


@functools.cache
def watch_exits() -> None:
    """Exit handlers are not told the status. Nor do they run at ``os._exit``, with which every
    worker ends that multiprocessing has forked.
    """
    usual_exit, exit_at_once = sys.exit, os._exit

    def noting_status(status: Any = None, /) -> NoReturn:
        context.service(_Rank).exit_status = status
        usual_exit(status)

    def checking_first(status: int) -> NoReturn:
        try:
            context.service(_Rank).exit(status, "called os._exit")
        finally:
            exit_at_once(status)

    sys.exit, os._exit = noting_status, checking_first


def _answers_signals() -> bool:
    """A pool's worker outlives its task, and the pool ends it with SIGTERM."""
    if threading.current_thread() is threading.main_thread():
        for number in (VERDICT_SIGNAL, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _give_verdict)
        if signal.getsignal(signal.SIGTERM) is _give_verdict:
            context.service(SigtermRepeater).start()
    return signal.getsignal(VERDICT_SIGNAL) is _give_verdict


def _give_verdict(number: int, _: FrameType | None) -> None:
    rank = context.service(_Rank)
    if rank.postponed is not None:
        rank.postponed.append(number)
        return
    if all(each.report.state == "holding" for each in rank.open.values()):
        rank.finish(lambda: None, "was stopped, or its test ended,")
    if number == signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _check_each_continuous_test() -> None:
    """The workers of torch's ``MultiProcContinuousTest`` run all of a class's tests in one world.
    Each test gets checks of its own, which end before its worker says that it is done.
    """
    base, loop = compat.place_of("continuous_worker_loop")
    run_test = compat.attribute_of("run_continuous_test")
    usual_loop = getattr(base, loop).__func__

    @functools.wraps(usual_loop)
    def worker_loop(cls: type, *arguments: Any, **options: Any) -> None:
        rank, usual = context.service(_Rank), getattr(cls, run_test)
        rank.runs_tests = True

        def checked(*arguments: Any, **options: Any) -> None:
            if not _worlds.has_no_peers():
                rank.begin()
            try:
                usual(*arguments, **options)
            except BaseException:
                abandon()
                raise
            end()

        setattr(cls, run_test, staticmethod(checked))
        usual_loop(cls, *arguments, **options)

    setattr(base, loop, classmethod(worker_loop))
