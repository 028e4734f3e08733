"""Kernels that use ``program_barrier``, for the interpreter and for Triton's compiler."""

import triton
import triton.language as tl

from symmem.triton import program_barrier


@triton.jit
def add_up_rounds(out, buffers, pads, rank, world_size, rounds, meet_again: tl.constexpr):
    """In each round, each program stores a number and adds up those of all ranks."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    buffers = buffers.to(tl.pointer_type(tl.uint64))
    total = 0
    for turn in range(rounds):
        tl.store(tl.load(buffers + rank).to(out.dtype) + program, rank + turn + program)
        program_barrier(pads, rank, world_size)
        for peer in range(world_size):
            total += tl.load(tl.load(buffers + peer).to(out.dtype) + program)
        if meet_again:
            program_barrier(pads, rank, world_size)
    tl.store(out + program, total)


@triton.jit
def meet(pads, rank: tl.constexpr, world_size: tl.constexpr, pad_size: tl.constexpr = None):
    program_barrier(pads, rank, world_size, pad_size)  # line: meet
