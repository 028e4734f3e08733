"""Times symmem's collectives on GPUs, beside NCCL and torch's symmetric-memory kernels.

    python benchmarks/gpu_collectives.py [--ranks N] [--repeats N]

Each contender gets processes of its own, and default settings. A figure is the time of one call in
bfloat16, on the slowest rank: in a replayed CUDA graph, and as an eager call among others in a row.

    symmem              symmem.ops, on symmetric tensors
    symmem, ordinary    torch.distributed over "cuda:symmem", on ordinary tensors, as DDP has
    NCCL                torch.distributed over NCCL, on ordinary tensors
    NCCL, registered    the same, on NCCL's own memory, registered as symmetric
    one-shot, two-shot, multimem    torch.ops.symm_mem, on torch's own symmetric memory

The goals are ratios of at most 1: of symmem to the best peer, and on ordinary tensors to NCCL. With
one card, two ranks share it: NCCL refuses that, and the times are mostly those of taking turns.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_api

import symmem
from symmem import ops
from symmem.testing import RankError, run_ranks

SIZES = [2 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20, 128 << 20]
OURS = ["symmem", "symmem, ordinary"]
PEERS = ["NCCL", "NCCL, registered", "one-shot", "two-shot", "multimem"]
SAMPLES = 5

Call = Callable[[], object]
#: By their names. They are made for the bytes of the larger operand.
Calls = dict[str, Call]
#: By the timer's name, the call's name and those bytes: seconds.
Times = dict[tuple[str, str, int], float]


def operands(zeros: Callable[..., torch.Tensor], nbytes: int) -> list[torch.Tensor]:
    """One rank's piece, and two tensors with a piece for each rank."""
    ranks = dist.get_world_size()
    count = nbytes // 2 // (8 * ranks) * 8
    return [zeros(size, dtype=torch.bfloat16) for size in (count, ranks * count, ranks * count)]


def symmetric_calls(nbytes: int) -> Calls:
    piece, whole, other = operands(functools.partial(symmem.zeros, device="cuda"), nbytes)
    return {
        "all_reduce": lambda: ops.all_reduce(whole),
        "all_gather": lambda: ops.all_gather(whole, piece),
        "reduce_scatter": lambda: ops.reduce_scatter(piece, whole),
        "all_to_all": lambda: ops.all_to_all(other, whole),
        "broadcast": lambda: ops.broadcast(whole, 0),
    }


def calls_in(group: Any, zeros: Callable[..., torch.Tensor], nbytes: int) -> Calls:
    piece, whole, other = operands(zeros, nbytes)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: gather(whole, piece, group),
        "reduce_scatter": lambda: scatter(piece, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
    }


def registered_calls(group: Any, pools: list[object], nbytes: int) -> Calls:
    """``pools`` keeps the memory, since NCCL must not lose what is registered."""
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)  # It makes the communicator.
    backend = group._get_backend(torch.device("cuda"))
    pools.append(pool := torch.cuda.MemPool(backend.mem_allocator))
    with torch.cuda.use_mem_pool(pool):
        calls = calls_in(group, functools.partial(torch.zeros, device="cuda"), nbytes)
    backend.register_mem_pool(pool, symm=True)
    return calls


def torchs_calls(contender: str, nbytes: int) -> Calls:
    def zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch_api.empty(size, dtype=dtype, device="cuda").zero_()

    piece, whole, _ = operands(zeros, nbytes)
    kernels, name = torch.ops.symm_mem, dist.group.WORLD.group_name
    handle = torch_api.rendezvous(whole, name)
    if contender == "one-shot":
        return {"all_reduce": lambda: kernels.one_shot_all_reduce(whole, "sum", name)}
    if contender == "two-shot":
        return {"all_reduce": lambda: kernels.two_shot_all_reduce_(whole, "sum", name)}
    if not handle.multicast_ptr:
        return {}
    return {
        "all_reduce": lambda: kernels.multimem_all_reduce_(whole, "sum", name),
        "all_gather": lambda: kernels.multimem_all_gather_out(piece, name, whole),
    }


def calls_of(contender: str) -> Callable[[int], Calls]:
    ordinary = functools.partial(torch.zeros, device="cuda")
    if contender == "symmem":
        return symmetric_calls
    if contender == "symmem, ordinary":
        return functools.partial(calls_in, dist.new_group(backend="cuda:symmem"), ordinary)
    if contender == "NCCL":
        return functools.partial(calls_in, dist.new_group(backend="nccl"), ordinary)
    if contender == "NCCL, registered":
        return functools.partial(registered_calls, dist.new_group(backend="nccl"), [])
    return functools.partial(torchs_calls, contender)


def time_in_a_graph(call: Call, repeats: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(repeats):
            call()
    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # It brings the ranks into step.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1000 / repeats)
    return statistics.median(samples)


def time_eagerly(call: Call, repeats: int) -> float:
    """By the host's clock, so that its own work and its rounds count."""
    samples = []
    for _ in range(SAMPLES):
        call()  # It brings the ranks into step.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / repeats)
    return statistics.median(samples)


TIMERS = {"Eager calls": time_eagerly, "In a CUDA graph": time_in_a_graph}


def measure(
    calls: Callable[[int], Calls], sizes: list[int], timers: dict[str, Callable[[Call], float]]
) -> Times:
    """In a rank whose device is set."""
    times = {}
    for nbytes in sizes:
        for name, call in calls(nbytes).items():
            call()
            for way, timer in timers.items():
                times[way, name, nbytes] = timer(call)
    return times


def on_rank(rank: int, contender: str, repeats: int) -> Times:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if dist.get_world_size() > torch.cuda.device_count():
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    timers = {way: functools.partial(timer, repeats=repeats) for way, timer in TIMERS.items()}
    return measure(calls_of(contender), SIZES, timers)


def ratio(ours: float | None, peers: list[float | None]) -> str:
    best = min(filter(None, peers), default=None)
    return f"{ours / best:.2f}{' **missed**' * (ours > best)}" if ours and best else ""


def table(times: dict[str, Times], way: str) -> str:
    columns = [*OURS, *PEERS, "symmem / best peer", "ordinary / NCCL"]
    lines = [f"| Call | Bytes | {' | '.join(columns)} |", "|---|--:|" + "--:|" * len(columns)]
    for key in sorted({key for each in times.values() for key in each if key[0] == way}):
        ours, ordinary, *peers = cells = [times.get(each, {}).get(key) for each in OURS + PEERS]
        shown = [f"{cell * 1e6:.1f}" if cell else "" for cell in cells]
        shown += [ratio(ours, peers), ratio(ordinary, peers[:1])]
        lines.append(f"| {key[1]} | {key[2]:,} | {' | '.join(shown)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description="Times collectives on GPUs.")
    parser.add_argument("--ranks", type=int, help="default: one on each card, and at least 2")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    if not symmem.is_nvshmem_available():
        print("skipped: the NVSHMEM back end cannot run here; `symmem doctor` says why")
        return 0
    cards = torch.cuda.device_count()
    ranks = max(cards, 2) if arguments.ranks is None else arguments.ranks
    if not 2 <= ranks <= max(cards, 2) or arguments.repeats < 1:
        parser.error(f"--ranks must be from 2 to {max(cards, 2)}, and --repeats at least 1")

    print(f"{ranks} ranks on {cards} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    times: dict[str, Times] = {}
    for contender in OURS + PEERS:
        if contender.startswith(("NCCL", "multimem")) and ranks > cards:
            print(f"Skipping {contender}: it needs a card for each rank.")
            continue
        try:
            by_rank = run_ranks(on_rank, ranks, contender, arguments.repeats, timeout=130)
        except RankError as error:
            print(f"{contender} failed: {error}")
            continue
        times[contender] = {key: max(each[key] for each in by_rank) for key in by_rank[0]}
        if not times[contender]:
            print(f"Skipping {contender}: these GPUs have no multicast.")
    for way in TIMERS:
        print(f"\n{way}, in microseconds:\n\n{table(times, way)}")
    return 0 if all(contender in times for contender in OURS) else 1


if __name__ == "__main__":
    raise SystemExit(main())
