"""Kernels that make mistakes, or look closely, under the interpreter."""

import time

import triton
import triton.language as tl

import symmem.triton as nvshmem


def kernel(function):
    return nvshmem.requires_nvshmem(triton.jit(function))


@kernel
def call(function: tl.constexpr, arguments):
    function(*arguments)  # line: call


@triton.jit
def put_further(dst, src, shift, n, pe):
    nvshmem.put(dst + shift, src, n, pe)  # line: put_further


@kernel
def put_in_a_helper(dst, src, shift, n, pe):
    put_further(dst, src, shift, n, pe)


@kernel
def put_at_address(address, src, n):
    nvshmem.put(address.to(src.dtype), src, n, 0)  # line: put_at_address


@kernel
def through_ptr(tensor, pe, shift, valid, verb: tl.constexpr):
    at = tl.arange(0, 8)
    pointers = nvshmem.ptr(tensor, pe) + shift + at  # line: ptr
    if verb == "load":
        tl.load(pointers, mask=at < valid)  # line: load
    elif verb == "store":
        tl.store(pointers, 1, mask=at < valid)  # line: store
    else:
        tl.atomic_add(pointers, 1, mask=at < valid)  # line: atomic


@kernel
def through_ptrs(tensor, valid):
    peers = tl.arange(0, 4)
    tl.load(nvshmem.ptr(tensor, peers), mask=peers < valid)


@kernel
def look_around(seen, dst, src, then: tl.constexpr):
    nvshmem.get_nbi(dst, src, 1, 0)  # line: get_nbi
    tl.store(seen, tl.load(dst))
    then()
    tl.store(seen + 1, tl.load(dst))


@kernel
def relay(flags, how: tl.constexpr, spins=None):
    """Each program waits for the next, so they can finish only in reverse."""
    own = flags + tl.program_id(0)
    if how == "wait":
        nvshmem.wait_until(own + 1, nvshmem.CMP_NE, 0)  # line: wait
    elif how == "load":
        while tl.load(own + 1, volatile=True) == 0:  # line: spin
            pass
    elif how == "atomic":
        while tl.atomic_add(own + 1, 0) == 0:  # line: spin_atomic
            pass
    else:
        while tl.load(own + 1, volatile=True) == 0:  # line: spin_busily
            tl.atomic_add(spins, 1)
    tl.store(flags + tl.program_id(0), tl.load(own + 1) + 1)


@kernel
def reread(out, scalar, times):
    total, turn = 0, 0
    while turn < times:
        total += tl.load(scalar)
        turn += 1
    tl.store(out + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), total)


@kernel
def long_loops(word, seconds: tl.constexpr):
    """Both end, though they keep reading the same value."""
    for _ in range(40):
        tl.atomic_max(word, 0)
        time.sleep(seconds / 40)
    at = 0
    while at < 40:
        nvshmem.put(word + at, word, 1, tl.load(word))
        time.sleep(seconds / 40)
        at += 1


@kernel
def spin_past_a_wait(flags):
    while nvshmem.signal_wait_until(flags, nvshmem.CMP_EQ, 0) == 0:
        pass


@kernel
def through_descriptors(out, given, tensor, rows):
    made = tl.make_tensor_descriptor(nvshmem.ptr(tensor, 0), [rows, 4], [4, 1], [4, 4])
    out.store([0, 0], given.load([0, 0]) + made.load([0, 0]))


@kernel
def barrier_beside_a_reply(flags):
    """Rank 1 reaches the barrier only once rank 0's second program has answered it."""
    if nvshmem.my_pe() == 1:
        if tl.program_id(0) == 0:
            nvshmem.wait_until(flags + 2, nvshmem.CMP_EQ, 1)
            nvshmem.signal_op(flags, 1, nvshmem.SIGNAL_SET, 0)
            nvshmem.wait_until(flags + 1, nvshmem.CMP_EQ, 1)
            nvshmem.barrier_all()
    elif tl.program_id(0) == 0:
        nvshmem.barrier_all()
    else:
        nvshmem.wait_until(flags, nvshmem.CMP_EQ, 1)
        nvshmem.signal_op(flags + 1, 1, nvshmem.SIGNAL_SET, 1)


@triton.autotune([triton.Config({"block": 4})], key=[])
@nvshmem.requires_nvshmem
@triton.jit
def tuned(out, block: tl.constexpr):
    tl.store(out + tl.arange(0, block), nvshmem.n_pes())


@triton.jit
def undecorated(out):
    tl.store(out, nvshmem.my_pe())


@triton.jit
def flicker(word, torn, writes: tl.constexpr):
    """Stores 0 and -1 to one word in turn, or counts the loads that see anything else."""
    at = tl.arange(0, 1 << 16)
    if writes:
        tl.store(word + 0 * at, -(at % 2))
    else:
        seen = tl.load(word + 0 * at, volatile=True)
        tl.atomic_add(torn, tl.sum(((seen != 0) & (seen != -1)).to(tl.int32)))


@triton.jit
def wait_for_any(words, count):
    if tl.program_id(0) == 0:
        total = tl.zeros((), tl.int64)
        while total == 0:
            for at in range(count):
                total += tl.load(words + at, volatile=True)
    tl.atomic_add(words, 1)
