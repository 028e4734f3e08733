"""Sets ranks up on real GPUs of one host."""

import contextlib
import fcntl
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.backends.nvshmem.gpu import Gpu
from tests.support import ROOT, ranks

#: For one test, not counting the time in which symmem compiles its libraries.
SECONDS = 60
# symmem's own error says more than a rank that is killed, so its deadline comes first.
_ENVIRONMENT = {"SYMMEM_TIMEOUT": "40", "NCCL_SOCKET_IFNAME": "lo"}

_CYCLES_PER_SECOND = 1.5e9


@contextlib.contextmanager
def _alone():
    """One job at a time, under xdist too: ranks that share a card use fixed shared-memory names."""
    with open(Path(tempfile.gettempdir(), f"symmem-gpu-tests-{os.getuid()}"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def launch(body, world, one_card=False, seconds=SECONDS, finalize=True):
    def main(rank):
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        torch.cuda.set_device(0 if one_card else rank)
        result = body(rank)
        if finalize:
            symmem.finalize()
        return result

    with _alone():
        return run_ranks(main, world, timeout=seconds)


def torchrun(world, *arguments, one_card=False, seconds=SECONDS):
    """These ranks exit as a user's do. Those of ``launch`` skip the exit handlers."""
    environment = _ENVIRONMENT | os.environ
    if one_card:
        environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(
            ","
        )[0]
    with _alone():
        return ranks.torchrun(world, *arguments, timeout=seconds, env=environment, cwd=ROOT)


def python(program):
    """A world of one, without a launcher."""
    command = [sys.executable, "-c", program]
    with _alone():
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)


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


@contextlib.contextmanager
def stalled():
    delay(1)  # The blocks only queue work, which takes far less.
    yield


def fill(tensor, byte):
    tensor.view(torch.uint8).fill_(byte)


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def gpu(world_sizes, one_card=False, seconds=SECONDS):
    return Gpu(
        device="cuda",
        collective=True,
        held_bytes=held_bytes,
        launch=functools.partial(launch, one_card=one_card, seconds=seconds),
        synchronize=synchronize,
        world_sizes=world_sizes,
        plain_device="cuda",
        new_stream=new_stream,
        delay=delay,
        stalled=stalled,
        fill=fill,
        capture=capture,
        new_group=lambda backend: dist.new_group(backend=backend),
    )
