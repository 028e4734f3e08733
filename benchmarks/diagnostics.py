"""What each diagnostic costs, as a ratio to the same work without it.

    python benchmarks/diagnostics.py [--rounds N]

The last part downloads distilgpt2, and trains it on two ranks.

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
from symmem.testing import LeakError, assert_no_growth, assert_no_leaks, run_ranks

TOOLS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "untracked": contextlib.nullcontext,
    "`report_peak_memory`": lambda: symmem.report_peak_memory("step"),
    "`assert_no_leaks`": assert_no_leaks,
    '`assert_no_leaks(track="all")`': lambda: assert_no_leaks(track="all"),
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


def explain_chains(links: int) -> tuple[float, float]:
    """The seconds for a tensor at the end of nested lists, and of an autograd graph."""
    held: object = symmem.empty(1)
    for _ in range(links):
        held = [held]
    in_lists = seconds(symmem.explain)
    held = loss = torch.ones(1, requires_grad=True) * symmem.empty(1)
    for _ in range(links):
        loss = loss + 1
    del held
    return in_lists, seconds(symmem.explain)


def leave_in_a_cycle(tensor: torch.Tensor) -> None:
    cycle: list[object] = [tensor]
    cycle.append(cycle)


#: What each of these returns is kept in a list.
HOLDERS: dict[str, Callable[[torch.Tensor], object]] = {
    "a list": lambda tensor: tensor,
    "cycles": leave_in_a_cycle,
    "native code": torch.utils.dlpack.to_dlpack,
}


def report_on(count: int, hold: Callable[[torch.Tensor], object]) -> tuple[float, float]:
    """The wall-clock and CPU seconds from the end of a body that has leaked to its error."""
    gc.collect()
    kept = []
    try:
        with assert_no_leaks(track="all"):
            kept += [hold(torch.empty(1)) for _ in range(count)]
            wall, cpu = time.monotonic(), time.process_time()
    except LeakError:
        return time.monotonic() - wall, time.process_time() - cpu
    raise AssertionError("the leak was not reported")


def print_leak_reports(rounds: int = 3) -> None:
    print("A report on 100,000 leaked tensors, for which the target is under 3 s:")
    for name, hold in HOLDERS.items():
        wall, cpu = min(report_on(100_000, hold) for _ in range(rounds))
        print(f"  held by {name}: {wall:.2f} s ({cpu:.2f} s of CPU time)")


def check_gpt2(rank: int, parallelism: str, rounds: int) -> tuple[float, float]:
    """The wall-clock seconds of five steps, alone and as ``assert_no_growth`` calls them."""
    import transformers
    from torch.distributed.fsdp import fully_shard

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").train()
    model.transformer.wte.requires_grad_(False)  # So that two ranks fit in 4 GiB.
    if parallelism == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        for module in (*model.transformer.h, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    batches = iter(torch.utils.data.DataLoader(torch.randint(50_000, (1000, 32)), num_workers=1))

    def step() -> None:
        tokens = next(batches)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def elapsed(run: Callable[[], object]) -> float:
        torch.distributed.barrier()
        started = time.monotonic()
        run()
        return time.monotonic() - started

    step()
    variants = [lambda: [step() for _ in range(5)], lambda: assert_no_growth(step, steps=3)]
    alone, checked = zip(*(list(map(elapsed, variants)) for _ in range(rounds)), strict=True)
    return min(alone), min(checked)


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
    held = [symmem.empty(1)]
    search = min(seconds(symmem.explain) for _ in range(min(rounds, 3)))
    print(f"\nAn empty phase: {1e6 * phase:.0f} us.")
    print(f"explain: {search:.2f} s, among {len(gc.get_objects()):,} Python objects.")
    held.clear()
    print_leak_reports(min(rounds, 3))
    in_lists, in_graph = explain_chains(100_000)
    print(f"explain through 100,000 lists: {in_lists:.2f} s; autograd nodes: {in_graph:.2f} s.")

    for parallelism in ("DDP", "FSDP2"):
        alone, checked = run_ranks(
            check_gpt2, 2, parallelism, min(rounds, 2), backend="symmem", timeout=900
        )[0]
        print(
            f"distilgpt2 under {parallelism}: five steps take {alone:.1f} s, and "
            f"assert_no_growth {checked:.1f} s ({checked / alone:.2f}x)."
        )


if __name__ == "__main__":
    main()
