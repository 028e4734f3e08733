"""A compiled all_reduce that nobody waits on: found by assert_no_leaks and held_after_last_use.

The step returns its activations, summed over the ranks, for a logger that seldom reads them. torch
keeps a functional collective's tensor in its work registry until ``wait_tensor``, so each result
that is dropped unread stays for good, and the peak rises with every step.

    python examples/unwaited_collective.py [aot_eager | inductor]
"""

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

import symmem
from symmem.testing import LeakError, assert_no_leaks, run_ranks

STEPS, TOKENS, WIDTH = 8, 1024, 256


@dataclass
class Outcome:
    peak_bytes: int
    leak_report: str | None
    idle: list[symmem.IdleBuffer]


def step(
    input: torch.Tensor, weight: torch.Tensor, group: str, fixed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = torch.relu(input @ weight)
    total = torch.ops._c10d_functional.all_reduce(hidden, "sum", group)
    if fixed:
        total = torch.ops._c10d_functional.wait_tensor(total)
    return hidden.sum(), total


def measure(rank: int, fixed: bool, backend: str = "aot_eager") -> Outcome:
    assert dist.group.WORLD is not None
    group = dist.group.WORLD.group_name
    input, weight = torch.randn(TOKENS, WIDTH), torch.randn(WIDTH, WIDTH)
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    # Compile first: the compiler's own caches are not what we are looking for.
    torch.ops._c10d_functional.wait_tensor(compiled(input, weight, group, fixed)[1])

    report = None
    try:
        with assert_no_leaks(track="all"), symmem.record(track="all") as trace:
            for _ in range(STEPS):
                compiled(input, weight, group, fixed)[0].item()
                dist.barrier()
    except LeakError as leak:
        report = str(leak)
    return Outcome(trace.peak_bytes, report, trace.held_after_last_use())


if __name__ == "__main__":
    for fixed in (False, True):
        outcome = run_ranks(measure, 2, fixed, *sys.argv[1:], timeout=600)[0]
        print(f"{'Fixed' if fixed else 'Leaky'}: peak {outcome.peak_bytes / 2**20:.1f} MiB")
        print(outcome.leak_report or "No leaks.")
        print("Held longest after its last use:", *outcome.idle[:1], end="\n\n", flush=True)
