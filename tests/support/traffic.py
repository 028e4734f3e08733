"""The calls that are compared with plain Gloo's across hosts, and what they put on the network."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from . import hosts

CALLS = (
    "all_reduce",
    "all_reduce, bfloat16",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "send and recv",
    "barrier",
)
Step = Callable[[dist.ProcessGroup | None], object]

_meetings = itertools.count()


def step(call, nbytes, *, there_and_back=True):
    """Returns a function that makes the call in a group. Its largest operand has `nbytes`."""
    rank, size = dist.get_rank(), dist.get_world_size()
    tensor, out, piece = (torch.zeros(nbytes // 4 // parts) for parts in (1, 1, size))
    at_root = list(out.chunk(size)) if rank == 0 else None
    across = (rank + size // 2) % size
    messages = [dist.send, dist.recv] if rank < across else [dist.recv, dist.send]
    return {
        "all_reduce": lambda group: dist.all_reduce(tensor, group=group),
        "all_reduce, bfloat16": lambda group: dist.all_reduce(
            out.view(torch.bfloat16), group=group
        ),
        "reduce": lambda group: dist.reduce(tensor, 0, group=group),
        "broadcast": lambda group: dist.broadcast(tensor, 0, group=group),
        "all_gather": lambda group: dist.all_gather_single(out, piece, group=group),
        "reduce_scatter": lambda group: dist.reduce_scatter_single(piece, tensor, group=group),
        "all_to_all": lambda group: dist.all_to_all_single(out, tensor, group=group),
        "gather": lambda group: dist.gather(piece, at_root, 0, group),
        "scatter": lambda group: dist.scatter(piece, at_root, 0, group),
        "send and recv": lambda group: [
            each(tensor, across, group) for each in messages[: 1 + there_and_back]
        ],
        "barrier": dist.barrier,
    }[call]


def highest(value):
    """The greatest of the ranks' values. They meet in the store's file, and so send nothing."""
    store, key = dist.distributed_c10d._get_default_store(), f"highest {next(_meetings)}"
    store.set(f"{key} {dist.get_rank()}", str(value))
    return max(float(store.get(f"{key} {rank}")) for rank in range(dist.get_world_size()))


def _sent():
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return int(next(line for line in lines if hosts.INTERFACE in line).split(":")[1].split()[8])


def busiest_bytes(call):
    """The most bytes that any host sends for one call, with TCP's headers and acknowledgements."""
    time.sleep(0.05)  # TCP delays an acknowledgement by 40 ms.
    before = _sent()
    highest(0)
    call()
    highest(0)
    sent = _sent() - before
    return int(highest(sent))


def _connections():
    established = "01"
    lines = Path("/proc/thread-self/net/tcp").read_text().splitlines()
    return sum(line.split()[3] == established for line in lines)


def both_groups(join):
    """Makes the world and a plain Gloo group. Returns them, and each one's connections per host."""
    join()
    ours = int(highest(_connections()))
    gloo = dist.new_group(backend="gloo")
    return [dist.group.WORLD, gloo], [ours, int(highest(_connections())) - ours]
