"""Times symmem's collective kernels on GPUs, beside NCCL and torch's one-shot and two-shot.

    python benchmarks/gpu_collectives.py [--ranks N] [--repeats N]

Each contender gets processes of its own. A figure is the time of one call in a replayed CUDA graph,
in bfloat16, on the slowest rank. The goal is a ratio of at most 1 to the best peer. With one card,
two ranks share it: NCCL refuses that, and the times are mostly those of taking turns.
"""

import argparse
import functools
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_api

import symmem
from symmem import ops
from symmem.testing import RankError, run_ranks

SIZES = [2 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20, 128 << 20]
CONTENDERS = ["symmem", "NCCL", "one-shot", "two-shot"]
SAMPLES = 5

Call = Callable[[], object]
#: By the call's name and the bytes of its larger operand: seconds.
Times = dict[tuple[str, int], float]


def calls_of(contender: str, nbytes: int, group: Any) -> dict[str, Call]:
    ranks = dist.get_world_size()
    count = nbytes // 2 // (8 * ranks) * 8
    api: Any = {"symmem": symmem, "NCCL": torch}.get(contender, torch_api)
    piece, whole, other = (
        api.empty(size, dtype=torch.bfloat16, device="cuda").zero_()
        for size in (count, ranks * count, ranks * count)
    )
    if contender == "symmem":
        return {
            "all_reduce": lambda: ops.all_reduce(whole),
            "all_gather": lambda: ops.all_gather(whole, piece),
            "reduce_scatter": lambda: ops.reduce_scatter(piece, whole),
            "all_to_all": lambda: ops.all_to_all(other, whole),
            "broadcast": lambda: ops.broadcast(whole, 0),
        }
    if contender == "NCCL":
        return {
            "all_reduce": lambda: dist.all_reduce(whole, group=group),
            "all_gather": lambda: dist.all_gather_into_tensor(whole, piece, group),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(piece, whole, group=group),
            "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
            "broadcast": lambda: dist.broadcast(whole, 0, group),
        }
    torch_api.rendezvous(whole, group)
    name = "one_shot_all_reduce" if contender == "one-shot" else "two_shot_all_reduce_"
    return {"all_reduce": lambda: getattr(torch.ops.symm_mem, name)(whole, "sum", group.group_name)}


def time_in_a_graph(call: Call, repeats: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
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


def measure(contender: str, sizes: list[int], timer: Callable[[Call], float]) -> Times:
    """In a rank whose device is set."""
    group = dist.new_group(backend="nccl") if contender == "NCCL" else dist.group.WORLD
    if contender == "symmem":
        symmem.init("cuda", early_checks=False)
    times = {}
    for nbytes in sizes:
        for name, call in calls_of(contender, nbytes, group).items():
            call()
            times[name, nbytes] = timer(call)
    return times


def on_rank(rank: int, contender: str, repeats: int) -> Times:
    os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
    os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if dist.get_world_size() > torch.cuda.device_count():
        os.environ.setdefault("NVSHMEM_DISABLE_NVLS", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return measure(contender, SIZES, functools.partial(time_in_a_graph, repeats=repeats))


def table(times: dict[str, Times]) -> str:
    lines = [
        f"| Call | Bytes | {', us | '.join(CONTENDERS)}, us | Ratio to the best |",
        "|---|--:|" + "--:|" * (len(CONTENDERS) + 1),
    ]
    for key in sorted(times["symmem"]):
        ours, *peers = cells = [times.get(contender, {}).get(key) for contender in CONTENDERS]
        best = min(filter(None, peers), default=None)
        ratio = f"{ours / best:.2f}{' **missed**' * (ours > best)}" if ours and best else ""
        shown = [f"{cell * 1e6:.1f}" if cell else "" for cell in cells]
        lines.append(f"| {key[0]} | {key[1]:,} | {' | '.join(shown)} | {ratio} |")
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
    for contender in CONTENDERS:
        if contender == "NCCL" and ranks > cards:
            print("Skipping NCCL: it needs a card for each rank.")
            continue
        try:
            by_rank = run_ranks(on_rank, ranks, contender, arguments.repeats, timeout=130)
            times[contender] = {key: max(each[key] for each in by_rank) for key in by_rank[0]}
        except RankError as error:
            print(f"{contender} failed: {error}")
            if contender == "symmem":
                return 1
    print(table(times))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
