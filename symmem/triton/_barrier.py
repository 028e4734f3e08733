"""A barrier between ranks for each program. One source serves GPUs and the interpreter."""

from typing import Any

import triton
import triton.language as tl

from . import _rules

if _rules.INTERPRETED:
    from ._interpreter.functions import check_pad as _check_pad
else:

    @tl.core.extern
    def _check_pad(pad: tl.tensor, needed: tl.tensor, size: Any, _semantic: Any = None) -> None:
        """A GPU cannot tell a pad's size from its address, so it checks only one that is given."""
        if getattr(size, "value", size) is not None:
            # tl.device_assert does nothing unless the kernel is compiled for debugging.
            _semantic.builder.create_assert(
                _semantic.less_equal(needed, _semantic.to_tensor(size)).handle,
                f"program_barrier needs a larger signal pad: {_rules.PAD_ADVICE}",
            )


@triton.jit
def program_barrier(
    signal_pad_ptrs: tl.tensor,
    rank: tl.tensor,
    world_size: tl.tensor,
    signal_pad_size: tl.tensor = None,
) -> None:
    """Meets the program of the same id on the group's other ranks.

    What any of them did before the call is visible to all of them after it. The arguments are a
    handle's ``signal_pad_ptrs_dev``, ``rank``, ``world_size`` and, optionally, ``signal_pad_size``.
    """
    pads = tl.cast(signal_pad_ptrs, tl.pointer_type(tl.uint64))
    width, height = tl.num_programs(0).to(tl.int64), tl.num_programs(1)
    program = tl.program_id(0) + width * (tl.program_id(1) + height * tl.program_id(2))
    own_pad = tl.load(pads + rank).to(tl.pointer_type(tl.int32))
    _check_pad(own_pad, 4 * width * height * tl.num_programs(2) * world_size, signal_pad_size)
    # As in torch, a pad has a word for each channel and sender. The program's id is its channel.
    channel = program * world_size
    # One thread makes the atomics. These barriers extend their order to the program's others.
    tl.debug_barrier()
    for step in range(1, world_size):
        receiver = (rank + step) % world_size
        word = tl.load(pads + receiver).to(tl.pointer_type(tl.int32)) + channel + rank
        # The word stays 1 until the receiver has taken the last barrier's signal.
        while tl.atomic_cas(word, 0, 1, sem="release", scope="sys") != 0:
            pass
    for step in range(1, world_size):
        sender = (rank + world_size - step) % world_size
        while tl.atomic_cas(own_pad + channel + sender, 1, 0, sem="acquire", scope="sys") != 1:
            pass
    tl.debug_barrier()
