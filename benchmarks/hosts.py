"""Times the "symmem" backend beside plain Gloo, on two hosts of two ranks.

The hosts are network namespaces, so it needs root. Run it as `python -m benchmarks.hosts`.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from tests.support import hosts

#: The bytes of each size, and how many calls make a sample.
SIZES = {"16 B": (16, 50), "64 KiB": (64 << 10, 25), "16 MiB": (16 << 20, 2)}
#: The most that each call's time should be, as a multiple of Gloo's.
TARGETS = {"all_reduce": 0.8} | dict.fromkeys(
    (
        "reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "gather",
        "scatter",
        "send and recv",
        "barrier",
    ),
    1.1,
)
SAMPLES = 7


def ratio(call: str, nbytes: int, repeats: int, gloo: dist.ProcessGroup) -> float:
    tensor, out = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4)
    rank, size = dist.get_rank(), dist.get_world_size()
    piece = torch.zeros(nbytes // 4 // size)
    at_root = list(out.chunk(size)) if rank == 0 else None
    across = (rank + size // 2) % size
    there_and_back = (dist.send, dist.recv) if rank < across else (dist.recv, dist.send)
    step: Callable[[dist.ProcessGroup | None], object] = {
        "all_reduce": lambda group: dist.all_reduce(tensor, group=group),
        "broadcast": lambda group: dist.broadcast(tensor, 0, group=group),
        "all_to_all": lambda group: dist.all_to_all_single(out, tensor, group=group),
        "reduce": lambda group: dist.reduce(tensor, 0, group=group),
        "all_gather": lambda group: dist.all_gather_single(out, piece, group=group),
        "reduce_scatter": lambda group: dist.reduce_scatter_single(piece, tensor, group=group),
        "gather": lambda group: dist.gather(piece, at_root, 0, group),
        "scatter": lambda group: dist.scatter(piece, at_root, 0, group),
        "send and recv": lambda group: [each(tensor, across, group) for each in there_and_back],
        "barrier": dist.barrier,
    }[call]

    def sample(group: dist.ProcessGroup | None) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            step(group)
        dist.barrier()
        return time.perf_counter() - start

    ours, theirs = zip(*((sample(None), sample(gloo)) for _ in range(SAMPLES)), strict=True)
    return statistics.median(ours) / statistics.median(theirs)


def measure(rank: int, join: Callable[[], None]) -> dict[str, list[float]]:
    join()
    gloo = dist.new_group(backend="gloo")
    return {call: [ratio(call, *size, gloo) for size in SIZES.values()] for call in TARGETS}


def main() -> None:
    try:
        with hosts.two_namespaces() as names:
            ratios = hosts.run_on_hosts(names, measure, "aabb", timeout=600)[0]
    except hosts.NoNamespaces as why:
        print(f"Skipping several hosts: {why}.")
        return
    print(f"| Call | {' | '.join(SIZES)} | Target |\n|---|{'--:|' * (len(SIZES) + 1)}")
    for call, target in TARGETS.items():
        cells = (f"{each:.2f}" if each <= target else f"**{each:.2f}**" for each in ratios[call])
        print(f"| {call} | {' | '.join(cells)} | {target} |")


if __name__ == "__main__":
    main()
