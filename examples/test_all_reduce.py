"""Tests an all-reduce that runs on a side stream. It needs two GPUs, and it has one fault."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl


@triton.jit
def add(total: tl.tensor, theirs: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)
    tl.store(total + at, tl.load(total + at) + tl.load(theirs + at))


def all_reduce(tensor: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
    handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
    theirs = handle.get_buffer(1 - handle.rank, tensor.shape, tensor.dtype)
    total = tensor.clone()
    with torch.cuda.stream(stream):
        handle.barrier()
        add[(1,)](total, theirs, tensor.numel())
        handle.barrier()
    torch.cuda.current_stream().wait_stream(stream)
    return total


def run_rank(rank: int, store: str) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    gradient = symm_mem.empty(1024, device="cuda")
    gradient.fill_(rank + 1)
    assert all_reduce(gradient, torch.cuda.Stream()).eq(3).all()
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_all_reduce(tmp_path: Path) -> None:
    torch.multiprocessing.spawn(run_rank, (f"file://{tmp_path}/store",), nprocs=2)
