"""Kernels that run on GPUs and CPUs alike. Between them they call every function."""

import triton
import triton.language as tl

import symmem.triton as nvshmem
from symmem.triton import CMP_GE


@triton.jit
def right():
    return (nvshmem.my_pe() + 1) % nvshmem.n_pes()


@nvshmem.requires_nvshmem
@triton.jit
def pass_on(dst, src, n):
    nvshmem.put(dst, src, n, right())
    nvshmem.barrier_all()


@nvshmem.requires_nvshmem
@triton.jit
def fetch(dst, src, n):
    nvshmem.sync_all()
    nvshmem.get(dst, src, n, right())
    nvshmem.get_nbi(dst + n, src, n, nvshmem.my_pe())
    nvshmem.quiet()
    nvshmem.sync_all()


@nvshmem.requires_nvshmem
@triton.jit
def hand_over(seen, dst, src, flags, word, n: tl.constexpr):
    """Each program sends its own piece, and sums what it was sent."""
    piece, flag = tl.program_id(0) * n, flags + tl.program_id(0)
    nvshmem.putmem_signal_block(
        dst + piece, src + piece, 4 * n, flag, 5, nvshmem.SIGNAL_SET, right()
    )
    nvshmem.fence()
    nvshmem.signal_op(flag, 2, nvshmem.SIGNAL_ADD, right())
    nvshmem.signal_wait_until(flag, CMP_GE, 7)
    tl.store(seen + tl.program_id(0), tl.sum(tl.load(dst + piece + tl.arange(0, n))))
    tl.atomic_add(nvshmem.ptr(word, right()), -1, scope="sys")
    nvshmem.wait_until(word, nvshmem.CMP_LE, -tl.num_programs(0))


@nvshmem.requires_nvshmem
@triton.jit
def gather_firsts(out, addresses, tensor, most: tl.constexpr):
    """``ptr`` with a rank for each element."""
    peers = tl.arange(0, most)
    pointers = nvshmem.ptr(tensor, peers % nvshmem.n_pes())
    tl.store(out + peers, tl.load(pointers))
    tl.store(addresses + peers, pointers.to(tl.int64))


@nvshmem.requires_nvshmem
@triton.jit
def add_up(out, tensor, halves, ranks: tl.constexpr):
    """``ptr`` of a block, with a constant rank; and atomics on 16 bits."""
    at, total = tl.arange(0, 4), tl.zeros([4], tl.float32)
    for peer in tl.static_range(ranks):
        total += tl.load(nvshmem.ptr(tensor + at, peer))
    for _ in range(300):
        tl.atomic_add(nvshmem.ptr(halves, 0) + at // 2, 1.0, mask=at < 3, scope="sys")
    tl.store(out + at, total + nvshmem.quiet() + nvshmem.barrier_all())


@nvshmem.requires_nvshmem
@triton.jit
def collectives(swapped, copied, reduced, source, n, operation: tl.constexpr):
    nvshmem.barrier_all()
    nvshmem.alltoall(0, swapped, source, n)
    nvshmem.broadcast(0, copied, source, n, nvshmem.n_pes() - 1)
    nvshmem.reduce(0, reduced, source, n, operation)


@nvshmem.requires_nvshmem
@triton.jit
def signal_twice(flag, sig_op, pe):
    nvshmem.signal_op(flag, 1, sig_op, pe)
    nvshmem.putmem_signal_block(flag + 1, flag + 2, 8, flag, 1, sig_op, pe)


@nvshmem.requires_nvshmem
@triton.jit
def local_only(out):
    tl.store(out, 3)
