"""Kernels with the atomics that Triton has from 3.9."""

import triton
import triton.language as tl


@triton.jit
def copy(dest, source, reads, writes):
    at = tl.arange(0, 8)
    values = tl.atomic_load(source + at, at < reads)  # line: load
    tl.atomic_store(dest + at, values, at < writes)  # line: store


@triton.jit
def poll(out, flags, expected, timeout: tl.constexpr = None):
    at = tl.arange(0, 2)
    tl.store(out + at, tl.atomic_poll(flags + at, expected + at, timeout_ns=timeout))  # line: poll


@triton.jit
def spin(flag, way: tl.constexpr):
    if way == "load":
        while tl.atomic_load(flag) != 5:  # line: spin on a load
            pass
    else:
        while not tl.atomic_poll(flag, 5, timeout_ns=1000):  # line: spin on a poll
            pass


@triton.jit
def give_up(flag, tries):
    while tries > 0:
        tries = tl.where(tl.atomic_poll(flag, 5, timeout_ns=20_000_000), 0, tries - 1)


@triton.jit
def relay(flags, timeout: tl.constexpr):
    """Each program waits for the next, so they can finish only in reverse."""
    own = flags + tl.program_id(0)
    own.atomic_store((own + 1).atomic_poll(1, timeout_ns=timeout))


@triton.jit
def in_one_thread(flag, name: tl.constexpr, sem: tl.constexpr):
    if tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1) == 0:
        # The operand is true, so it serves as a load's mask and as the others' value.
        getattr(tl, "atomic_" + name)(flag, tl.program_id(0) == 0, sem=sem)
