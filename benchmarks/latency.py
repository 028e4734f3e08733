"""Times torch.distributed's calls on the "symmem" backend, beside the faster of two MPIs.

A ratio is symmem's time over the sum of MPI's and of torch's own overhead, which is the same call
on torch's do-nothing "fake" backend. All three are measured in the same processes.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from compare import ENVIRONMENT, HERE, available, launch, microseconds

#: For each call and size, the microseconds of "symmem", "torch" and "MPI".
Times = dict[tuple[str, str], dict[str, float]]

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


def measure(launcher: list[str], only: str) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, str(HERE / "latency_worker.py"), f"{folder}/store", only]
        return {(row["call"], row["size"]): row["times"] for row in launch([launcher + worker])}


def ratio(times: dict[str, float]) -> float:
    return times["symmem"] / (times["torch"] + times["MPI"])


def report(runs: list[Times]) -> None:
    # Each figure comes from the run whose MPI was the faster at that call and size.
    best = {key: min((run[key] for run in runs), key=lambda row: row["MPI"]) for key in runs[0]}
    extras = {call: best.pop((call, size)) for call, size in list(best) if size == "extra"}
    sizes = list(dict.fromkeys(size for _, size in best if size))
    print(f"| Call | {' | '.join(sizes)} |\n|---|{'--:|' * len(sizes)}")

    def cell(times: dict[str, float]) -> str:
        shown = f"{ratio(times):.2f}"
        return f"{shown if ratio(times) <= 1 else f'**{shown}**'} ({microseconds(times['symmem'])})"

    for call in dict.fromkeys(call for call, _ in best):
        cells = [best.get((call, size)) for size in sizes]
        cells[0] = cells[0] or best.get((call, ""))
        print(f"| {call} | {' | '.join(cell(each) if each else '' for each in cells)} |")
    met = sum(ratio(times) <= 1 for times in best.values())
    print(f"\n{met} of {len(best)} ratios are at most 1. Microseconds are in brackets.")
    for call, times in extras.items():
        extra = times["symmem"] - times["synchronous"]
        verdict = "met" if extra <= EXTRA_MICROSECONDS else "**missed**"
        print(f"{call} adds {extra:.1f} us (target {EXTRA_MICROSECONDS}: {verdict})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--intel",
        type=Path,
        default=HERE.parent / "build/impi",
        help="a virtual environment with impi-rt (default: build/impi)",
    )
    parser.add_argument("--only", default="", help="run only the calls whose name contains this")
    arguments = parser.parse_args()
    found = launchers(arguments.intel.absolute())
    if runs := [measure(launcher, arguments.only) for launcher in found.values()]:
        print(f"Beside {' and '.join(found)}:\n")
        report(runs)


if __name__ == "__main__":
    main()
