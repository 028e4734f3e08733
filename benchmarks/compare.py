"""Runs symmem beside Gloo, Open MPI, OpenSHMEM and torch's allocator, and prints the ratios."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SIZES = ["4 KiB", "64 KiB", "1 MiB", "16 MiB"]
PEERS = ["torch", "MPI", "Gloo", "OpenSHMEM", "float32"]

#: The most that symmem's time should be, as a multiple of a peer's.
TARGETS = {
    ("empty and drop, 4 KiB", "torch"): 2.5,
    ("empty and drop, 4 KiB, MemPool", "torch"): 1.0,
    ("empty, rendezvous and drop", "MPI"): 0.1,
    ("handle.barrier()", "MPI"): 1.0,
    ("ops.all_reduce, 4 KiB", "MPI"): 1.0,
    **{(f"ops.all_reduce, {size}", "MPI"): 0.4 for size in SIZES[1:]},
    **{
        (f"{module}.all_reduce, {dtype}, {size}", "float32"): 2.0
        for module in ("ops", "dist")
        for dtype in ("bfloat16", "float16")
        for size in SIZES
    },
    **{(f"dist.all_reduce, {size}", "MPI"): 0.75 for size in SIZES[2:]},
    **{(f"dist.all_reduce, {size}", "Gloo"): 0.05 for size in SIZES[:3]},
    ("dist.all_reduce, 16 MiB", "Gloo"): 0.2,
    **{(f"dist.all_reduce, {size}, {n} ranks", "Gloo"): 0.5 for size in SIZES for n in (4, 8)},
}

ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # No name lookup leaves the machine.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "UCX_TLS": "sm,self",
}


def available(peer: str, launcher: str, module: str) -> bool:
    missing = [] if shutil.which(launcher) else [launcher]
    missing += [] if importlib.util.find_spec(module) else [module]
    if missing:
        print(f"Skipping {peer}: {' and '.join(missing)} not found.")
    return not missing


def launch(commands: list[list[str]], *, may_crash: bool = False) -> Iterator[dict[str, Any]]:
    """Runs one command for each rank, or one launcher, and yields what they report."""
    world = {"WORLD_SIZE": str(len(commands))}
    processes = [
        subprocess.Popen(
            command,
            env=ENVIRONMENT | world | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if may_crash else None,
            text=True,
        )
        for rank, command in enumerate(commands)
    ]
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    if not may_crash and any(process.returncode for process in processes):
        sys.exit(f"{' '.join(commands[0])} failed")
    yield from (json.loads(line) for line in outputs[0].splitlines() if line.startswith("{"))


def reports(samples: int, folder: Path) -> Iterator[dict[str, Any]]:
    def worker(part: str, name: str) -> list[str]:
        return [sys.executable, str(HERE / "worker.py"), part, str(folder / name), str(samples)]

    pair = worker("pair", "pair")
    mpirun = ["mpirun", "-n", "2", "--bind-to", "none", "--oversubscribe"]
    with_mpi = available("Open MPI", "mpirun", "mpi4py")
    yield from launch(
        [[*mpirun, "--mca", "mpi_yield_when_idle", "0", *pair]] if with_mpi else [pair] * 2
    )
    if available("OpenSHMEM", "oshrun", "shmem4py"):
        command = ["oshrun", "-n", "2", sys.executable, str(HERE / "shmem_worker.py")]
        lines = list(launch([command], may_crash=True))  # It may crash at exit, after its figures.
        if not lines:
            print("Skipping OpenSHMEM: oshrun gave no figures.")
        yield from lines
    for world in (4, 8):
        yield from launch([worker("crowded", f"crowd{world}")] * world)


def microseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(times: dict[str, dict[str, float]]) -> Iterator[str]:
    yield "| Work | symmem, us | Peer | Peer, us | Ratio | Target |"
    yield "|---|--:|---|--:|--:|---|"
    for work, row in times.items():
        for peer in (peer for peer in PEERS if peer in row and "symmem" in row):
            ratio = row["symmem"] / row[peer]
            target = TARGETS.get((work, peer))
            verdict = f"{target:g}: {'met' if ratio <= target else '**missed**'}" if target else ""
            ours, theirs = microseconds(row["symmem"]), microseconds(row[peer])
            yield f"| {work} | {ours} | {peer} | {theirs} | {ratio:.2g} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=21, help="of about 20 ms each (default: 21)")
    parser.add_argument("--only", default="", help="run only the work whose name contains this")
    arguments = parser.parse_args()
    ENVIRONMENT["BENCH_ONLY"] = arguments.only

    times: dict[str, dict[str, float]] = {}
    memory: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for report in reports(arguments.samples, Path(folder)):
            memory |= report.get("memory", {})
            if "work" in report:
                times.setdefault(report["work"], {}).update(report["times"])
    print(*table(times), sep="\n")
    grown = ", ".join(f"{who} {mebibytes:.1f} MiB" for who, mebibytes in memory.items())
    print(f"\nA rank's peak memory to start up and all_reduce 16 MiB, beyond the tensor: {grown}")


if __name__ == "__main__":
    main()
