"""Tells whether two ranks' cores share a cache, by how long a cache line takes there and back."""

import ctypes
import mmap
import os
import subprocess
import time
from pathlib import Path

#: A round trip through a shared cache takes less than this, and one between caches takes more.
FAR_NANOSECONDS = 300
PLACEMENTS = ("near", "far")
TRIPS = 100


def prepare(folder: Path) -> None:
    """Builds what both ranks' probes need."""
    source = Path(__file__).with_name("round_trip.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", folder / "probe.so"], check=True)
    (folder / "line").write_bytes(bytes(mmap.PAGESIZE))


def placement_of(*round_trips: float) -> str | None:
    """Returns None if the cores moved between the probes."""
    found = {PLACEMENTS[each > FAR_NANOSECONDS] for each in round_trips}
    return found.pop() if len(found) == 1 else None


class Probe:
    """One of the two ranks' ends. It pins the calling thread to a core."""

    def __init__(self, folder: Path, rank: int, core: int) -> None:
        os.sched_setaffinity(0, {core})
        with (folder / "line").open("r+b") as file:
            self._line = ctypes.byref(ctypes.c_long.from_buffer(mmap.mmap(file.fileno(), 0)))
        self._bounce = ctypes.CDLL(str(folder / "probe.so")).bounce
        self._rank = rank

    def round_trip(self) -> float:
        """Both ranks call this. It returns nanoseconds, as the median of three tries."""
        self._bounce(self._line, self._rank, 2)
        tries = []
        for _ in range(3):
            start = time.perf_counter_ns()
            self._bounce(self._line, self._rank, TRIPS)
            tries.append((time.perf_counter_ns() - start) / TRIPS)
        return sorted(tries)[1]
