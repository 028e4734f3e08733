"""Times torch.distributed's calls on the "symmem" backend, beside the faster of two MPIs.

A ratio is symmem's time over the sum of MPI's and of torch's own overhead, which is the same call
on torch's do-nothing "fake" backend. All three are measured in the same processes. Samples are
sorted by whether the two ranks' cores shared a cache at the time.
"""

import argparse
import importlib.util
import math
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import placement
from compare import ENVIRONMENT, HERE, available, launch, microseconds

#: A table, a call and a size.
Cell = tuple[str, str, str]

#: A placement is reported for a cell only if it has this many samples.
FEWEST_SAMPLES = 5

RATIO_TABLES = ("backend", "symmetric")
SMALL = ("64 B", "4 KiB")

#: The most that a future or a functional collective should add to a synchronous call.
EXTRA_MICROSECONDS = 2


def launchers(intel: Path) -> dict[str, list[str]]:
    found = {}
    if available("Open MPI", "mpirun", "mpi4py"):
        found["Open MPI"] = ["mpirun", "-n", "2", "--bind-to", "none", "--oversubscribe"]
        found["Open MPI"] += ["--mca", "mpi_yield_when_idle", "0"]
    if (intel / "bin/mpiexec").exists() and importlib.util.find_spec("mpi4py"):
        found["Intel MPI"] = [
            "env",
            *("MPI4PY_MPIABI=impi", f"MPI4PY_LIBMPI={intel}/lib/libmpi.so.12"),
            *("I_MPI_FABRICS=shm", "I_MPI_PIN=0", f"I_MPI_ROOT={intel}"),
            f"LD_LIBRARY_PATH={intel}/lib",
            f"PATH={intel}/bin:{ENVIRONMENT['PATH']}",
            *("mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"),
        ]
    else:
        print(f"Skipping Intel MPI: it needs mpi4py, and impi-rt in {intel}.")
    return found


@dataclass(frozen=True)
class Figures:
    """Median microseconds, without those of the write that precedes each call."""

    ours: float
    peer: float
    torch: float
    round_trip: float
    samples: int

    @property
    def ratio(self) -> float:
        return self.ours / (self.torch + self.peer)


def figures_of(samples: list[dict[str, Any]]) -> Figures:
    def median(name: str) -> float:
        return statistics.median(each["times"].get(name, 0.0) for each in samples)

    peer = median("MPI") + median("synchronous")
    return Figures(
        ours=median("symmem") - median("write"),
        peer=peer - median("write"),
        torch=median("torch"),
        round_trip=statistics.median(each["round_trips"][0] for each in samples),
        samples=len(samples),
    )


def measure(launcher: list[str], options: list[str]) -> dict[tuple[str, Cell], Figures | None]:
    """A placement and a cell have no figures if they have too few samples."""
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        placement.prepare(Path(folder))
        worker = [sys.executable, str(HERE / "latency_worker.py"), folder, *options]
        for row in launch([launcher + worker]):
            for where in placement.PLACEMENTS:  # Both get the cell, so that they keep its order.
                rows = samples[where, (row["table"], row["call"], row["size"])]
                rows += [row] if where == row["placement"] else []
    return {
        key: figures_of(rows) if len(rows) >= FEWEST_SAMPLES else None
        for key, rows in samples.items()
    }


def target(table: str, size: str) -> float:
    if table == "symmetric":
        return math.inf if size in SMALL else 0.4
    return 1.1 if size in SMALL else 1.0


def report(where: str, cells: dict[Cell, Figures], every_cell: list[Cell]) -> None:
    ratios = {cell: each for cell, each in cells.items() if cell[0] in RATIO_TABLES}
    round_trip = statistics.median(each.round_trip for each in cells.values())
    samples = min(each.samples for each in cells.values())
    print(f"\n{where.title()}: round trips of {round_trip:.0f} ns, at least {samples} samples\n")
    sizes = sorted({size for _, _, size in ratios}, key=bytes_in)
    print(f"| Call | {' | '.join(sizes)} |\n|---|{'--:|' * len(sizes)}")
    missed = [
        (table, call, size)
        for (table, call, size), each in ratios.items()
        if round(each.ratio, 2) > target(table, size)
    ]

    def text(cell: Cell) -> str:
        each = ratios.get(cell)
        return f"{each.ratio:.2f} ({microseconds(each.ours)})" if each else ""

    for table, call in dict.fromkeys(cell[:2] for cell in ratios):
        print(f"| {call} | {' | '.join(text((table, call, size)) for size in sizes)} |")
    judged = [
        cell
        for cell in every_cell
        if cell[0] in RATIO_TABLES and target(cell[0], cell[2]) < math.inf
    ]
    met = sum(cell in ratios and cell not in missed for cell in judged)
    print(f"\n{met} of {len(judged)} ratios meet their targets.")
    for _, call, size in (cell for cell in every_cell if cell not in cells):
        print(f"Not measured: {call}, {size}")
    for table, call, size in missed:
        print(f"Missed: {call}, {size} (target {target(table, size)})")
    for (table, call, _), each in cells.items():
        if table == "extra":
            extra = each.ours - each.peer
            verdict = "met" if extra <= EXTRA_MICROSECONDS else "missed"
            print(f"{call} adds {extra:.1f} us (target {EXTRA_MICROSECONDS}: {verdict})")


def bytes_in(size: str) -> int:
    number, unit = size.split()
    return int(number) << 10 * ["B", "KiB", "MiB"].index(unit)


def plot(placed: dict[str, dict[Cell, Figures]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    panels = figure.subplots(ncols=len(placed), sharey=True, squeeze=False)[0]
    for axes, (where, cells) in zip(panels, placed.items(), strict=True):
        for call in dict.fromkeys(call for table, call, _ in cells if table in RATIO_TABLES):
            points = {size: each.ratio for (_, name, size), each in cells.items() if name == call}
            if len(points) > 1:
                sizes = sorted(points, key=bytes_in)
                axes.plot(sizes, [points[size] for size in sizes], "o-", label=call, markersize=4)
        axes.axhline(1, color="#555555", linewidth=1, linestyle="--")
        axes.set_title(f"{where.title()} cores", loc="left")
        axes.grid(axis="y", color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylim=(0, None), ylabel="time over MPI's (lower is better)")
    lines, labels = panels[0].get_legend_handles_labels()
    figure.legend(lines, labels, frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--intel",
        type=Path,
        default=HERE.parent / "build/impi",
        help="a virtual environment with impi-rt (default: build/impi)",
    )
    parser.add_argument("--only", default="", help="run only the calls or sizes that contain this")
    parser.add_argument(
        "--seconds", type=float, default=150, help="the longest run beside each MPI (default: 150)"
    )
    parser.add_argument(
        "--cores",
        type=int,
        nargs=2,
        action="append",
        help="the ranks' two cores; repeat it for more pairs (default: the first allowed core, "
        "with the second and with the middle one)",
    )
    parser.add_argument("--plot", type=Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        sys.exit("This benchmark needs two cores.")
    # On bare metal cores stay where they are, so it takes two pairs to see both placements.
    others = {allowed[1], allowed[max(1, len(allowed) // 2 - 1)]}
    pairs = arguments.cores or [(allowed[0], other) for other in sorted(others)]
    found = launchers(arguments.intel.absolute())
    if not found:
        return
    placed: dict[str, dict[Cell, Figures]] = {where: {} for where in placement.PLACEMENTS}
    every_cell: list[Cell] = []
    for pair in pairs:
        options = [arguments.only, *map(str, [arguments.seconds, *pair])]
        runs = [measure(launcher, options) for launcher in found.values()]
        # A cell needs figures beside every MPI, and comes from the run whose MPI was the faster.
        for where, cell in runs[0]:
            beside = [figures for run in runs if (figures := run[where, cell])]
            if len(beside) == len(runs):
                placed[where].setdefault(cell, min(beside, key=lambda each: each.peer))
        every_cell = list(dict.fromkeys(cell for _, cell in runs[0]))
    print(f"Beside {' and '.join(found)}. Our microseconds are in brackets.")
    for where, cells in placed.items():
        if cells:
            report(where, cells, every_cell)
        else:
            print(f"\nThe cores were not {where} for long enough to give any figures.")
    if arguments.plot and any(placed.values()):
        plot({where: cells for where, cells in placed.items() if cells}, arguments.plot)


if __name__ == "__main__":
    main()
