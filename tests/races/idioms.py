"""Locks and tiles, as more forms of `litmus`. Only a rank that interprets imports this.

The interpreter starts programs in order, so these would all come out right if they were run.
"""

import triton
import triton.language as tl

import symmem.triton as nvshmem
from tests.races.litmus import FORMS, IN_ANY_ORDER, litmus

__all__ = ["FORMS"]


@litmus([(True,)], [(False,), IN_ANY_ORDER], programs=3)
def the_last_to_arrive_reads(t, flags, ones, rank, counts: tl.constexpr):
    tl.store(t + tl.program_id(0), 1)
    if counts:
        is_last = tl.atomic_add(flags, 1) == 2
    else:
        tl.atomic_add(flags, 1)
        is_last = tl.program_id(0) == 2
    if is_last:
        tl.load(t + tl.arange(0, 4))


@litmus(
    *([(width, True)] for width in (1, 64)),
    *([(width, False), IN_ANY_ORDER] for width in (1, 64)),
    programs=2,
)
def split_k(t, flags, ones, rank, width: tl.constexpr, waits: tl.constexpr):
    """The first program clears the sums."""
    sums = t.to(tl.pointer_type(tl.float32)) + tl.arange(0, width)
    if tl.program_id(0) == 0:
        tl.store(sums, 0.0)
        tl.atomic_xchg(flags, 1)
    elif waits:
        while tl.atomic_cas(flags, 1, 1) == 0:
            pass
    before = tl.atomic_add(sums, 1.0)
    tl.store(ones, tl.sum(before))


@litmus([("sys",)], [(None,), 'scope="sys" at {add}'])
def tiles_added_among_ranks(t, flags, ones, rank, scope: tl.constexpr):
    sums = nvshmem.ptr(t, 0).to(tl.pointer_type(tl.float32)) + tl.arange(0, 64)
    tl.atomic_add(sums, 1.0, scope=scope)  # add
    if rank == 0:
        while tl.min(tl.load(sums, volatile=True)) < 3.0:
            pass
        tl.load(sums)


@litmus([()], programs=2)
def a_block_of_flags(t, flags, ones, rank):
    words = t.to(tl.pointer_type(tl.int32))
    if tl.program_id(0) == 0:
        tl.store(flags, 1)
        tl.atomic_add(words + tl.arange(0, 64), 1)
    else:
        while tl.atomic_add(words + 63, 0) == 0:
            pass
        tl.load(flags)


@triton.jit
def many_flags(t, words, sem: tl.constexpr, step):
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        at = tl.arange(0, 256)
        if sem == "ptx":
            text: tl.constexpr = "fence.acq_rel.gpu; red.add.u64 [$1], 1;"
            tl.inline_asm_elementwise(text, "=r,l", [words + at], tl.int32, False, 1)
        elif sem == "floats":
            floats: tl.constexpr = "st.release.gpu.f64 [$1], 0d3FF0000000000000;"
            tl.inline_asm_elementwise(floats, "=r,l", [words + at], tl.int32, False, 1)
        else:
            tl.atomic_add(words + at, 1 + step * at, sem=sem)
    else:
        while tl.atomic_add(words + 255, 0) == 0:
            pass
        tl.load(t)


@litmus([()])
def a_writer_reads_the_word_that_is_polled(t, flags, ones, rank):
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1), 1)
        tl.load(nvshmem.ptr(t, 1))
    elif rank == 1:
        while tl.load(t, volatile=True) == 0:
            pass


@litmus([()], programs=2)
def a_lock(t, flags, ones, rank):
    lock, count = nvshmem.ptr(flags, 0), nvshmem.ptr(t, 0)
    while tl.atomic_cas(lock, 0, 1, scope="sys") == 1:
        pass
    tl.store(count, tl.load(count) + 1)
    tl.atomic_xchg(lock, 0, scope="sys")


@triton.jit
def ptx(instruction: tl.constexpr):
    tl.inline_asm_elementwise(instruction + "; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@litmus(
    [("fence.sc.gpu",)],
    [("fence.acq_rel.gpu",), IN_ANY_ORDER],
    [("fence.sc.cta",), IN_ANY_ORDER],
    programs=2,
)
def dekkers_lock(t, flags, ones, rank, fence: tl.constexpr):
    """It is store buffering: only with `fence.sc` must one of the two see the other's flag."""
    me = tl.program_id(0)
    tl.atomic_xchg(flags + me, 1, sem="relaxed")
    ptx(fence)
    if tl.atomic_add(flags + 1 - me, 0, sem="acquire") == 0:
        tl.store(t, 1)
    tl.atomic_xchg(flags + me, 0, sem="release")


@litmus([(), IN_ANY_ORDER], programs=2)
def sc_fences_that_happen_to_run_in_order(t, flags, ones, rank):
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        ptx("membar.sys")
        tl.load(flags, volatile=True)
    else:
        tl.atomic_xchg(flags, 1, sem="relaxed")
        ptx("membar.sys")
        tl.load(t)
