"""Rank 0 streams batches to the last rank, through a ring of buffers and two counters.

Run with: torchrun --nproc-per-node 2 examples/producer_consumer.py [cuda]
"""

import os
import sys

import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_all_freed

SLOTS, WIDTH, BATCHES = 3, 1024, 200


def batch(number: int) -> torch.Tensor:
    return torch.randn(WIDTH, generator=torch.Generator().manual_seed(number))


def main(device: str) -> None:
    rank, producer, consumer = dist.get_rank(), 0, dist.get_world_size() - 1
    ring = symmem.empty(SLOTS, WIDTH, device=device)
    counters = symmem.zeros(2, dtype=torch.int64, device=device)
    handle = symmem.rendezvous(ring)
    symmem.rendezvous(counters).barrier()  # No signal may arrive before the zeros.
    # The counters only rise, so nobody has to reset one while a peer may be signalling it.
    produced, consumed = counters

    state, expected = torch.zeros(WIDTH, device=device), torch.zeros(WIDTH)
    for number in range(BATCHES):
        slot = number % SLOTS
        if rank == producer:
            ops.wait_until(consumed, ">", number - SLOTS)  # The slot is free.
            data = batch(number).to(device)
            ops.put_with_signal(data, handle, consumer, produced, number + 1, offset=slot * WIDTH)
        if rank == consumer:
            ops.wait_until(produced, ">", number)  # The slot is full.
            state = state / 2 + ring[slot]
            ops.signal(consumed, number + 1, producer)
            expected = expected / 2 + batch(number)
    assert torch.equal(state.cpu(), expected)
    print(f"rank {rank} matches torch\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if on_gpus := sys.argv[1:] == ["cuda"]:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    main("cuda" if on_gpus else "cpu")
    assert_all_freed()
    symmem.finalize()
    dist.destroy_process_group()
