"""An all-reduce in one Triton kernel: each rank reads and adds every rank's input.

On CPUs: TRITON_INTERPRET=1 torchrun --nproc-per-node 4 examples/one_shot_all_reduce.py
On GPUs that have each other's memory mapped, leave the variable out.
"""

import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import symmem
import symmem.triton as nvshmem
from symmem.testing import assert_all_freed

INTERPRETED = triton.knobs.runtime.interpret
SIZE, BLOCK, PROGRAMS = 5000, 512, 4


@triton.jit
def meet(flags: tl.tensor, number: tl.tensor) -> None:
    """A barrier among the programs that have the same id, one on each rank."""
    own_flags = flags + tl.program_id(0) * nvshmem.n_pes()
    nvshmem.fence()
    for peer in range(nvshmem.n_pes()):
        nvshmem.signal_op(own_flags + nvshmem.my_pe(), number, nvshmem.SIGNAL_SET, peer)
    for peer in range(nvshmem.n_pes()):
        nvshmem.signal_wait_until(own_flags + peer, nvshmem.CMP_GE, number)


@nvshmem.requires_nvshmem
@triton.jit(do_not_specialize=["call"])
def all_reduce(
    out: tl.tensor,
    tensor: tl.tensor,
    size: tl.tensor,
    flags: tl.tensor,
    call: tl.tensor,
    block: tl.constexpr,
) -> None:
    meet(flags, 2 * call + 1)  # Every input is ready.
    for start in range(tl.program_id(0) * block, size, tl.num_programs(0) * block):
        at = start + tl.arange(0, block)
        total = tl.zeros([block], tl.float32)
        for peer in range(nvshmem.n_pes()):  # In one order, so all ranks get the same bits.
            total += tl.load(nvshmem.ptr(tensor, peer) + at, mask=at < size)
        tl.store(out + at, total, mask=at < size)
    meet(flags, 2 * call + 2)  # Nobody is reading this rank's input any more.


def input_of(rank: int, call: int) -> torch.Tensor:
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(100 * call + rank))


def main(device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = symmem.empty(SIZE, device=device)
    flags = symmem.zeros(PROGRAMS, ranks, dtype=torch.int64, device=device)
    symmem.rendezvous(tensor)
    symmem.rendezvous(flags).barrier()  # No signal may arrive before the zeros.
    out = torch.empty(SIZE, device=device)
    for call in range(3):
        tensor.copy_(input_of(rank, call))
        all_reduce[(PROGRAMS,)](out, tensor, SIZE, flags, call, BLOCK)
        expected = sum((input_of(peer, call) for peer in range(ranks)), torch.zeros(SIZE))
        assert torch.equal(out.cpu(), expected)
    print(f"rank {rank} matches torch\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if not INTERPRETED:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    main("cpu" if INTERPRETED else "cuda")
    assert_all_freed()
    symmem.finalize()
    dist.destroy_process_group()
