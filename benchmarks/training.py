"""Times the communication in a DDP step and an FSDP2 step, with symmetric buffers and on Gloo.

    python benchmarks/training.py

Two ranks train the same model on each backend in turn. Each collective is made synchronously, after
a barrier, so that its time is its own and not the wait for a slower rank.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from symmem.testing import run_ranks

WIDTH, LAYERS = 1024, 4
WARM_UP, STEPS = 4, 21
TARGET = 0.2
#: What DDP's hook and FSDP2 call, under each torch's names.
COLLECTIVES = [
    *("all_reduce", "all_gather_single", "all_gather_into_tensor"),
    *("reduce_scatter_single", "reduce_scatter_tensor"),
]


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timing(self, collective: Callable[..., object]) -> Callable[..., object]:
        def timed(*arguments: object, **keywords: object) -> object:
            dist.barrier()
            start = time.perf_counter()
            work = collective(*arguments, **keywords | {"async_op": False})
            self.seconds += time.perf_counter() - start
            return work

        return timed


def average(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    dist.all_reduce(bucket.buffer().div_(group.size()), group=group)
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def wrap(kind: str, group: dist.ProcessGroup) -> torch.nn.Module:
    torch.manual_seed(0)
    model: Any = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    if kind == "DDP":
        model = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        model.register_comm_hook(group, average)
        return model
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in [*model, model]:
        fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    return model


def compare(rank: int, kind: str) -> dict[str, tuple[float, float, list[float]]]:
    """By backend: the median seconds of a step and of its communication, and the losses."""
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    torch.set_num_threads(1)
    models = {name: wrap(kind, dist.new_group(backend=name)) for name in ("symmem", "gloo")}
    optimizers = {name: torch.optim.SGD(each.parameters(), 0.01) for name, each in models.items()}
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in models}
    watch, generator = Stopwatch(), torch.Generator().manual_seed(rank)
    timed = {name: watch.timing(getattr(dist, name)) for name in COLLECTIVES if hasattr(dist, name)}
    with mock.patch.multiple(dist, **timed):
        for _ in range(WARM_UP + STEPS):
            batch = torch.randn(8, WIDTH, generator=generator)
            for name, model in models.items():
                watch.seconds, start = 0.0, time.perf_counter()
                loss = model(batch).square().mean()
                loss.backward()
                optimizers[name].step()
                optimizers[name].zero_grad(set_to_none=kind != "DDP")
                samples[name].append((time.perf_counter() - start, watch.seconds, loss.item()))
    results = {}
    for name, each in samples.items():
        steps, communication, losses = zip(*each[WARM_UP:], strict=True)
        results[name] = statistics.median(steps), statistics.median(communication), list(losses)
    return results


def main() -> None:
    print("| Model | Step, ms | On Gloo | Communication, ms | On Gloo | Ratio | Target | Losses |")
    print("|---|--:|--:|--:|--:|--:|---|---|")
    for kind in ("DDP", "FSDP2"):
        results = run_ranks(compare, 2, kind, backend="symmem", timeout=600)[0]
        (step, ours, losses), (gloo_step, gloos, gloo_losses) = results["symmem"], results["gloo"]
        times = " | ".join(f"{1e3 * each:.1f}" for each in (step, gloo_step, ours, gloos))
        verdict = "met" if ours / gloos <= TARGET else "**missed**"
        same = "equal" if losses == gloo_losses else "**different**"
        print(f"| {kind} | {times} | {ours / gloos:.2f} | {TARGET}: {verdict} | {same} |")


if __name__ == "__main__":
    main()
