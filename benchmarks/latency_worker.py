"""One of the two ranks of latency.py. Rank 0 prints a line of JSON for each call and size."""

import json
import statistics
import sys
import timeit
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from mpi4py import MPI

import symmem  # noqa: F401

#: The bytes of each size, and how many calls make a sample.
SIZES = {
    "64 B": (64, 300),
    "4 KiB": (4 << 10, 300),
    "64 KiB": (64 << 10, 100),
    "1 MiB": (1 << 20, 20),
    "16 MiB": (16 << 20, 2),
}
SAMPLES = 15

comm = MPI.COMM_WORLD
peer = 1 - comm.rank


def in_turn(send: str, receive: str) -> str:
    return f"{receive}; {send}" if comm.rank else f"{send}; {receive}"


ALL_REDUCE = "dist.all_reduce(whole, group=group)"
ASYNC = "dist.all_reduce(whole, group=group, async_op=True)"

#: For each call: the array that it reads, torch's statement, and MPI's.
CALLS = {
    "all_reduce": ("whole_", ALL_REDUCE, "comm.Allreduce(MPI.IN_PLACE, whole_)"),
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
    arrays = {f"{name}_": tensor.numpy() for name, tensor in made.items()}
    return globals() | made | arrays | {"group": group, "ops": torch.ops._c10d_functional}


def medians(steps: dict[str, tuple[str, dict[str, Any]]], calls: int) -> dict[str, float]:
    """The steps take turns. A sample is the slower rank's, and the first is left out."""
    timers = {name: timeit.Timer(text, globals=known) for name, (text, known) in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(SAMPLES + 1):
        for name, timer in timers.items():
            comm.Barrier()
            samples[name].append(comm.allreduce(timer.timeit(calls) / calls * 1e6, MPI.MAX))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def say(call: str, size: str, times: dict[str, float]) -> None:
    if comm.rank == 0:
        print(json.dumps({"call": call, "size": size, "times": times}), flush=True)


def main(store: str, only: str) -> None:
    dist.init_process_group("symmem", init_method=f"file://{store}", rank=comm.rank, world_size=2)
    world = dist.group.WORLD
    # The fake backend copies some outputs, so its cost is taken at the smallest size.
    small, fake = variables(64, world), variables(64, dist.new_group(backend="fake"))
    for call, (source, ours, theirs) in CALLS.items():
        overhead = float("inf")
        for size, (nbytes, calls) in SIZES.items() if only in call else ():
            known, write = variables(nbytes, world), f"{source}.fill(0)"
            steps = {"symmem": f"{write}; {ours}", "MPI": f"{write}; {theirs}", "write": write}
            times = medians(
                {n: (s, known) for n, s in steps.items()} | {"torch": (ours, fake)}, calls
            )
            # Large calls empty the caches, which would make torch's overhead look larger.
            overhead = min(overhead, times["torch"]) if nbytes > 64 << 10 else times["torch"]
            alone = {name: times[name] - times["write"] for name in ("symmem", "MPI")}
            say(call, size, alone | {"torch": overhead})
    if only in "barrier":
        barrier = "dist.barrier(group)"
        steps = {
            "symmem": (barrier, small),
            "torch": (barrier, fake),
            "MPI": ("comm.Barrier()", small),
        }
        say("barrier", "", medians(steps, 500))
    for call, ours in EXTRAS.items():
        if only in call:
            steps = {"symmem": (ours, small), "synchronous": (ALL_REDUCE, small)}
            say(call, "extra", medians(steps, 300) | {"MPI": 0})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
