"""Sets ranks up on real GPUs of one host."""

import contextlib
import fcntl
import functools
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.backends.nvshmem.gpu import Gpu

# One host needs no InfiniBand and no network interface.
_ONE_HOST = {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}
# Multicast cannot be set up between ranks on the same card.
_ONE_CARD = {"NVSHMEM_DISABLE_NVLS": "1"}

_CYCLES_PER_SECOND = 1.5e9


def launch(body, world, one_card=False):
    def main(rank):
        for name, value in (_ONE_HOST | (_ONE_CARD if one_card else {})).items():
            os.environ.setdefault(name, value)
        torch.cuda.set_device(0 if one_card else rank)
        result = body(rank)
        symmem.finalize()
        return result

    # One job at a time, under xdist too: ranks that share a card use fixed shared-memory names.
    with open(Path(tempfile.gettempdir(), f"symmem-gpu-tests-{os.getuid()}"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return run_ranks(main, world, timeout=600)


def held_bytes():
    """NVSHMEM keeps no account of its blocks, so the figure is symmem's own."""
    return symmem.memory_stats("cuda").reserved_bytes


def synchronize():
    torch.cuda.synchronize()


@contextlib.contextmanager
def new_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def delay(seconds):
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def fill(tensor, byte):
    tensor.view(torch.uint8).fill_(byte)


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def gpu(world_sizes, one_card=False):
    return Gpu(
        device="cuda",
        collective=True,
        held_bytes=held_bytes,
        launch=functools.partial(launch, one_card=one_card),
        synchronize=synchronize,
        world_sizes=world_sizes,
        plain_device="cuda",
        new_stream=new_stream,
        delay=delay,
        fill=fill,
        capture=capture,
        new_group=lambda backend: dist.new_group(backend=backend),
    )
