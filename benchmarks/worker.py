"""One rank of the comparison. compare.py starts it, under mpirun where there is one.

symmem, Gloo and MPI run in the same processes, and the contenders for a piece of work take turns,
so that they meet the same machine. Rank 0 prints one line of JSON for each piece of work.
"""

import contextlib
import json
import os
import statistics
import sys
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import symmem

SIZES = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}

#: A name, each contender's statement, and the variables that those use.
Work = tuple[str, dict[str, str], dict[str, Any]]


def allocation() -> Iterator[Work]:
    ours, theirs = (f"{module}.empty(1024, dtype=torch.float32)" for module in ("symmem", "torch"))
    yield "empty and drop, 4 KiB", {"symmem": ours, "torch": theirs}, {}
    with symmem.use_mem_pool(symmem.MemPool()):
        yield "empty and drop, 4 KiB, MemPool", {"symmem": ours, "torch": theirs}, {}
    touched = {"symmem": f"{ours}.zero_()", "torch": f"{theirs}.zero_()"}
    yield "empty, write and drop, 4 KiB", touched, {}
    window = "MPI.Win.Allocate_shared(4096, comm=comm).Free()"
    yield "empty, rendezvous and drop", {"symmem": f"symmem.rendezvous({ours})", "MPI": window}, {}
    tensor = symmem.empty(1)
    barriers = {"symmem": "handle.barrier()", "MPI": "comm.Barrier()"}
    yield "handle.barrier()", barriers, {"handle": symmem.rendezvous(tensor)}


def buffers(nbytes: int, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    count, world = nbytes // dtype.itemsize, dist.get_world_size()
    made = {
        "shared": symmem.zeros(count, dtype=dtype),
        "plain": torch.zeros(count, dtype=dtype),
        "out": torch.zeros(count, dtype=dtype),
        "wide": torch.zeros(count * world, dtype=dtype),
    }
    if dtype == torch.float32:
        made |= {f"{name}_array": tensor.numpy() for name, tensor in made.items()}
    return made


MPI_ALL_REDUCE = "comm.Allreduce(MPI.IN_PLACE, plain_array)"
DIST_ALL_REDUCE = {"symmem": "dist.all_reduce(plain, group=ours)", "Gloo": "dist.all_reduce(plain)"}


def collectives() -> Iterator[Work]:
    for size, nbytes in SIZES.items():
        made = buffers(nbytes)
        direct = {"symmem": "symmem.ops.all_reduce(shared)", "MPI": MPI_ALL_REDUCE}
        yield f"ops.all_reduce, {size}", direct, made
        # Without a write between calls, each core keeps its share of both buffers in its cache.
        rewritten = {
            "symmem": f"shared_array.fill(0); {direct['symmem']}",
            "MPI": f"plain_array.fill(0); {MPI_ALL_REDUCE}",
        }
        yield f"write, then ops.all_reduce, {size}", rewritten, made
        yield f"dist.all_reduce, {size}", DIST_ALL_REDUCE | {"MPI": MPI_ALL_REDUCE}, made
    made = buffers(1 << 20)
    gathers = {
        "symmem": "symmem.ops.all_gather(wide, shared)",
        "MPI": "comm.Allgather(plain_array, wide_array)",
        "Gloo": "dist.all_gather(list(wide.chunk(dist.get_world_size())), plain)",
    }
    yield "ops.all_gather, 1 MiB", gathers, made
    swaps = {
        "symmem": "symmem.ops.all_to_all(out, shared)",
        "MPI": "comm.Alltoall(plain_array, out_array)",
        "Gloo": "dist.all_to_all_single(out, plain)",
    }
    yield "ops.all_to_all, 1 MiB", swaps, made


def narrow_floats() -> Iterator[Work]:
    """Each is beside the same call on as many bytes of float32."""
    calls = {
        "ops": "symmem.ops.all_reduce({}['shared'])",
        "dist": "dist.all_reduce({}['plain'], group=ours)",
    }
    for dtype in ("bfloat16", "float16"):
        for size, nbytes in list(SIZES.items())[1:]:
            made = {"narrow": buffers(nbytes, getattr(torch, dtype)), "wide": buffers(nbytes)}
            for module, call in calls.items():
                statements = {"symmem": call.format("narrow"), "float32": call.format("wide")}
                yield f"{module}.all_reduce, {dtype}, {size}", statements, made


def training(ours: dist.ProcessGroup) -> Iterator[Work]:
    def stepper(group: dist.ProcessGroup | None) -> Any:
        layers = [
            layer for _ in range(4) for layer in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())
        ]
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*layers), process_group=group
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        batch = torch.randn(32, 1024)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    steps = {"over_symmem": stepper(ours), "over_gloo": stepper(None)}
    yield "DDP step, 4M parameters", {"symmem": "over_symmem()", "Gloo": "over_gloo()"}, steps


def crowded() -> Iterator[Work]:
    for size, nbytes in SIZES.items():
        yield (
            f"dist.all_reduce, {size}, {dist.get_world_size()} ranks",
            DIST_ALL_REDUCE,
            buffers(nbytes),
        )


def measure(work: Work, common: dict[str, Any], samples: int) -> dict[str, float]:
    """Each contender's median time in microseconds, a sample being its slowest rank's."""
    _, statements, variables = work
    timers = {
        who: timeit.Timer(statement, globals=common | variables)
        for who, statement in statements.items()
        if who != "MPI" or "comm" in common
    }

    def sample(timer: timeit.Timer, repeats: int) -> float:
        timer.timeit(1)  # Lines the ranks up, and brings the buffers into the caches.
        seconds = torch.tensor(timer.timeit(repeats) / repeats, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX, group=common["ours"])
        return seconds.item()

    repeats = {}
    for who, timer in timers.items():
        repeats[who] = 3
        for _ in range(2):
            repeats[who] = max(3, min(int(0.02 / sample(timer, repeats[who])), 50_000))
    rounds = [
        {who: sample(timer, repeats[who]) for who, timer in timers.items()} for _ in range(samples)
    ]
    return {who: statistics.median(each[who] for each in rounds) * 1e6 for who in timers}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@contextlib.contextmanager
def peak_growth(into: dict[str, float], who: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident("VmRSS")
    yield
    into[who] = (resident("VmHWM") - before) / 2**20


def main() -> None:
    part, store, samples = sys.argv[1], sys.argv[2], int(sys.argv[3])
    under_mpirun = "OMPI_COMM_WORLD_RANK" in os.environ
    rank = int(os.environ["OMPI_COMM_WORLD_RANK" if under_mpirun else "RANK"])
    world = int(os.environ["OMPI_COMM_WORLD_SIZE" if under_mpirun else "WORLD_SIZE"])
    common: dict[str, Any] = {"torch": torch, "dist": dist, "symmem": symmem}

    memory: dict[str, float] = {}
    large = torch.zeros(4 << 20)
    with peak_growth(memory, "Gloo"):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
        dist.all_reduce(large)
    with peak_growth(memory, "symmem"):
        common["ours"] = dist.new_group(backend="symmem")
        dist.all_reduce(large, group=common["ours"])
    if under_mpirun:
        with peak_growth(memory, "MPI"):
            from mpi4py import MPI

            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, large.numpy())
        common |= {"MPI": MPI, "comm": MPI.COMM_WORLD}

    def report(line: dict[str, Any]) -> None:
        if rank == 0:
            print(json.dumps(line), flush=True)

    def run(works: Iterator[Work]) -> None:
        for work in works:
            if os.environ.get("BENCH_ONLY", "") in work[0]:
                report({"work": work[0], "times": measure(work, common, samples)})

    if part == "crowded":
        run(crowded())
    else:
        report({"memory": memory})
        run(training(common["ours"]))
        # As mpirun would; but only this thread, so that Gloo's workers can go where they like.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        run(allocation())
        run(collectives())
        run(narrow_floats())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
