"""Run a program that is written for GPUs on the CPU, and check it for races and leaks.

Every Python process under COMMAND sees GPUs, which are the CPU. The exit status is not 0 if the
command's is not, if a check fails, or if nothing allocated symmetric memory.
"""

import argparse
import contextlib
import os
import re
import sys

from . import child
from .files import CheckOptions, Emulation, Report, Tally
from .supervisor import Supervisor, describe

_MOST_GPUS = 64
#: These have kernels interpreted, and hide the real GPUs.
_VARIABLES = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

_NO_MEMORY = (
    "nothing allocated symmetric memory. Did the tests skip, or did the command use a Python in "
    "which symmem is not installed, or replace PYTHONPATH?"
)
_UNCOMPILED = (
    "torch.compile ran its functions uncompiled, so graph breaks went unchecked, except under "
    "fullgraph=True"
)
_NO_RANKS = "no process called init_process_group, so nothing was checked"


def _gpus(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_GPUS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MOST_GPUS}")
    return int(text)


def _site(text: str) -> str:
    from symmem import SymmemError, testing

    try:
        testing.assert_no_races(ignore=[text])
    except SymmemError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--gpus N] [--races] [--leaks] [--multicast] [--ignore-race SITE] -- COMMAND..."
    )
    add = parser.add_argument
    add("--gpus", type=_gpus, default=4, metavar="N", help="how many GPUs there are (default: 4)")
    add("--races", action="store_true", help="check each rank for races on symmetric memory")
    add("--leaks", action="store_true", help="check each rank for symmetric memory that it keeps")
    add("--multicast", action="store_true", help="give the GPUs multicast, as NVSwitch does")
    add(
        "--ignore-race",
        type=_site,
        action="append",
        default=[],
        metavar="SITE",
        help="pass over a race in which either access is at file.py or file.py:12; may be repeated",
    )
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="python, pytest, torchrun...")
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.refuse("give a command to run, as in: symmem emulate -- pytest test_kernels.py")
    if arguments.ignore_race and not arguments.races:
        arguments.refuse("--ignore-race needs --races")
    checks = CheckOptions(
        leaks="symmetric" if arguments.leaks else None,
        races=arguments.races,
        ignored_races=tuple(arguments.ignore_race),
    )
    with contextlib.closing(Supervisor(Emulation(arguments.gpus, arguments.multicast))) as parent:
        parent.order(checks)
        try:
            status = child.run(command, {**os.environ, **_VARIABLES})
        except OSError as error:
            _say(f"cannot run {command[0]!r}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.
        parent.settle(lambda _: True)
        reports = parent.take(lambda _: True, last=True)
        tally = Tally(parent.folder)
        kernels, has_allocated = tally.kernels(), tally.has_allocated()
        notes = [_UNCOMPILED] if tally.has_uncompiled() else []

    problems = []
    if findings := describe(reports):
        problems.append(f"the ranks failed symmem's checks\n\n{findings}\n")
    elif status == 0 and not has_allocated:
        problems.append(_NO_MEMORY)
    elif status == 0 and checks.can_fail and not reports:
        problems.append(_NO_RANKS)
    for line in (*problems, *notes, _summary(reports, checks, kernels)):
        _say(line)
    return status or len(problems)


def _say(text: str) -> None:
    print(f"symmem emulate: {text}", file=sys.stderr)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _summary(reports: list[Report], checks: CheckOptions, kernels: int) -> str:
    def texts(report: Report, kind: str) -> list[str]:
        return [text for each, text in report.findings if each == kind]

    def number_in(text: str) -> int:
        """A report begins with the number of races or allocations in it."""
        return int(re.findall(r"\d+", text)[0])

    unchecked = {report.process for report in reports if texts(report, "unchecked")}
    others = {report.process for report in reports} - unchecked
    ranks = f"{_count(len(others), 'rank')} {'checked' if checks.can_fail else 'run'}"
    if unchecked:
        ranks += f" ({len(unchecked)} not checked)"
    # All ranks report each race, but each its own leaks.
    races = sum(map(number_in, {text for report in reports for text in texts(report, "race")}))
    leaks = sum(number_in(text) for report in reports for text in texts(report, "leak"))
    ignored = len({frozenset(pair) for report in reports for pair in report.ignored})
    of_races = _count(races, "race") if races else "0 races in symmetric memory"
    of_races += f" ({ignored} ignored)" if checks.ignored_races else ""
    parts = [
        ranks,
        f"{_count(kernels, 'kernel')} run",
        of_races if checks.races else "races not checked (--races)",
        _count(leaks, "leak") if checks.leaks else "leaks not checked (--leaks)",
    ]
    return ", ".join(parts)
