"""What the race check costs, as ratios to the same work without it, mostly on two ranks.

    python -m benchmarks.races [--rounds N] [--steps N] [--only-kernels] [--cpu-time]

Variants take turns, and each keeps its fastest round, which is the one least disturbed.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_no_races, run_ranks
from tests.races import programs
from tests.support.ranks import torchrun

MOST_SLOWDOWN = 3
CALLS = 1000


def seconds(
    work: Callable[[], object], clock: Callable[[], float] = time.perf_counter, *, checked: bool
) -> float:
    """Until the verdict is in."""
    gc.collect()
    if dist.is_initialized():
        dist.barrier()
    start = clock()
    with assert_no_races() if checked else contextlib.nullcontext():
        work()
    return clock() - start


def both_ways(
    work: Callable[[], object], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    times = [[seconds(work, clock, checked=each) for each in (False, True)] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)]


def example(rank: int, name: str, rounds: int) -> list[float]:
    work = functools.partial(programs.run, name)
    work()  # Imports and compilation are the same either way.
    return both_ways(work, rounds)


def launched(name: str, ranks: int, how: str) -> float:
    """From the command to its end."""
    start = time.perf_counter()
    torchrun(ranks, "-m", programs.__name__, name, how)
    return time.perf_counter() - start


def ratio(checked: float, unchecked: float) -> str:
    text = f"{checked / unchecked:.1f}"
    return text if checked <= MOST_SLOWDOWN * unchecked else f"**{text}**"


def repeated(call: Callable[[], object]) -> Callable[[], object]:
    def work() -> None:
        for _ in range(CALLS):
            call()

    return work


def calls(rank: int, rounds: int) -> dict[str, list[float]]:
    """Before any check has been open, then after one and inside one."""
    tensor, flag = symmem.zeros(256), symmem.zeros(1, dtype=torch.int64)
    handle = symmem.rendezvous(tensor)
    symmem.rendezvous(flag)
    ordinary = torch.ones(256)
    works = {
        "`add_`, symmetric": repeated(lambda: tensor.add_(1)),
        "`add_`, ordinary": repeated(lambda: ordinary.add_(1)),
        "`Handle.barrier`": repeated(handle.barrier),
        "`ops.signal`": repeated(lambda: ops.signal(flag, 1, 1 - rank)),
        "`ops.all_reduce`": repeated(lambda: ops.all_reduce(tensor, "max")),
        "`dist.all_reduce`": repeated(lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX)),
    }
    never = {
        name: min(seconds(work, checked=False) for _ in range(rounds))
        for name, work in works.items()
    }
    return {name: [never[name], *both_ways(work, rounds)] for name, work in works.items()}


def sizes(rank: int, rounds: int) -> dict[int, float]:
    """The operator only declares its operand written, so that nothing but the check is timed."""
    library = torch.library.Library("benchmark", "DEF")
    library.define("touch(Tensor(a!) tensor) -> ()")
    library.impl("touch", lambda tensor: None, "CPU")
    found = {}
    for nbytes in (64, 1 << 20, 1 << 30):
        tensor = symmem.empty(nbytes, dtype=torch.uint8)
        handle = symmem.rendezvous(tensor)
        views = [handle.get_buffer(each, tensor.shape, tensor.dtype) for each in (rank, 1 - rank)]

        def step(handle: symmem.Handle = handle, views: list[torch.Tensor] = views) -> None:
            for view in views:
                torch.ops.benchmark.touch(view)
                handle.barrier()

        unchecked, checked = both_ways(repeated(step), rounds)
        found[nbytes] = checked - unchecked
    return found


def kernel(rank: int, rounds: int, clock: Callable[[], float]) -> dict[str, list[float]]:
    os.environ["TRITON_INTERPRET"] = "1"
    one_shot, found = importlib.import_module("benchmarks.one_shot_kernel"), {}
    for barrier in one_shot.BARRIERS:
        for count in (4, 128):
            work = one_shot.prepare(count, barrier, launches=2 if count > 4 else 16)
            work()
            found[f"{barrier} | {count}"] = both_ways(work, rounds, clock)
    return found


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory(rank: int, steps: int) -> list[int]:
    """After each tenth of the steps. Each has new bytes, a new flag value and a new allocation."""
    log, flag = symmem.zeros(steps, dtype=torch.uint8), symmem.zeros(1, dtype=torch.int64)
    handle, byte, samples = symmem.rendezvous(log), torch.ones(1, dtype=torch.uint8), []
    handle.get_buffer(1 - rank, log.shape, log.dtype).sum()  # Its pages are resident from now.
    symmem.rendezvous(flag).barrier()
    with assert_no_races():
        for step in range(steps):
            ops.put_with_signal(byte, handle, 1 - rank, flag, step + 1, offset=step)
            ops.wait_until(flag, ">", step)
            symmem.empty(1).copy_(log[step])
            handle.barrier()
            if (step + 1) % (steps // 10) == 0:
                samples.append(resident_bytes())
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--only-kernels", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="time kernels by rank 0's CPU time")
    options = parser.parse_args()
    launch = functools.partial(run_ranks, backend="symmem", timeout=1800)

    print("| Ranks | Barrier | Programs | Interpreted, ms | Ratio |\n|--:|---|--:|--:|--:|")
    clock = time.process_time if options.cpu_time else time.perf_counter
    for ranks in (2, 4):
        # Rank 0 also runs the judge.
        for name, (work, checked) in launch(kernel, ranks, options.rounds, clock)[0].items():
            print(f"| {ranks} | {name} | {work * 1e3:,.0f} | {ratio(checked, work)} |", flush=True)
    if options.only_kernels:
        return

    print("\n| Example | Whole, s | Ratio | Its work alone, ms | Ratio |\n|---|--:|--:|--:|--:|")
    for name in sorted([*programs.SCRIPTS, *programs.MEASURED, programs.ALONE]):
        ranks = 2 if (backend := programs.backend_of(name)) else 1
        whole, checked_whole = (launched(name, ranks, how) for how in ("unchecked", "checked"))
        work, checked = launch(example, ranks, name, options.rounds, backend=backend)[0]
        cells = (
            f"{whole:.1f}",
            ratio(checked_whole, whole),
            f"{work * 1e3:,.0f}",
            ratio(checked, work),
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| Call | Before any check | After one | Inside one |\n|---|--:|--:|--:|")
    for name, times in launch(calls, 2, options.rounds)[0].items():
        print(f"| {name} |", *(f"{each / CALLS * 1e6:.1f} us |" for each in times))

    added = launch(sizes, 2, options.rounds)[0]
    print("\nAn access and a barrier, by the bytes touched:", end="")
    print(*(f" {n:,}: {each / CALLS / 2 * 1e6:.0f} us" for n, each in added.items()), sep=";")

    for rank, samples in enumerate(launch(memory, 2, options.steps)):
        print(
            f"Rank {rank} grew by {(samples[-1] - samples[0]) / 1024:.0f} KiB between step "
            f"{options.steps // 10:,} and step {options.steps:,}"
        )


if __name__ == "__main__":
    main()
