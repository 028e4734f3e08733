"""Times the collective kernel on one GPU, among ranks simulated on the streams of one process.

    python benchmarks/gpu_simulated_ranks.py [--ranks N ...]

No link is involved, so this shows what the barriers and the staging cost, and not what several
cards would give. A figure is the time of one call in a replayed CUDA graph, in float32. The peer is
torch computing the same outputs on one stream, with no ranks to wait for.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.backends.nvshmem.simulation import A_QUEUE_FOR_EACH_STREAM, CALLS, Simulation, expected

SIZES = [2 << 10, 512 << 10, 8 << 20, 64 << 20]
REPEATS = 10
SAMPLES = 5

#: Queues one rank's part of a call on that rank's stream.
Part = Callable[[int], object]
#: Runs the parts of all these streams' ranks at least once, and gives the seconds of a call.
Timer = Callable[[list[Any], Part], float]
#: Ranks, call and the bytes of a rank's larger operand; then seconds direct, staged and in torch.
Row = tuple[int, str, int, float, float, float]


def time_in_graphs(streams: list[Any], part: Part) -> float:
    """Each rank has a graph of its own, since the branches of one graph need not run at once."""
    torch.cuda.synchronize()
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    for rank, (stream, graph) in enumerate(zip(streams, graphs, strict=True)):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(REPEATS):
                part(rank)

    def replay() -> None:
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()

    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()  # It brings the ranks into step.
        start.record(streams[0])
        replay()
        end.record(streams[0])
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end) / 1000 / REPEATS)
    return statistics.median(samples)


def measure_call(simulation: Simulation, name: str, nbytes: int, timer: Timer, device: str) -> Row:
    ranks = simulation.ranks
    piece = nbytes // 4 // (1 if name in ("all_reduce", "broadcast") else ranks) // 4 * 4
    outputs, inputs = simulation.operands(name, piece, device)
    times = []
    for counterparts in (True, False):
        # A sum that is repeated in place stays put only if its elements are 0 or infinite.
        inputs.zero_()[0, ::2] = torch.inf
        right = expected(name, inputs.clone())
        part = functools.partial(simulation.launch, name, outputs, inputs, counterparts)
        times.append(timer(simulation.streams, part))
        assert torch.equal(outputs, right), f"{name} gave a wrong result"
    results = torch.empty_like(outputs)
    alone = timer(simulation.streams[:1], lambda _: results.copy_(expected(name, inputs)))
    return ranks, name, nbytes, times[0], times[1], alone


def measure(ranks: int, sizes: list[int], timer: Timer, device: str) -> list[Row]:
    simulation = Simulation(ranks)
    return [measure_call(simulation, name, size, timer, device) for name in CALLS for size in sizes]


def table(rows: list[Row]) -> str:
    lines = [
        "| Ranks | Call | Bytes | Direct, us | Staged, us | torch, us | Direct / torch "
        "| Staged / torch |",
        "|--:|---|" + "--:|" * 6,
    ]
    for ranks, name, nbytes, direct, staged, alone in rows:
        times = " | ".join(f"{seconds * 1e6:.1f}" for seconds in (direct, staged, alone))
        ratios = f"{direct / alone:.2f} | {staged / alone:.2f}"
        lines.append(f"| {ranks} | {name} | {nbytes:,} | {times} | {ratios} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times collectives among simulated ranks.")
    parser.add_argument("--ranks", type=int, nargs="+", choices=range(2, 9), default=[2, 4, 8])
    worlds = parser.parse_args().ranks
    os.environ.update([A_QUEUE_FOR_EACH_STREAM])
    if not torch.cuda.is_available():
        print("skipped: torch finds no GPU")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(table([row for ranks in worlds for row in measure(ranks, SIZES, time_in_graphs, "cuda")]))


if __name__ == "__main__":
    main()
