"""Runs the soak tests in full, and prints their figures."""

import argparse
import collections
import os
import tempfile
import time

from symmem._base import machine

from . import arguments, faults, operations

TIMEOUT = 0.5


def soak_operations(options):
    for strict in (False, True):
        start = time.monotonic()
        made, checked = operations.soak(options.operations, options.seed, strict=strict)
        print(
            f"{options.operations:,} operations on 4 ranks, {'strict' if strict else 'default'}: "
            f"{made:,} tensors a rank, {checked:,} views checked, {time.monotonic() - start:.0f} s"
        )


def soak_faults(options):
    def files():
        return {
            name
            for folder in ("/dev/shm", tempfile.gettempdir())
            for name in os.listdir(folder)
            if "symmem" in name
        }

    files_before, pages_before = files(), machine.shared_memory_in_use()
    answers = collections.defaultdict(list)
    for seed in range(options.seed, options.seed + options.faults):
        fault, outcomes = faults.trial(seed, TIMEOUT)
        for answer, seconds in outcomes:
            answers[fault, answer].append(seconds)
    print(f"{options.faults} faults, with a timeout of {TIMEOUT} s:")
    for (fault, answer), times in sorted(answers.items()):
        print(
            f"  {fault}: {len(times)} survivors raised {answer}, the last after {max(times):.2f} s"
        )
    grown = machine.shared_memory_in_use() - pages_before
    print(f"  the kernel's shared memory changed by {grown / 1024:+.0f} KiB")
    assert files() <= files_before
    assert max(map(max, answers.values())) < 2 * TIMEOUT + 2


def soak_arguments(options):
    calls, refused = arguments.fuzz(options.arguments, options.seed)
    print(f"{options.arguments:,} random calls to {calls} functions: {refused:,} refused, no crash")


parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--operations", type=int, default=1_000_000, help="in each mode")
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--arguments", type=int, default=100_000)
chosen = parser.parse_args()
for count, part in [
    (chosen.operations, soak_operations),
    (chosen.faults, soak_faults),
    (chosen.arguments, soak_arguments),
]:
    if count:
        part(chosen)
