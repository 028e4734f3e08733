"""Sends each token to its expert and back, in two ways: by all_to_all_v, and by Triton kernels.

The experts get uneven numbers of tokens, and some get none.

On CPUs: TRITON_INTERPRET=1 torchrun --nproc-per-node 4 examples/moe_kernels.py
On GPUs that NVLink joins, leave the variable out.
"""

import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import symmem
import symmem.triton as nvshmem
from symmem import ops
from symmem.testing import assert_all_freed

INTERPRETED = triton.knobs.runtime.interpret
TOKENS, WIDTH, EXPERTS_PER_RANK = 24, 32, 2


def with_all_to_all_v(
    tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """``weights`` has this rank's experts. No count visits the host."""
    ranks, device = dist.get_world_size(), tokens.device
    # Symmetric tensors have one size on all ranks, so these are sized for the worst case.
    inbox = symmem.zeros(ranks * TOKENS, WIDTH, device=device)
    chosen = symmem.zeros(ranks * TOKENS, dtype=torch.int64, device=device)
    returned = symmem.empty(TOKENS, WIDTH, device=device)

    order = choices.argsort(stable=True)
    splits = (choices[:, None] // EXPERTS_PER_RANK == torch.arange(ranks, device=device)).sum(0)
    received = ops.all_to_all_v(inbox, tokens[order], splits)
    ops.all_to_all_v(chosen, choices[order] % EXPERTS_PER_RANK, splits)
    results = torch.einsum("tw,twv->tv", inbox, weights[chosen])
    ops.all_to_all_v(returned, results.contiguous(), received)
    return returned[order.argsort()]


@nvshmem.requires_nvshmem
@triton.jit
def dispatch(
    tokens: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    inbox: tl.tensor,
    counts: tl.tensor,
    experts: tl.constexpr,
    capacity: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Each program takes the next free slot of its token's expert, and writes the token there."""
    token, columns = tl.program_id(0), tl.arange(0, width)
    choice = tl.load(choices + token)
    peer, expert = choice // experts, choice % experts
    slot = expert * capacity + tl.atomic_add(nvshmem.ptr(counts, peer) + expert, 1, scope="sys")
    row = tl.load(tokens + token * width + columns)
    tl.store(nvshmem.ptr(inbox, peer) + slot * width + columns, row)
    tl.store(slots + token, slot)


@nvshmem.requires_nvshmem
@triton.jit
def combine(
    out: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    inbox: tl.tensor,
    experts: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    peer, slot = tl.load(choices + token) // experts, tl.load(slots + token)
    nvshmem.get(out + token * width, inbox + slot * width, width, peer)


def with_kernels(
    tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    capacity, device = dist.get_world_size() * TOKENS, tokens.device
    inbox = symmem.empty(EXPERTS_PER_RANK, capacity, WIDTH, device=device)
    counts = symmem.zeros(EXPERTS_PER_RANK, dtype=torch.int32, device=device)
    symmem.rendezvous(counts)
    handle = symmem.rendezvous(inbox)
    slots, out = torch.empty_like(choices), torch.empty_like(tokens)

    handle.barrier()  # Every rank's counts are zero.
    # Triton does not check that a link has atomics. This raises if one does not.
    for peer in range(handle.world_size):
        ops.atomic_fetch_add(counts[:1], 0, peer)
    dispatch[(TOKENS,)](tokens, choices, slots, inbox, counts, EXPERTS_PER_RANK, capacity, WIDTH)
    handle.barrier()  # Every token has arrived.
    for expert, count in enumerate(counts.tolist()):
        inbox[expert, :count] = inbox[expert, :count] @ weights[expert]
    handle.barrier()  # Every expert has run.
    combine[(TOKENS,)](out, choices, slots, inbox, EXPERTS_PER_RANK, WIDTH)
    return out


def main(device: str) -> None:
    rank, experts = dist.get_rank(), dist.get_world_size() * EXPERTS_PER_RANK
    torch.manual_seed(0)
    weights = torch.randn(experts, WIDTH, WIDTH).to(device)
    popularity = torch.arange(experts, dtype=torch.float32) ** 2  # The first expert gets nothing,
    popularity[2:4] = 0  # and neither does the whole of rank 1.
    torch.manual_seed(1 + rank)
    tokens = torch.randn(TOKENS, WIDTH).to(device)
    choices = torch.multinomial(popularity, TOKENS, replacement=True).to(device)

    expected = torch.einsum("tw,twv->tv", tokens, weights[choices])
    own = weights[rank * EXPERTS_PER_RANK :][:EXPERTS_PER_RANK]
    for way in (with_all_to_all_v, with_kernels):
        torch.testing.assert_close(way(tokens, choices, own), expected)
    print(f"rank {rank} matches torch\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if not INTERPRETED:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    main("cpu" if INTERPRETED else "cuda")
    assert_all_freed()
    symmem.finalize()
    dist.destroy_process_group()
