"""What each diagnostic costs, as a ratio to the same work without it.

    python benchmarks/diagnostics.py [--rounds N]

Variants take turns, and each keeps its fastest round, which is the one least disturbed.
"""

import argparse
import contextlib
import gc
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

import symmem
from symmem.testing import assert_no_leaks

TOOLS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "untracked": contextlib.nullcontext,
    "`report_peak_memory`": lambda: symmem.report_peak_memory("step"),
    "`assert_no_leaks`": assert_no_leaks,
    "`capture_stacks`": symmem.capture_stacks,
    "`record`": symmem.record,
    '`report_peak_memory(track="all")`': lambda: symmem.report_peak_memory("step", track="all"),
    '`record(track="all")`': lambda: symmem.record(track="all"),
}


def allocations() -> Callable[[], None]:
    pool = symmem.MemPool()

    def run() -> None:
        with symmem.use_mem_pool(pool):
            for _ in range(2000):
                symmem.empty(256)

    return run


def tiny_operations() -> Callable[[], None]:
    tensor = torch.ones(8)

    def run() -> None:
        for _ in range(2000):
            tensor + tensor

    return run


def training_step() -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0.0)
    batch = torch.randn(128, 4, 512)

    def run() -> None:
        layer(batch).sum().backward()
        layer.zero_grad()

    return run


def seconds(run: Callable[[], object]) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


def under(tool: Callable[[], AbstractContextManager[object]], run: Callable[[], None]) -> float:
    def whole() -> None:
        with tool():
            run()

    return seconds(whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = max(parser.parse_args().rounds, 1)
    torch.set_num_threads(1)
    logging.getLogger("symmem.memory").setLevel(logging.WARNING)

    workloads = {
        "2,000 pooled allocations": allocations(),
        "2,000 tiny operations": tiny_operations(),
        "Transformer layer, forward and backward": training_step(),
    }
    columns = []
    for run in workloads.values():
        times = [[under(tool, run) for tool in TOOLS.values()] for _ in range(rounds)]
        untracked, *tracked = map(min, zip(*times, strict=True))
        columns.append([f"{1e3 * untracked:.1f} ms", *(f"{t / untracked:.2f}x" for t in tracked)])
    print(f"| | {' | '.join(workloads)} |\n|{'---|' * (len(workloads) + 1)}")
    for name, *cells in zip(TOOLS, *columns, strict=True):
        print(f"| {name} | {' | '.join(cells)} |")

    phase = min(under(TOOLS["`report_peak_memory`"], lambda: None) for _ in range(100 * rounds))
    held = symmem.empty(1)
    search = min(seconds(lambda: symmem.explain(held)) for _ in range(min(rounds, 3)))
    print(f"\nAn empty phase: {1e6 * phase:.0f} us.")
    print(f"explain: {search:.2f} s, among {len(gc.get_objects()):,} Python objects.")


if __name__ == "__main__":
    main()
