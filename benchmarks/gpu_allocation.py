"""Times allocation on GPUs, beside torch's own NVSHMEM back end.

    python benchmarks/gpu_allocation.py [--ranks N] [--repeats N]

Each contender gets processes of its own, one on each card. A step allocates a tensor, perhaps
makes its rendezvous, and drops it. The last column is how much less free memory the driver reports
after the steps of that row.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_api

import symmem
from symmem.testing import RankError, run_ranks

MIB = 1 << 20
SIZES = [4096, MIB, 64 * MIB]
CONTENDERS = ["symmem", "symmem with a MemPool", "torch (NVSHMEM)"]
WARM_UP = 3

#: Bytes, with a rendezvous or not, the median step in seconds, and the bytes lost.
Row = tuple[int, bool, float, int]


def measure(contender: str, repeats: int, free_memory: Callable[[], int]) -> list[Row]:
    """In a rank whose device is set."""
    api: Any = torch_api if contender.startswith("torch") else symmem
    api.set_backend("NVSHMEM")
    pool = symmem.MemPool("cuda") if "MemPool" in contender else None

    def step(size: int, rendezvous: bool) -> float:
        start = time.perf_counter()
        tensor = api.empty(size, dtype=torch.uint8, device="cuda")
        if rendezvous:
            api.rendezvous(tensor, dist.group.WORLD)
        del tensor
        return time.perf_counter() - start

    rows = []
    with symmem.use_mem_pool(pool) if pool else contextlib.nullcontext():
        for size in SIZES:
            for rendezvous in (False, True):
                for _ in range(WARM_UP):
                    step(size, rendezvous)
                before = free_memory()
                median = statistics.median(step(size, rendezvous) for _ in range(repeats))
                rows.append((size, rendezvous, median, before - free_memory()))
    return rows


def on_rank(rank: int, contender: str, repeats: int) -> list[Row]:
    if contender.startswith("torch"):  # symmem chooses these by itself on one host.
        os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
    torch.cuda.set_device(rank)
    return measure(contender, repeats, lambda: torch.cuda.mem_get_info()[0])


def show(contender: str, rows: list[Row]) -> None:
    for size, rendezvous, median, lost in rows:
        steps = "empty + rendezvous" if rendezvous else "empty"
        print(f"{contender:<24}{steps:<20}{size:>10}{median * 1e6:>12.1f}{lost / MIB:>10.0f}")


def main() -> int:
    parser = argparse.ArgumentParser(description="Times allocation on GPUs.")
    parser.add_argument("--ranks", type=int, help="default: one on each card")
    parser.add_argument("--repeats", type=int, default=50)
    arguments = parser.parse_args()
    if not symmem.is_nvshmem_available():
        print("skipped: the NVSHMEM back end cannot run here; `symmem doctor` says why")
        return 0
    cards = torch.cuda.device_count()
    ranks = cards if arguments.ranks is None else arguments.ranks
    if not 1 <= ranks <= cards or arguments.repeats < 1:
        parser.error(f"--ranks must be from 1 to {cards}, and --repeats at least 1")

    print(f"{ranks} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':<44}{'bytes':>10}{'median us':>12}{'MiB lost':>10}")
    for contender in CONTENDERS:
        try:
            show(contender, run_ranks(on_rank, ranks, contender, arguments.repeats, timeout=120)[0])
        except RankError as error:
            print(f"{contender} failed: {error}")
            if contender.startswith("symmem"):
                return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
