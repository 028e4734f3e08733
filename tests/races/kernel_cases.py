"""Kernels with and without a race. Only a rank that interprets Triton imports this."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import symmem.triton as nvshmem
from symmem.triton import CMP_EQ, SIGNAL_SET

CASES = []


def kernel_case(programs=1):
    """The kernel takes `t`, `flags` and `racy`."""

    def add(function):
        kernel = nvshmem.requires_nvshmem(triton.jit(function))

        def case(w, racy):
            kernel[(programs,)](w.t, w.flags, racy)

        case.__name__, case.__wrapped__ = function.__name__, function
        CASES.append(case)

    return add


@kernel_case()
def a_store_and_a_load(t, flags, racy: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(nvshmem.ptr(t, 1 - nvshmem.my_pe()) + at, 1.0)  # race
    if not racy:
        nvshmem.barrier_all()
    tl.load(t + at)  # race


@kernel_case()
def masks_and_tiles(t, flags, racy: tl.constexpr):
    rows, columns = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    own = (columns % 2 == nvshmem.my_pe()) | ((rows == 5) & (columns == 3) & racy)
    tl.store(nvshmem.ptr(t, 0) + 8 * rows + columns, 1.0, mask=own)  # race


@kernel_case()
def atomics_conflict_only_with_plain_accesses(t, flags, racy: tl.constexpr):
    at = tl.arange(0, 8)
    tl.atomic_add(nvshmem.ptr(t, 1 - nvshmem.my_pe()) + at, 1.0, sem="relaxed", scope="sys")  # race
    tl.atomic_add(t + at, 1.0, sem="relaxed", scope="sys")
    tl.load(t + at, volatile=not racy)  # race


@kernel_case(programs=2)
def a_signal_speaks_for_its_own_program(t, flags, racy: tl.constexpr):
    program = tl.program_id(0)
    if nvshmem.my_pe() == 0:
        tl.store(t + program, 1.0)  # race
        nvshmem.fence()
        nvshmem.signal_op(flags + program, 1, SIGNAL_SET, 1)
    elif program == 1:
        nvshmem.signal_wait_until(flags + 1, CMP_EQ, 1)
        tl.load(nvshmem.ptr(t, 0) + (0 if racy else 1))  # race


@kernel_case(programs=2)
def an_earlier_program_is_not_hidden_by_a_later(t, flags, racy: tl.constexpr):
    program = tl.program_id(0)
    if nvshmem.my_pe() == 0:
        tl.load(nvshmem.ptr(t, 1))  # race
        nvshmem.fence()
        nvshmem.signal_op(flags + program, 1, SIGNAL_SET, 1)
    elif program == 1:
        nvshmem.signal_wait_until(flags + 1, CMP_EQ, 1)
        if not racy:
            nvshmem.wait_until(flags, CMP_EQ, 1)
        tl.store(t, 1.0)  # race


@kernel_case()
def get_nbi_lasts_until_quiet(t, flags, racy: tl.constexpr):
    if nvshmem.my_pe() == 0:
        nvshmem.get_nbi(t + 8, t, 8, 1)  # race
    if not racy:
        nvshmem.quiet()
    nvshmem.sync_all()
    if nvshmem.my_pe() == 1:
        tl.store(t, 1.0)  # race
    nvshmem.barrier_all()


@kernel_case()
def a_broadcast(t, flags, racy: tl.constexpr):
    if nvshmem.my_pe() == 0:
        tl.store(t, 1.0)  # race
    nvshmem.broadcast(0, t + 8, t + 16, 8, int(racy))
    if nvshmem.my_pe() == 1:
        tl.load(nvshmem.ptr(t, 0))  # race


@nvshmem.requires_nvshmem
@triton.jit
def last_one_signals(t, flags, arrivals, order: tl.constexpr):
    if nvshmem.my_pe() == 0:
        tl.store(t + tl.program_id(0), 1.0)  # race
        if tl.atomic_add(arrivals, 1, sem=order) == tl.num_programs(0) - 1:
            nvshmem.fence()
            nvshmem.signal_op(flags, 1, SIGNAL_SET, 1)
    else:
        nvshmem.signal_wait_until(flags, CMP_EQ, 1)
        tl.load(nvshmem.ptr(t, 0) + tl.arange(0, 4))  # race


def an_ordinary_counter_orders_programs(w, racy):
    arrivals = torch.zeros(1, dtype=torch.int32)
    last_one_signals[(4,)](w.t, w.flags, arrivals, "relaxed" if racy else "acq_rel")


@triton.jit
def through_a_table(table, rank):
    own = tl.load(table + rank).to(tl.pointer_type(tl.float32))
    theirs = tl.load(table + 1 - rank).to(tl.pointer_type(tl.float32))
    tl.store(own + tl.arange(0, 8), tl.load(theirs + tl.arange(0, 8)))  # race


def a_plain_kernel(w, racy):
    table = torch.tensor(w.h.buffer_ptrs)
    for turn in range(2):
        if w.rank == turn:
            through_a_table[(1,)](table, w.rank)
        if not racy:
            dist.barrier()


@triton.jit
def by_distance(t, distance):
    tl.load(t + distance)


def a_plain_kernel_may_leave_its_tensor(w, racy):
    w.t.fill_(1)
    if not racy:
        dist.barrier()
    by_distance[(1,)](w.t, (w.h.buffer_ptrs[w.next] - w.t.data_ptr()) // 4)


@nvshmem.requires_nvshmem
@triton.jit
def relaxed_barrier(flags):
    tl.atomic_cas(nvshmem.ptr(flags, 1 - nvshmem.my_pe()), 0, 1, sem="relaxed", scope="sys")
    while tl.load(flags, volatile=True) != 1:
        pass


def a_kernels_start_releases_and_its_end_acquires(w, racy):
    if not racy:
        w.t.fill_(1)
    relaxed_barrier[(1,)](w.flags.view(torch.int32))
    if racy:
        w.t.fill_(1)  # race
    w.on(w.next).sum()  # race


CASES.append(a_kernels_start_releases_and_its_end_acquires)
an_ordinary_counter_orders_programs.__wrapped__ = last_one_signals.fn.fn
a_plain_kernel.__wrapped__ = through_a_table.fn
CASES += [
    an_ordinary_counter_orders_programs,
    a_plain_kernel,
    a_plain_kernel_may_leave_its_tensor,
]


@kernel_case()
def sync_all_completes_no_put(t, flags, racy: tl.constexpr):
    nvshmem.put(t, t + 8, 8, 1 - nvshmem.my_pe())  # race
    if racy:
        nvshmem.sync_all()
    else:
        nvshmem.barrier_all()
    tl.load(t)  # race


@kernel_case()
def a_signal_needs_a_fence(t, flags, racy: tl.constexpr):
    peer = 1 - nvshmem.my_pe()
    nvshmem.put(t, t + 8, 8, peer)  # race
    if not racy:
        nvshmem.fence()
    nvshmem.signal_op(flags, 1, SIGNAL_SET, peer)
    nvshmem.signal_wait_until(flags, CMP_EQ, 1)
    tl.load(t)  # race


@kernel_case()
def a_fence_orders_only_what_goes_to_one_rank(t, flags, racy: tl.constexpr):
    if nvshmem.my_pe() == 0:
        nvshmem.put(t, t + 8, 8, 0)  # race
        if racy:
            nvshmem.fence()
        else:
            nvshmem.quiet()
        nvshmem.signal_op(flags, 1, SIGNAL_SET, 1)
    else:
        nvshmem.signal_wait_until(flags, CMP_EQ, 1)
        nvshmem.get(t, t, 8, 0)  # race


@kernel_case()
def a_put_with_a_signal_carries_only_itself(t, flags, racy: tl.constexpr):
    peer = 1 - nvshmem.my_pe()
    nvshmem.put(t + 1, t + 8, 1, peer)  # race
    nvshmem.putmem_signal_block(t, t + 8, 4, flags, 1, SIGNAL_SET, peer)
    nvshmem.signal_wait_until(flags, CMP_EQ, 1)
    tl.load(t + int(racy))  # race


@nvshmem.requires_nvshmem
@triton.jit
def only_puts(t):
    nvshmem.put(t, t + 8, 8, 1 - nvshmem.my_pe())


def the_end_of_a_kernel_completes_no_put(w, racy):
    only_puts[(1,)](w.t)
    dist.barrier() if racy else w.h.barrier()
    w.t[0].sum()


CASES.append(the_end_of_a_kernel_completes_no_put)
