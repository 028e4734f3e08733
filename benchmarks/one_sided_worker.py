"""One of the two ranks of one_sided.py, beside MPI or OpenSHMEM, which cannot share a process."""

import itertools
import json
import statistics
import sys
import timeit
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import symmem

#: The bytes of each size, and how many calls make a sample.
SIZES = {
    "8 B": (8, 2000),
    "4 KiB": (4 << 10, 2000),
    "64 KiB": (64 << 10, 300),
    "1 MiB": (1 << 20, 30),
    "16 MiB": (16 << 20, 3),
}
PUT_SIZES, ROWS_SIZES = list(SIZES)[:4], list(SIZES)[2:]
SAMPLES = 21
ROW = 256


@dataclass
class Statements:
    """``n`` rises by one for each round trip. The other names are in ``known``."""

    known: dict[str, Any]
    signal: str
    put_with_signal: str
    wait: str
    atomics: dict[str, str]
    all_to_all_v: str = ""

    def round_trip(self, send: str) -> str:
        steps = [self.wait, send] if self.known["peer"] == 0 else [send, self.wait]
        return "\n".join(["n = next(numbers)", *steps])


def of_symmem(peer: int) -> Statements:
    inbox, words = symmem.zeros(1 << 20, dtype=torch.uint8), symmem.zeros(16, dtype=torch.int64)
    symmem.rendezvous(words)
    known = {"inbox": inbox, "hdl": symmem.rendezvous(inbox), "flag": words[0], "word": words[8]}
    return Statements(
        known | {"ops": symmem.ops, "peer": peer},
        signal="ops.signal(flag, n, peer)",
        put_with_signal="ops.put_with_signal(source, hdl, peer, flag, n)",
        wait="ops.wait_until(flag, '>=', n)",
        atomics={
            "atomic_fetch_add": "ops.atomic_fetch_add(word, 1, peer)",
            "atomic_swap": "ops.atomic_swap(word, 1, peer)",
            "atomic_compare_swap": "ops.atomic_compare_swap(word, 1, 1, peer)",
        },
        all_to_all_v="rows_.fill(0); ops.all_to_all_v(out, rows, splits)",
    )


def of_mpi() -> Statements:
    from mpi4py import MPI

    win = MPI.Win.Allocate_shared((1 << 20) + 4096, 1, comm=MPI.COMM_WORLD)
    win.Lock_all(MPI.MODE_NOCHECK)
    own = memoryview(win.tomemory()).cast("q")
    own[0] = 0
    known = {name: np.ones(1, np.int64) for name in ("value", "one", "old")}
    known |= {"MPI": MPI, "comm": MPI.COMM_WORLD, "win": win, "own": own}
    signal = "value[0] = n; win.Accumulate(value, peer, 0, MPI.REPLACE); win.Flush(peer)"
    return Statements(
        known | {"peer": 1 - MPI.COMM_WORLD.rank},
        signal=signal,
        put_with_signal=f"win.Put(source_, peer, 4096); win.Flush(peer); {signal}",
        wait="while own[0] < n: win.Sync()",
        atomics={
            "atomic_fetch_add": "win.Fetch_and_op(one, old, peer, 64, MPI.SUM); win.Flush(peer)",
            "atomic_swap": "win.Fetch_and_op(one, old, peer, 64, MPI.REPLACE); win.Flush(peer)",
            "atomic_compare_swap": "win.Compare_and_swap(one, one, old, peer, 64); win.Flush(peer)",
        },
        # It is told what it will receive, which all_to_all_v has to find out.
        all_to_all_v="plain.fill(0); comm.Alltoallv((plain, sent), (plain_out, received))",
    )


def of_openshmem() -> Statements:
    from shmem4py import shmem

    words = shmem.zeros(16, "q")
    known = {"shmem": shmem, "inbox": shmem.zeros(1 << 20, "B"), "flag": words[:1]}
    signal = "shmem.atomic_set(flag, n, peer)"
    return Statements(
        known | {"word": words[8:9], "GE": shmem.CMP.GE, "peer": 1 - shmem.my_pe()},
        signal=signal,
        # Open MPI's OpenSHMEM 1.4 has no put_signal.
        put_with_signal=f"shmem.put(inbox, source_, peer, len(source_)); shmem.fence(); {signal}",
        wait="shmem.wait_until(flag, GE, n)",
        atomics={
            "atomic_fetch_add": "shmem.atomic_fetch_add(word, 1, peer)",
            "atomic_swap": "shmem.atomic_swap(word, 1, peer)",
            "atomic_compare_swap": "shmem.atomic_compare_swap(word, 1, 1, peer)",
        },
    )


def report(call: str, size: str, steps: dict[str, tuple[str, dict[str, Any]]]) -> None:
    """The steps take turns. A sample is the slower rank's, and the first is left out."""
    calls = SIZES.get(size, SIZES["8 B"])[1]
    timers = {name: timeit.Timer(text, globals=known) for name, (text, known) in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(SAMPLES + 1):
        for name, timer in timers.items():
            dist.barrier()
            took = torch.tensor(timer.timeit(calls) / calls * 1e6)
            dist.all_reduce(took, dist.ReduceOp.MAX)
            samples[name].append(took.item())
    times = {name: statistics.median(each[1:]) for name, each in samples.items()}
    if dist.get_rank() == 0:
        print(json.dumps({"call": call, "size": size, "times": times}), flush=True)


def uneven_rows(nbytes: int, rank: int) -> dict[str, Any]:
    """Rank 0 keeps 3/8 of its rows, and rank 1 keeps 9/16."""
    count = nbytes // ROW
    matrix = np.array([[6, 10], [7, 9]]) * count // 16
    rows, out = (symmem.zeros(n, ROW, dtype=torch.uint8) for n in (count, 2 * count))
    known = {"rows": rows, "rows_": rows.numpy(), "out": out, "splits": torch.tensor(matrix[rank])}
    known |= {"plain": np.zeros(nbytes, np.uint8), "plain_out": np.zeros(2 * nbytes, np.uint8)}
    return known | {
        "sent": (ROW * matrix[rank]).tolist(),
        "received": (ROW * matrix[:, rank]).tolist(),
    }


def main(store: str, name: str) -> None:
    theirs = of_openshmem() if name == "OpenSHMEM" else of_mpi()
    peer = theirs.known["peer"]
    dist.init_process_group("symmem", init_method=f"file://{store}", rank=1 - peer, world_size=2)
    both = {"symmem": of_symmem(peer), "peer": theirs}
    for each in both.values():
        each.known["numbers"] = itertools.count(1)

    report(
        "signal",
        "",
        {who: (each.round_trip(each.signal), each.known) for who, each in both.items()},
    )
    for size in PUT_SIZES:
        source = torch.ones(SIZES[size][0], dtype=torch.uint8)
        known = {"source": source, "source_": source.numpy()}
        steps = {
            who: (each.round_trip(each.put_with_signal), each.known | known)
            for who, each in both.items()
        }
        report("put_with_signal", size, steps)
    result = ("torch.empty((), dtype=torch.int64)", {"torch": torch})
    for call in theirs.atomics:
        steps = {who: (each.atomics[call], each.known) for who, each in both.items()}
        report(call, "", steps | {"result": result})
    for size in ROWS_SIZES if theirs.all_to_all_v else ():
        known = uneven_rows(SIZES[size][0], 1 - peer)
        steps = {who: (each.all_to_all_v, each.known | known) for who, each in both.items()}
        writes = {
            f"{who}'s write": (text.partition(";")[0], known) for who, (text, _) in steps.items()
        }
        report("all_to_all_v", size, steps | writes)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
