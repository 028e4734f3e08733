"""A barrier between ranks for each program, on GPUs and under the interpreter."""

import functools
from typing import Any

import triton
import triton.language as tl

from .._base import _C, compat
from . import _rules


@functools.cache
def _assumed_size() -> int:
    """A GPU cannot tell a pad's size from its address, so this stands in if none is given.

    It is never above the default, since a tensor may have been allocated before the size rose.
    """
    sizes = _C.signal_pad_size(), compat.SymmetricMemory.signal_pad_size
    return int(min(_rules.DEFAULT_PAD_SIZE, *sizes))


def _size(given: Any) -> Any:
    return _assumed_size() if getattr(given, "value", given) is None else given


#: One thread waits until the word at ``$1`` is 0, and then stores 1. A GPU may use no atomic here,
#: since PCIe has none. The receiver leaves a word alone while it is 0, and only this program sends
#: on it, so nothing can come between the load and the store.
_SENDING_PTX = """{
    .reg .pred %jumps;
    mov.u32 $0, %tid.x;
    setp.ne.u32 %jumps, $0, 0;
    @%jumps bra sent;
full:
    ld.relaxed.sys.global.u32 $0, [$1];
    setp.ne.u32 %jumps, $0, 0;
    @%jumps bra full;
    st.release.sys.global.u32 [$1], 1;
sent:
}"""


if _rules.INTERPRETED:
    from ._interpreter import functions as _functions

    _jit = triton.jit

    def _check_pad(pad: tl.tensor, needed: tl.tensor, size: Any) -> None:
        _functions.check_pad(pad, needed, _size(size))

    @triton.jit
    def _send(word: tl.tensor) -> None:
        """The CPU has atomics, and interpreting one costs less than the GPU's PTX does."""
        while tl.atomic_cas(word, 0, 1, sem="release", scope="sys") != 0:
            pass

else:

    class _KeyedBySize(triton.JITFunction):
        """Triton's cache must not serve a kernel that another program compiled for another size."""

        @property
        def cache_key(self) -> str:
            return f"{super().cache_key}-{_assumed_size()}"

    _jit = _KeyedBySize

    @tl.core.extern
    def _check_pad(pad: tl.tensor, needed: tl.tensor, size: Any, _semantic: Any = None) -> None:
        # tl.device_assert does nothing unless the kernel is compiled for debugging.
        _semantic.builder.create_assert(
            _semantic.less_equal(needed, _semantic.to_tensor(_size(size))).handle,
            f"program_barrier needs a larger signal pad: {_rules.PAD_ADVICE}",
        )

    @tl.core.extern
    def _send(word: tl.tensor, _semantic: Any = None) -> None:
        _rules.check_barrier_blocks(_semantic.builder.options.num_ctas)
        tl.inline_asm_elementwise(
            _SENDING_PTX, "=&r,l", [word], tl.int32, False, 1, _semantic=_semantic
        )


@_jit
def program_barrier(
    signal_pad_ptrs: tl.tensor,
    rank: tl.tensor,
    world_size: tl.tensor,
    signal_pad_size: tl.tensor = None,
) -> None:
    """Meets the program of the same id on the group's other ranks.

    What any of them did before the call is visible to all of them after it. The arguments are a
    handle's ``signal_pad_ptrs_dev``, ``rank``, ``world_size`` and ``signal_pad_size``. The last
    may be left out if the pad has the default size. The pad needs 4 bytes for each program and
    rank. Two programs of one rank are not ordered, and the call may be repeated at once.
    """
    pads = tl.cast(signal_pad_ptrs, tl.pointer_type(tl.uint64))
    width, height = tl.num_programs(0).to(tl.int64), tl.num_programs(1)
    program = tl.program_id(0) + width * (tl.program_id(1) + height * tl.program_id(2))
    own_pad = tl.load(pads + rank).to(tl.pointer_type(tl.int32))
    _check_pad(own_pad, 4 * width * height * tl.num_programs(2) * world_size, signal_pad_size)
    # As in torch, a pad has a word for each channel and sender. The program's id is its channel.
    channel = program * world_size
    # One thread sends and takes. These barriers extend its order to the program's others.
    tl.debug_barrier()
    for step in range(1, world_size):
        receiver = (rank + step) % world_size
        word = tl.load(pads + receiver).to(tl.pointer_type(tl.int32)) + channel + rank
        # The word stays 1 until the receiver has taken the last barrier's signal.
        _send(word)
    for step in range(1, world_size):
        sender = (rank + world_size - step) % world_size
        while tl.atomic_cas(own_pad + channel + sender, 1, 0, sem="acquire", scope="sys") != 1:
            pass
    tl.debug_barrier()
