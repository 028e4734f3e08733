"""What the selftest prints, and the same as JSON."""

import collections
import importlib.metadata
import json
import os
import platform
import socket
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from ... import __version__
from ..._base.units import count_of
from .trial import Timing

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"

_VARIABLES = ("SYMMEM_", "NVSHMEM_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
_PROBLEMS_SHOWN = 5


@dataclass
class CheckResult:
    """How one check ended, on all ranks."""

    name: str
    status: str = NOT_RUN
    seconds: float = 0.0
    #: Each problem, with the ranks of the job that had it.
    problems: dict[str, list[int]] = field(default_factory=dict)


def describe_process() -> dict[str, object]:
    versions = {
        "symmem": __version__,
        "Python": platform.python_version(),
        "Linux": platform.release(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda,
    }
    for name in ("triton", "numpy"):
        found = importlib.metadata.distributions(name=name)
        versions[name] = next((each.version for each in found), None)
    settings = {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)}
    return {"host": socket.gethostname(), **versions, "settings": settings}


class SelftestReport:
    """All ranks keep a report, and only rank 0 prints and saves its own."""

    def __init__(self, names: list[str], file: Path | None, *, prints: bool) -> None:
        self.outcomes = [CheckResult(name) for name in names]
        #: The host, device, versions and settings of each rank of the job.
        self.ranks: list[dict[str, object]] = []
        self.peer = ""
        self.timings: list[Timing] = []
        self._file = file
        self._prints = prints

    @property
    def passed(self) -> bool:
        return all(outcome.status == PASSED for outcome in self.outcomes)

    def _say(self, text: str, end: str = "\n") -> None:
        if self._prints:
            print(text, end=end, flush=True)

    def save(self) -> None:
        """Writes the JSON. Each check does so first, since a library may end the process."""
        if self._prints and self._file:
            content = {
                "passed": self.passed,
                "peer": self.peer,
                "checks": [asdict(outcome) for outcome in self.outcomes],
                "timings": [asdict(timing) for timing in self.timings],
                "ranks": self.ranks,
            }
            self._file.write_text(json.dumps(content, indent=1) + "\n")

    def introduce(self, hosts: int) -> None:
        first = self.ranks[0]
        self._say(
            f"symmem selftest: {count_of(len(self.ranks), 'rank')} on {count_of(hosts, 'host')}, "
            f"{first['device']}"
        )
        names = ("symmem", "torch", "triton", "NVSHMEM", "NCCL", "driver")
        self._say(", ".join(f"{name} {first[name]}" for name in names if first.get(name)))
        if len(self.ranks) == 1:
            self._say("For more ranks: torchrun --nproc-per-node N -m symmem selftest")

    def begin(self, outcome: CheckResult) -> None:
        outcome.status = "did not finish"
        self.save()
        place = f"[{self.outcomes.index(outcome) + 1}/{len(self.outcomes)}]"
        self._say(f"{place:>7} {outcome.name:<32}", end="")

    def end(self, outcome: CheckResult) -> None:
        self._say(f"{outcome.status:<8}{outcome.seconds:6.1f} s")
        for problem, ranks in list(outcome.problems.items())[:_PROBLEMS_SHOWN]:
            who = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
            self._say(textwrap.indent(f"{who}: {problem}", " " * 8))
        if (more := len(outcome.problems) - _PROBLEMS_SHOWN) > 0:
            self._say(f"        and {more} more, which --json writes")

    def conclude(self) -> None:
        self.save()
        if self.timings:
            self._say(f"\n{'':<28}{'symmem':>24}{self.peer:>24}")
            self._say(f"{'collective':<16}{'bytes':>12}" + f"{'time, us':>12}{'bus, GB/s':>12}" * 2)
        for each in self.timings:
            self._say(
                f"{each.collective:<16}{each.nbytes:>12,}"
                f"{each.microseconds:>12.1f}{each.bus_gb_per_s:>12.2f}"
                f"{each.peer_microseconds:>12.1f}{each.peer_bus_gb_per_s:>12.2f}"
            )
        if self.passed:
            self._say(f"\nAll {len(self.outcomes)} checks passed on all ranks.")
        else:
            counts = collections.Counter(outcome.status for outcome in self.outcomes)
            tally = ", ".join(f"{count} {status.lower()}" for status, count in counts.items())
            self._say(f"\nThe selftest FAILED: {tally}.")
