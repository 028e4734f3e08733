"""Counts what one warm call costs on CUDA. It needs no GPU: two ranks run over the tests' double.

    python benchmarks/gpu_calls.py [--json]

Launches, waits for the device and calls into NVSHMEM are the double's own counts. Rounds on the
host never reach the double, so the group counts those.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

import symmem
from symmem import ops

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.backends.nvshmem import rig

RANKS = 2
PIECE = 512  # float32, so 2 KiB.

Row = dict[str, object]


def count(rank: int) -> list[Row]:
    symmem.init("cuda", early_checks=False)
    piece = symmem.zeros(PIECE, dtype=torch.float32, device="cuda")
    whole, other = (
        symmem.zeros(RANKS * PIECE, dtype=torch.float32, device="cuda") for _ in range(2)
    )
    calls = {
        "all_reduce": lambda: ops.all_reduce(piece),
        "all_gather": lambda: ops.all_gather(whole, piece),
        "reduce_scatter": lambda: ops.reduce_scatter(piece, whole),
        "all_to_all": lambda: ops.all_to_all(other, whole),
        "broadcast": lambda: ops.broadcast(piece, 0),
        "pooled_empty": lambda: symmem.empty(PIECE, device="cuda"),
    }
    rows: list[Row] = []
    with symmem.use_mem_pool(symmem.MemPool("cuda")):
        for name, call in calls.items():
            call()
            rows.append({"call": name, **rig.costs(call)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Counts what one warm call costs on CUDA.")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    as_json = parser.parse_args().json
    rows = rig.run_audited(count, RANKS)[0]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    print("| Call | Launches | Rounds on the host | Waits for the device | Calls into NVSHMEM |")
    print("|---|--:|--:|--:|--:|")
    for row in rows:
        print("|", " | ".join(map(str, row.values())), "|")


if __name__ == "__main__":
    main()
