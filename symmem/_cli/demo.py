"""Start some ranks, and watch symmetric memory come and go.

Every figure is measured as the demo runs; those of the kernel are Shmem in /proc/meminfo.
"""

import argparse
import contextlib
import textwrap
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from .. import ops
from .._api.handle import rendezvous
from .._api.lifecycle import collect
from .._api.pool import MemPool
from .._api.statistics import memory_stats, num_active_allocations
from .._api.tensors import empty, full
from .._base import _C, machine
from .._base.errors import InvalidArgumentError
from .._base.units import format_bytes, parse_bytes
from .._torch.capture import use_mem_pool
from ..testing import (
    LeakError,
    RaceError,
    assert_all_freed,
    assert_no_leaks,
    assert_no_races,
    run_ranks,
)

_cache: list[torch.Tensor] = []


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=2, help="how many processes (default: 2)")
    parser.add_argument(
        "--size", default="256 MiB", help="of each rank's large tensor (default: 256 MiB)"
    )


def run(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.ranks <= _C.MAX_PROCESSES_PER_HOST:
        raise InvalidArgumentError(
            f"--ranks is {arguments.ranks}; expected 1 to {_C.MAX_PROCESSES_PER_HOST}"
        )
    nbytes = parse_bytes(arguments.size, "--size")
    if nbytes * arguments.ranks > machine.usable_memory() // 2:
        raise InvalidArgumentError(
            f"--size {arguments.size} on {arguments.ranks} ranks is over half the memory"
        )
    print(f"symmem on {arguments.ranks} CPU ranks, with torch {torch.__version__}", flush=True)
    run_ranks(_rank_main, arguments.ranks, nbytes, timeout=300)
    return 0


def _rank_main(rank: int, nbytes: int) -> None:
    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    _exchange(rank, say)
    say("\n2. Dropping a tensor gives its pages back to the kernel")
    _come_and_go(nbytes, None, say)
    say("\n3. A MemPool keeps them for the next tensor")
    _come_and_go(nbytes, MemPool("cpu"), say)
    _leak(say)
    _race(rank, say)


def _exchange(rank: int, say: Callable[[str], None]) -> None:
    say("\n1. Ranks read each other's tensors")
    tensor = full((1024,), rank + 1.0, device="cpu")
    handle = rendezvous(tensor)
    peer = (rank + 1) % handle.world_size
    seen = handle.get_buffer(peer, tensor.shape, tensor.dtype).mean().item()
    say(f"   rank {rank} wrote {rank + 1}, and reads {seen:g} in rank {peer}'s tensor")
    handle.barrier()
    say(f"   all_reduce gives {ops.all_reduce(tensor)[0]:g}")
    times = []
    for _ in range(2000):
        start = time.perf_counter()
        ops.all_reduce(tensor, "max")
        times.append(time.perf_counter() - start)
    say(f"   and takes {sorted(times)[len(times) // 2] * 1e6:.1f} us for 4 KiB")


def _come_and_go(nbytes: int, pool: MemPool | None, say: Callable[[str], None]) -> None:
    def kernel_figure() -> int:
        dist.barrier()  # The barrier is Gloo's, so symmem gets no further call in which to free.
        figure = machine.shared_memory_in_use()
        dist.barrier()
        return figure

    def report(event: str) -> None:
        grown = round((kernel_figure() - baseline) / 2**20)
        active = num_active_allocations()
        cached = format_bytes(memory_stats().cached_bytes)
        say(f"   {event:<42} kernel {grown:+5d} MiB   active {active}   cached {cached}")

    collect()
    baseline = kernel_figure()
    for again in (False, True) if pool else (False,):
        start = time.perf_counter()
        with use_mem_pool(pool) if pool else contextlib.nullcontext():
            tensor = full((nbytes,), 1, dtype=torch.uint8, device="cpu")
        milliseconds = (time.perf_counter() - start) * 1e3
        rendezvous(tensor)
        report(f"each rank {'re' * again}fills {format_bytes(nbytes)} in {milliseconds:.0f} ms")
        del tensor
        report("del tensor")
        collect()
    if pool:
        pool.empty_cache()
        report("pool.empty_cache()")


def _leak(say: Callable[[str], None]) -> None:
    say("\n4. A planted leak is caught, with its line")
    try:
        with assert_no_leaks():
            _cache.append(empty(512, 1024, device="cpu"))
    except LeakError as error:
        say(textwrap.indent(f"LeakError: {error}", "   "))
    _cache.clear()
    assert_all_freed()
    say(f"   Once it is dropped, assert_all_freed() passes: {num_active_allocations()} active.")


def _race(rank: int, say: Callable[[str], None]) -> None:
    say("\n5. A missing barrier is caught, whichever rank was quicker")
    tensor = empty(1024, device="cpu")
    handle = rendezvous(tensor)
    peers = handle.get_buffer((rank + 1) % handle.world_size, tensor.shape, tensor.dtype)
    for mended in (False, True):
        try:
            with assert_no_races():
                for step in range(3):
                    tensor.fill_(step)
                    handle.barrier()
                    peers.sum()
                    if mended:
                        handle.barrier()
        except RaceError as error:
            say(textwrap.indent(f"RaceError: {error}", "   "))
        else:
            why = "With that barrier" if mended else "With no peer to race"
            say(f"   {why}, the check passes.")
