"""The classic litmus tests and idioms, for three ranks. Only a rank that interprets imports this.

A line that advice should name ends in a comment, and the advice has that comment's word in braces.
"""

import inspect
import re

import torch
import triton
import triton.language as tl

import symmem.triton as nvshmem
from symmem.triton import CMP_EQ, CMP_GE, SIGNAL_ADD, SIGNAL_SET

#: For each form of each test, a function of a `World`, and all the advice that it should get.
FORMS = {}


def litmus(*forms, programs=1, then=None):
    """Each form is the kernel's last arguments, followed by its advice. A clean form has none."""

    def add(function):
        kernel = nvshmem.requires_nvshmem(triton.jit(function))
        lines, first = inspect.getsourcelines(function)
        marks = (re.search(r"  # (\w+)$", line) for line in lines)
        sites = {mark[1]: f"{__file__}:{n}" for n, mark in enumerate(marks, first) if mark}
        for arguments, *advice in forms:

            def run(w, arguments=arguments):
                ones = torch.ones(8, dtype=torch.int64)
                kernel[(programs,)](w.t.view(torch.int64), w.flags, ones, w.rank, *arguments)
                if then:
                    then(w)

            FORMS[function.__name__, arguments] = run, {each.format(**sites) for each in advice}

    return add


NEEDS_RELEASE = 'sem="release" at {send}, or a fence before it'
NEEDS_ACQUIRE = 'an atomic with sem="acquire" at {wait}, or a fence after it'
NEEDS_FENCE = "fence() before the signal_op at {send}"
IN_ANY_ORDER = (
    "a kernel's programs run in any order: give each bytes of its own, order them with atomics "
    '(sem="release" and "acquire"), or use two kernels'
)


@litmus(
    [("release", "acquire", "sys", "sys", False)],
    [("relaxed", "relaxed", "sys", "sys", True)],
    [("relaxed", "acquire", "sys", "sys", False), NEEDS_RELEASE],
    [("release", "relaxed", "sys", "sys", False), NEEDS_ACQUIRE],
    [("relaxed", "relaxed", "sys", "sys", False), f"{NEEDS_RELEASE}, and {NEEDS_ACQUIRE}"],
    [("release", "acquire", None, "sys", False), 'scope="sys" at {send}'],
    [("release", "acquire", "sys", "cta", False), 'scope="sys" at {wait}'],
    [("relaxed", "relaxed", "sys", "gpu", True), 'scope="sys" at {wait}'],
)
def message_passing(
    t, flags, ones, rank, release: tl.constexpr, acquire: tl.constexpr,
    sender: tl.constexpr, receiver: tl.constexpr, fences: tl.constexpr,
):  # fmt: skip
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1), 1)
        if fences:
            nvshmem.fence()
        tl.atomic_xchg(nvshmem.ptr(flags, 1), 1, sem=release, scope=sender)  # send
    elif rank == 1:
        while tl.atomic_add(flags, 0, sem=acquire, scope=receiver) != 1:  # wait
            pass
        if fences:
            nvshmem.fence()
        tl.load(t)


SEND, WAIT = (
    "st.relaxed.sys.global.u32 [$1], 1; mov.u32 $0, 0;",
    "ld.relaxed.sys.global.u32 $0, [$1];",
)


@litmus(
    [(SEND.replace("relaxed", "release"), WAIT.replace("relaxed", "acquire"), "")],
    [(f"membar.sys; {SEND}", WAIT, "fence.acq_rel.sys;")],
    [(f"fence.sc.gpu; {SEND}", WAIT, "fence.acq_rel.sys;"), 'scope="sys" at {send}'],
    [(f"membar.sys; {SEND}", WAIT, "membar.gl;"), 'scope="sys" at {fence}'],
    [
        (f"{SEND} membar.sys;", WAIT, "membar.sys;"),
        "fence() before the st.relaxed.sys.global.u32 at {send}",
    ],
    [(f"membar.sys; {SEND}", WAIT, ""), NEEDS_ACQUIRE],
)
def message_passing_in_ptx(
    t, flags, ones, rank, send: tl.constexpr, wait: tl.constexpr, then: tl.constexpr
):
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1), 1)
        tl.inline_asm_elementwise(send, "=r,l", [nvshmem.ptr(flags, 1)], tl.int32, False, 1)  # send
    elif rank == 1:
        while tl.inline_asm_elementwise(wait, "=r,l", [flags], tl.int32, False, 1) != 1:  # wait
            pass
        tl.inline_asm_elementwise(then + "mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)  # fence
        tl.load(t)


@litmus(
    [("release", None)],
    [("relaxed", None), NEEDS_RELEASE],
    [("release", "cta"), 'scope="gpu" at {send}'],
    programs=2,
)
def message_passing_between_programs(t, flags, ones, rank, sem: tl.constexpr, scope: tl.constexpr):
    if tl.program_id(0) == 1:
        tl.store(t, 1)
        tl.atomic_xchg(flags, 1, sem=sem, scope=scope)  # send
    else:
        while tl.atomic_cas(flags, 1, 1, sem="acquire") != 1:
            pass
        tl.load(t)


@litmus([(1,)], [(0,), IN_ANY_ORDER], programs=2)
def programs_that_overlap(t, flags, ones, rank, stride: tl.constexpr):
    tl.store(t + tl.program_id(0) * stride, 1)


@litmus([("sys",)], [(None,), 'scope="sys" at {add}'], programs=2)
def a_counter_among_ranks(t, flags, ones, rank, scope: tl.constexpr):
    tl.atomic_add(flags + 1, 1)
    tl.atomic_add(nvshmem.ptr(flags, 0), 1, scope=scope)  # add


@litmus(
    [("put", True)],
    [("store", True)],
    [("get", False)],
    [("put", False), NEEDS_FENCE],
    [("store", False), NEEDS_FENCE],
    [("load", False), NEEDS_FENCE],
)
def a_signal(t, flags, ones, rank, how: tl.constexpr, fences: tl.constexpr):
    if rank == 0:
        if how == "put":
            nvshmem.put(t, ones, 4, 1)
        elif how == "get":
            nvshmem.get(ones, t, 4, 1)
        elif how == "store":
            tl.store(nvshmem.ptr(t, 1), 1)
        else:
            tl.load(nvshmem.ptr(t, 1))
        if fences:
            nvshmem.fence()
        nvshmem.signal_op(flags, 1, SIGNAL_SET, 1)  # send
    elif rank == 1:
        nvshmem.signal_wait_until(flags, CMP_EQ, 1)
        tl.store(t, 2)


@litmus([(True,)], [(False,), "a barrier after {store} and before {load}"])
def store_buffering(t, flags, ones, rank, strong: tl.constexpr):
    if rank < 2 and strong:
        tl.atomic_xchg(t, 1, sem="relaxed", scope="sys")
        tl.load(nvshmem.ptr(t, 1 - rank), volatile=True)
    elif rank < 2:
        tl.store(t, 1)  # store
        nvshmem.fence()
        tl.load(nvshmem.ptr(t, 1 - rank), volatile=True)  # load


@litmus(
    [("add", "sys")],
    [("add", "gpu"), 'scope="sys" at {send}'],
    [("set", "sys"), f"{NEEDS_ACQUIRE}, and fence() before the signal_op at {{set}}"],
)
def a_release_sequence(t, flags, ones, rank, how: tl.constexpr, scope: tl.constexpr):
    """Rank 1 acquires nothing, but an update passes rank 0's release on."""
    flag = nvshmem.ptr(flags, 2)
    if rank == 0:
        tl.store(t, 1)
        tl.atomic_xchg(flag, 1, sem="release", scope="sys")
    elif rank == 1:
        while tl.load(flag, volatile=True) != 1:  # wait
            pass
        if how == "add":
            tl.atomic_add(flag, 1, sem="relaxed", scope=scope)  # send
        else:
            nvshmem.signal_op(flags, 2, SIGNAL_SET, 2)  # set
    else:
        nvshmem.signal_wait_until(flags, CMP_EQ, 2)
        tl.load(nvshmem.ptr(t, 0))


@litmus(
    [("acquire", "release")],
    [("relaxed", "release"), NEEDS_ACQUIRE],
    [("acquire", "relaxed"), NEEDS_RELEASE],
)
def a_chain_of_three(t, flags, ones, rank, acquire: tl.constexpr, release: tl.constexpr):
    if rank == 0:
        tl.store(t, 1)
        tl.atomic_xchg(nvshmem.ptr(flags, 1), 1, sem="release", scope="sys")
    elif rank == 1:
        while tl.atomic_cas(flags, 1, 0, sem=acquire, scope="sys") != 1:  # wait
            pass
        tl.atomic_xchg(nvshmem.ptr(flags, 2), 1, sem=release, scope="sys")  # send
    else:
        nvshmem.signal_wait_until(flags, CMP_EQ, 1)
        tl.load(nvshmem.ptr(t, 0))


@litmus(
    [(True,)],
    [
        (False,),
        "quiet() after the put at {put}, or fence() if only a write to rank 2 must follow it",
    ],
)
def a_put_that_a_third_rank_announces(t, flags, ones, rank, completes: tl.constexpr):
    if rank == 0:
        nvshmem.put(t, ones, 1, 2)  # put
        nvshmem.quiet() if completes else nvshmem.fence()
    else:
        nvshmem.signal_wait_until(flags, CMP_EQ, 1)
    if rank < 2:
        nvshmem.fence()
        nvshmem.signal_op(flags, 1, SIGNAL_SET, rank + 1)
    else:
        tl.load(t)


@litmus(
    [(SIGNAL_ADD,)],
    [
        (SIGNAL_SET,),
        "a set can erase an add: add at both lines, give each a word of its own, or order them",
    ],
)
def a_set_and_an_add(t, flags, ones, rank, first: tl.constexpr):
    if rank == 0:
        nvshmem.signal_op(flags, 1, first, 2)
    elif rank == 1:
        nvshmem.signal_op(flags, 1, SIGNAL_ADD, 2)


@litmus([()])
def a_counter_is_reset_once_it_is_full(t, flags, ones, rank):
    nvshmem.signal_op(flags, 1, SIGNAL_ADD, 2)
    if rank == 2:
        while tl.load(flags, volatile=True) != 3:
            pass
        nvshmem.signal_op(flags, 0, SIGNAL_SET, 2)


@litmus(
    [(0, True)],
    [(4, True)],
    [
        (0, False),
        "barrier_all(), or a barrier on the host, between {store} and the reduce at {call}",
    ],
    [
        (4, False),
        "barrier_all(), or a barrier on the host, between {store} and the reduce at {call}",
    ],
)
def the_operands_of_reduce(t, flags, ones, rank, operand: tl.constexpr, meets: tl.constexpr):
    tl.store(t + operand, 1)  # store
    if meets:
        nvshmem.sync_all()
    nvshmem.reduce(0, t + 4, t, 4, "sum")  # call
    nvshmem.reduce(0, t + 8, t + 12, 4, "sum")
    tl.store(t, tl.load(t + 4))


@litmus([(1, True)], [(4, True)], [(1, False), "fence() before the put at {send}"])
def a_flag_sent_by_put(t, flags, ones, rank, words: tl.constexpr, fences: tl.constexpr):
    if rank == 0:
        nvshmem.put(t, ones, 8, 1)
        if fences:
            nvshmem.fence()
        nvshmem.put(flags, ones, words, 1)  # send
    elif rank == 1:
        nvshmem.wait_until(flags + words - 1, CMP_GE, 1)
        tl.load(t + tl.arange(0, 8))
        tl.store(flags + words - 1, 0)


@litmus(
    [(0,)],
    [
        (4,),
        "the tl.load at {wait} does not order them: before {load}, wait for a signal that is sent "
        "after {store} and a fence()",
    ],
    then=lambda w: w.t[0].sum() if w.rank == 1 else None,
)
def data_that_is_its_own_flag(t, flags, ones, rank, then: tl.constexpr):
    at = tl.arange(0, 4)
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1) + 4 + at, 1)  # store
        nvshmem.fence()
        tl.store(nvshmem.ptr(t, 1) + at, 1)
    elif rank == 1:
        tries = 0
        while tries == 0 or tl.min(tl.load(t + at, volatile=True)) == 0:  # wait
            tries += 1
        tl.load(t + then + at)  # load


@litmus([()])
def a_poll_whose_first_try_is_before_its_loop(t, flags, ones, rank):
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1), 1)
    elif rank == 1:
        seen = tl.load(t, volatile=True)
        while seen == 0:
            again = tl.load(t, volatile=True)
            seen = again
        tl.store(t, 0)


@litmus([(), "a barrier after {store} and before {load}"])
def a_loop_that_does_not_poll(t, flags, ones, rank):
    tl.store(t, 1)  # store
    at, total = 0, 0
    while at < 2:
        total += tl.load(nvshmem.ptr(t, (rank + 1) % 3) + at, volatile=True)  # load
        at += 1


@litmus([()], then=lambda w: w.flags.zero_() if w.rank == 1 else None)
def the_host_uses_a_flag_that_its_kernel_consumed(t, flags, ones, rank):
    if rank == 0:
        while tl.atomic_cas(nvshmem.ptr(flags, 1), 0, 1, sem="relaxed", scope="sys") != 0:
            pass
    elif rank == 1:
        while tl.atomic_cas(flags, 1, 0, sem="relaxed", scope="sys") != 1:
            pass
