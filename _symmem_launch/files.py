"""What a supervisor and its ranks write for each other, in the supervisor's folder.

The orders are in a file, and not in the environment, since a worker or a fork server may outlive
the test that started it. A rank locks its report while it checks. The kernel drops that lock when
the rank ends in any way, so a report that is neither locked nor finished is of a rank that died.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import struct
import tempfile
from pathlib import Path
from typing import Any, Literal

#: This asks a rank whose group has ended, and which lives on, for its verdict on leaks.
VERDICT_SIGNAL = signal.SIGRTMIN + 1

_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock.


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    #: What the leak check tracks, if there is one.
    leaks: Literal["symmetric", "all"] | None = None
    #: The most bytes that may be held, and whether ordinary tensors count towards them.
    limit: int | None = None
    limit_counts_all: bool = False
    races: bool = False
    ignored_races: tuple[str, ...] = ()
    stacks: bool = False

    @staticmethod
    def of(fields: dict[str, Any]) -> "CheckOptions":
        sites = tuple(fields["ignored_races"])
        return dataclasses.replace(CheckOptions(**fields), ignored_races=sites)

    @property
    def can_fail(self) -> bool:
        return bool(self.leaks or self.limit or self.races)

    def covers(self, other: "CheckOptions") -> bool:
        """Whether these checks find all that ``other`` would."""
        return (
            (self.races or not other.races)
            and (other.leaks in (None, self.leaks) or self.leaks == "all")
            and other.limit in (None, self.limit)
        )


@dataclasses.dataclass(frozen=True)
class Emulation:
    gpus: int
    multicast: bool


@dataclasses.dataclass(frozen=True)
class Orders:
    """What a supervisor asks of the ranks that start from now on."""

    #: The supervisor's own process is none of its ranks.
    supervisor: int
    checks: CheckOptions
    #: The test that is running, if the supervisor is pytest.
    test: str
    emulation: Emulation | None

    def write(self, folder: Path) -> None:
        draft = folder / "orders.new"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(folder / "orders")

    @staticmethod
    def read(folder: Path) -> "Orders | None":
        """Returns ``None`` if the supervisor has gone."""
        try:
            fields = json.loads((folder / "orders").read_text())
        except FileNotFoundError:
            return None
        emulation = fields["emulation"] and Emulation(**fields["emulation"])
        return Orders(
            fields["supervisor"], CheckOptions.of(fields["checks"]), fields["test"], emulation
        )


@dataclasses.dataclass
class Report:
    """The state of one rank's checks."""

    rank: int
    process: int
    test: str
    checks: CheckOptions
    #: A rank is "holding" if its group has ended, and tensors that may yet be dropped are active.
    state: Literal["running", "holding", "finished"] = "running"
    #: The text of each error, by its kind. "unchecked" says why there is no verdict.
    findings: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    #: The pair of sites of each race that was passed over.
    ignored: list[tuple[str, str]] = dataclasses.field(default_factory=list)


class ReportFile:
    """A rank's end of its report. Each state is one more line, so no reader sees half of one."""

    def __init__(self, folder: Path) -> None:
        self._descriptor, _ = tempfile.mkstemp(".report", dir=folder)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def write(self, report: Report) -> None:
        with open(self._descriptor, "a", closefd=report.state == "finished") as file:
            file.write(json.dumps(dataclasses.asdict(report)) + "\n")


def read_report(path: Path) -> tuple[Report | None, int | None]:
    """Returns the latest state, if there is one yet, and the pid of the rank if it has the lock."""
    with path.open() as file:
        question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
        lines = file.read().split("\n")[:-1]
    if not lines:
        return None, None
    fields = json.loads(lines[-1])
    pairs = {name: list(map(tuple, fields[name])) for name in ("findings", "ignored")}
    report = Report(**fields | pairs | {"checks": CheckOptions.of(fields["checks"])})
    return report, None if kind == fcntl.F_UNLCK else pid


class Tally:
    """What all the processes under a supervisor have done. One may outlive the folder."""

    def __init__(self, folder: Path) -> None:
        self._kernels, self._allocated = folder / "kernels", folder / "allocated"
        self._uncompiled = folder / "uncompiled"

    def add_kernel(self) -> None:
        """Appending needs no lock, and the count survives a process that is killed."""
        with contextlib.suppress(FileNotFoundError), self._kernels.open("ab") as file:
            file.write(b".")

    def kernels(self) -> int:
        return self._kernels.stat().st_size if self._kernels.exists() else 0

    def note_allocation(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._allocated.touch()

    def has_allocated(self) -> bool:
        return self._allocated.exists()

    def note_uncompiled(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._uncompiled.touch()

    def has_uncompiled(self) -> bool:
        return self._uncompiled.exists()
