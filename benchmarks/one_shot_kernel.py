"""A one-shot all-reduce as kernel libraries write it. `races` imports it under the interpreter.

It reaches its peers through a handle's arrays of pointers, between two barriers on the signal pads.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

import symmem
from symmem.triton import program_barrier

BARRIERS = ("inline PTX", "program_barrier")
BLOCK = 2048


@triton.jit
def swap_when(words: tl.tensor, old: tl.constexpr, new: tl.constexpr, order: tl.constexpr) -> None:
    """Each thread spins on a word of its own."""
    tl.inline_asm_elementwise(
        f"""{{
            .reg .pred %p;
        again:
            atom.global.{order}.sys.cas.b32 $0, [$1], {old}, {new};
            setp.ne.u32 %p, $0, {old};
            @%p bra again;
        }}""",
        "=r,l",
        [words],
        tl.int32,
        False,
        1,
    )


@triton.jit
def meet(pads: tl.tensor, rank: tl.constexpr, ranks: tl.constexpr, in_ptx: tl.constexpr) -> None:
    if in_ptx:
        table, peers = pads.to(tl.pointer_type(tl.uint64)), tl.arange(0, ranks)
        channel = tl.program_id(0) * ranks
        theirs = tl.load(table + peers).to(tl.pointer_type(tl.uint32))
        own = tl.load(table + rank).to(tl.pointer_type(tl.uint32))
        tl.debug_barrier()
        swap_when(theirs + channel + rank, 0, 1, "release")
        swap_when(own + channel + peers, 1, 0, "acquire")
        tl.debug_barrier()
    else:
        program_barrier(pads, rank, ranks)


@triton.jit
def all_reduce(
    buffers: tl.tensor,
    pads: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    rank: tl.constexpr,
    ranks: tl.constexpr,
    block: tl.constexpr,
    in_ptx: tl.constexpr,
) -> None:
    meet(pads, rank, ranks, in_ptx)
    table = buffers.to(tl.pointer_type(tl.uint64))
    at = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for peer in tl.static_range(ranks):
        buffer = tl.load(table + peer).to(tl.pointer_type(tl.float32))
        total += tl.load(buffer + at, mask=at < size)
    tl.store(out + at, total, mask=at < size)
    meet(pads, rank, ranks, in_ptx)


def prepare(programs: int, barrier: str, launches: int) -> Callable[[], None]:
    tensor, out = symmem.empty(programs * BLOCK), torch.empty(programs * BLOCK)
    handle = symmem.rendezvous(tensor)
    pointers, ranks = (handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev), handle.world_size

    def work() -> None:
        for step in range(launches):
            tensor.fill_(step)
            all_reduce[(programs,)](
                *pointers, out, len(out), handle.rank, ranks, BLOCK, barrier == BARRIERS[0]
            )
            assert out.eq(step * ranks).all()

    return work
