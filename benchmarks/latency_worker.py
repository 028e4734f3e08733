"""One of the two ranks of latency.py. Rank 0 prints a line of JSON for each sample."""

import json
import sys
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from mpi4py import MPI
from placement import PLACEMENTS, Probe, placement_of

import symmem

#: The bytes of each size, and how many calls make a sample.
SIZES = {
    "64 B": (64, 300),
    "4 KiB": (4 << 10, 300),
    "64 KiB": (64 << 10, 100),
    "1 MiB": (1 << 20, 20),
    "16 MiB": (16 << 20, 2),
}

#: Each contender makes this many calls before its first sample in each placement.
WARM_UP_CALLS = 100

#: Sampling stops early once every case has this many in each placement.
ENOUGH_SAMPLES = 31

comm = MPI.COMM_WORLD
peer = 1 - comm.rank


def in_turn(send: str, receive: str) -> str:
    return f"{receive}; {send}" if comm.rank else f"{send}; {receive}"


ALL_REDUCE = "dist.all_reduce(whole, group=group)"
MPI_ALL_REDUCE = "comm.Allreduce(MPI.IN_PLACE, whole_)"
ASYNC = "dist.all_reduce(whole, group=group, async_op=True)"

#: For each call: the array that it reads, torch's statement, and MPI's.
CALLS = {
    "all_reduce": ("whole_", ALL_REDUCE, MPI_ALL_REDUCE),
    "the same, async, then wait": (
        "whole_",
        f"{ASYNC}.wait()",
        "comm.Iallreduce(MPI.IN_PLACE, whole_).Wait()",
    ),
    "broadcast": ("whole_", "dist.broadcast(whole, 0, group=group)", "comm.Bcast(whole_, 0)"),
    "all_gather": (
        "half_",
        "dist.all_gather_single(out, half, group=group)",
        "comm.Allgather(half_, out_)",
    ),
    "reduce_scatter": (
        "whole_",
        "dist.reduce_scatter_single(half, whole, group=group)",
        "comm.Reduce_scatter_block(whole_, half_)",
    ),
    "all_to_all": (
        "whole_",
        "dist.all_to_all_single(out, whole, group=group)",
        "comm.Alltoall(whole_, out_)",
    ),
    "send and recv, there and back": (
        "whole_",
        in_turn("dist.send(whole, peer, group)", "dist.recv(whole, peer, group)"),
        in_turn("comm.Send(whole_, peer)", "comm.Recv(whole_, peer)"),
    ),
}

EXTRAS = {
    "A future": f"{ASYNC}.get_future().wait()",
    "A functional collective": "ops.wait_tensor(ops.all_reduce_(whole, 'sum', '0'))",
}


def variables(nbytes: int, group: dist.ProcessGroup) -> dict[str, Any]:
    count = nbytes // 4
    made = {"whole": torch.zeros(count), "out": torch.zeros(count), "half": torch.zeros(count // 2)}
    made["shared"] = symmem.zeros(count)
    arrays = {f"{name}_": tensor.numpy() for name, tensor in made.items()}
    others = {"group": group, "ops": torch.ops._c10d_functional, "symmem": symmem}
    return globals() | made | arrays | others


@dataclass
class Case:
    """One cell of a table. Each step is a statement and its variables."""

    table: str
    call: str
    size: str
    calls: int
    steps: dict[str, tuple[str, dict[str, Any]]]

    def __post_init__(self) -> None:
        self.timers = {
            name: timeit.Timer(text, globals=known) for name, (text, known) in self.steps.items()
        }

    def warm_up(self) -> None:
        for timer in self.timers.values():
            timer.timeit(WARM_UP_CALLS)

    def sample(self, probe: Probe) -> dict[str, Any]:
        """The steps take turns, between probes. A step's time is that of the slower rank."""
        times, round_trips = {}, [probe.round_trip()]
        for name, timer in self.timers.items():
            timer.timeit(1)  # Lines the ranks up, and brings the buffers into the caches.
            times[name] = comm.allreduce(timer.timeit(self.calls) / self.calls * 1e6, MPI.MAX)
            round_trips.append(probe.round_trip())
        cell = {"table": self.table, "call": self.call, "size": self.size}
        return cell | {"times": times, "round_trips": round_trips}


def cases() -> Iterator[Case]:
    world = dist.group.WORLD
    sized = {size: variables(nbytes, world) for size, (nbytes, _) in SIZES.items()}
    # The fake backend copies some outputs, so its cost is taken at the smallest size.
    small, fake = sized["64 B"], variables(64, dist.new_group(backend="fake"))
    for call, (source, ours, theirs) in CALLS.items():
        write = f"{source}.fill(0)"
        for size, known in sized.items():
            texts = {"symmem": f"{write}; {ours}", "MPI": f"{write}; {theirs}", "write": write}
            steps = {name: (text, known) for name, text in texts.items()}
            yield Case("backend", call, size, SIZES[size][1], steps | {"torch": (ours, fake)})
    barrier = "dist.barrier(group)"
    steps = {"symmem": (barrier, small), "torch": (barrier, fake), "MPI": ("comm.Barrier()", small)}
    yield Case("backend", "barrier", "64 B", 500, steps)
    for size, known in sized.items():
        texts = {
            "symmem": "shared_.fill(0); symmem.ops.all_reduce(shared)",
            "MPI": f"whole_.fill(0); {MPI_ALL_REDUCE}",
            "write": "whole_.fill(0)",
        }
        steps = {name: (text, known) for name, text in texts.items()}
        yield Case("symmetric", "ops.all_reduce, symmetric", size, SIZES[size][1], steps)
    for call, ours in EXTRAS.items():
        steps = {"symmem": (ours, small), "synchronous": (ALL_REDUCE, small)}
        yield Case("extra", call, "64 B", 300, steps)


def main(folder: str, only: str, seconds: str, *cores: str) -> None:
    store = f"file://{folder}/store"
    dist.init_process_group("symmem", init_method=store, rank=comm.rank, world_size=2)
    chosen = [case for case in cases() if only in f"{case.call} {case.size}"]
    if not chosen:
        sys.exit(f"No call or size contains {only!r}.")
    probe = Probe(Path(folder), comm.rank, int(cores[comm.rank]))
    end = time.monotonic() + float(seconds)
    counts = {(number, where): 0 for number in range(len(chosen)) for where in PLACEMENTS}
    while comm.bcast(time.monotonic() < end and min(counts.values()) <= ENOUGH_SAMPLES):
        for number, case in enumerate(chosen):
            sample = case.sample(probe)
            if where := comm.bcast(placement_of(*sample["round_trips"])):
                counts[number, where] += 1
                if counts[number, where] == 1:
                    case.warm_up()
                    where = None
            if comm.rank == 0:
                print(json.dumps(sample | {"placement": where}))
        time.sleep(0.25)  # A hypervisor is likeliest to move cores that are idle.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
