"""What a GPU's threads would do, when a kernel tells them apart."""

import torch
import triton
import triton.language as tl

from .common import asm, refused, site, sync_threads, thread


@triton.jit
def add(words, value):
    asm("red.add.s32 [$1], $2;", "=r,l,r", (words, value))


def after(kernel, *arguments, size=4, **options):
    words = torch.zeros(size, dtype=torch.int32)
    kernel[(1,)](words, *arguments, **options)
    return words.tolist()


@triton.jit
def _below(words, limit, size: tl.constexpr):
    if thread() < limit:
        add(words + tl.arange(0, size) if size else words, 1)


def check_each_active_thread_runs_the_snippet():
    assert after(_below, 1, 0) == [1, 0, 0, 0]
    assert after(_below, 5, 0) == [5, 0, 0, 0]
    assert after(_below, 999, 0) == [128, 0, 0, 0]
    assert after(_below, 999, 0, num_warps=1) == [32, 0, 0, 0]
    assert after(_below, 0, 4) == [0, 0, 0, 0]
    assert after(_below, 1, 4) == [1, 0, 0, 0]
    assert after(_below, 3, 4) == [1, 1, 1, 0]
    assert after(_below, 6, 4) == [2, 2, 1, 1]
    assert after(_below, 999, 4) == [32] * 4
    assert after(_below, 999, 256, size=256) == [1] * 256
    with refused(r"only some threads take, but the compiler chooses .* shape \(256,\)"):
        after(_below, 4, 256, size=256)


@triton.jit
def _in_the_snippet(words, register: tl.constexpr, size: tl.constexpr):
    text: tl.constexpr = (
        f"{{.reg .pred p; mov.u32 $0, {register}; setp.eq.u32 p, $0, 1; @p red.add.u32 [$1], 1;}}"
    )
    asm(text, "=r,l", (words + tl.arange(0, size),))


def check_a_predicate_on_the_thread():
    assert after(_in_the_snippet, "%tid.x", 4) == [0, 1, 0, 0]
    assert after(_in_the_snippet, "%laneid", 4) == [0, 4, 0, 0]
    assert after(_in_the_snippet, "%warpid", 4) == [8] * 4
    assert after(_in_the_snippet, "%tid.y", 4) == [0] * 4
    with refused("reads the number of its thread, but the compiler chooses"):
        after(_in_the_snippet, "%tid.x", 256, size=256)


@triton.jit
def _as_data(words, source, count):
    """Each thread copies its own elements, with scalars alone."""
    index = thread()
    while index < count:
        value = tl.load(source + index, index % 2 == 0, other=-1)
        if index % 3 == 0:
            value, extra = value * 10, 1
        elif index % 3 == 1:
            extra = 2
        else:
            extra = tl.where(index > 100, 3, 4)
        asm("st.b32 [$1], $2;", "=r,l,r", (words + index, value + extra))
        index += asm("mov.u32 $0, %ntid.x;", "=r", ())
    sync_threads()
    add(words + count, index)


def check_scalars_differ_between_threads():
    def wanted(index):
        value = -1 if index % 2 else index
        return [value * 10 + 1, value + 2, value + (3 if index > 100 else 4)][index % 3]

    got = after(_as_data, torch.arange(300, dtype=torch.int32), 300, size=301)
    assert got == [*map(wanted, range(300)), sum(range(300, 428))]


@triton.jit
def _with_tritons_own(words):
    index = tl.arange(0, 128)
    tl.store(words + index, thread())
    sync_threads()
    if thread() == 0:
        tl.store(words + thread(), 7)
        tl.atomic_add(words + 1, 10, sem="relaxed")
    if thread() < 2:
        tl.store(words + 2 + tl.arange(0, 2), tl.load(words + tl.arange(0, 2)) + thread())


def check_tritons_own_accesses():
    assert after(_with_tritons_own, size=128) == [7, 11, 7, 12, *range(4, 128)]


@triton.jit
def _barriers(words, text: tl.constexpr):
    asm(text, "=r,l", (words,))


def check_a_barrier_holds_the_threads_that_come_early():
    text = """{
        .reg .pred p;
        mov.u32 $0, %tid.x;
    delay:
        setp.gt.s32 p, $0, 120; sub.s32 $0, $0, 1; @p bra delay;
        red.add.u32 [$1], 1;
        barrier.cta.sync.aligned 1, 128;
        ld.b32 $0, [$1];
        red.add.u32 [$1+4], $0;
    }"""
    assert after(_barriers, text) == [128, 128 * 128, 0, 0]
    with refused("bar.sync at .* waits for 128 threads, but 32 reach it"):
        after(
            _barriers, "{.reg .pred p; mov.u32 $0, %warpid; setp.eq.u32 p, $0, 0; @p bar.sync 0;}"
        )


@triton.jit
def _mistakes(words, which: tl.constexpr):
    me, block = thread(), words + tl.arange(0, 4)
    if which == "store":
        tl.store(words + me, 1)  # line: store
    if which == "range":
        for _ in range(me):  # line: range
            add(words, 1)
    if which == "choice":
        add(words, 1 if me == 0 else 2)
    if which == "splat":
        tl.store(block, me)
    if which == "2-d":
        add(block[:, None], 1)
    if me == 1:
        if which == "skipped":
            tl.store(words, 1)
        if which == "return":
            return  # line: return
    if me == 0:
        if which == "block":
            tl.store(block, 1)
        if which == "result":
            add(words, tl.atomic_add(words + 1, 0, sem="relaxed"))
        if which == "bar":
            sync_threads()
        if which == "barrier":
            tl.debug_barrier()
        if which == "sum":
            tl.sum(tl.arange(0, 4))
    add(words + 3, 1)


def check_what_cannot_be_known_is_refused():
    for which, message in {
        "store": f"tl.store at {site('store', _mistakes)} needs one value for the whole program",
        "range": f"at {site('range', _mistakes)} needs one value",
        "choice": "conditional expression at .* needs one value",
        "splat": "several of those hold each of its elements",
        "2-d": r"repeats its atomic .* shape \(4, 1\)",
        "skipped": "a branch that thread 0 does not take",
        "return": f"a return at {site('return', _mistakes)} is in a branch",
        "block": "thread 1 does not take, .* to element 1",
        "result": "uses the result of tl.atomic_add",
        "bar": "waits for 128 threads, but 1 reach it",
        "barrier": "tl.debug_barrier at .* needs all 128 threads",
        "sum": "a reduction at .* needs all 128 threads",
    }.items():
        with refused(message):
            after(_mistakes, which)
    assert after(_mistakes, "none") == [0, 0, 0, 128]


@triton.jit
def _in_a_branch(words):
    for _ in range(2):
        if thread() == 0:
            _unused = tl.atomic_add(words, 1, sem="relaxed")
    own = thread()
    if own < 2:
        tl.assume(own < 2)
        add(words + 1, 1)
    tl.store(words + 2, tl.extra.cuda.num_threads())


def check_what_holds_in_a_branch_raises_no_alarm():
    assert after(_in_a_branch, num_warps=2) == [2, 2, 64, 0]


@triton.jit
def _one_warp_assigns(words, warp):
    block = tl.zeros([4], tl.int32)
    if thread() // 32 == warp:
        block += 1
    if thread() // 32 == warp:
        add(words + tl.arange(0, 4), block)


def check_a_block_keeps_what_a_branch_assigns_or_raises():
    assert after(_one_warp_assigns, 0) == [8] * 4
    with refused("assigns a block in thread 32 but not in thread 0"):
        after(_one_warp_assigns, 1)


@triton.jit
def _tickets(words, way: tl.constexpr, takers):
    at = tl.arange(0, 2)
    ticket = asm("atom.add.u32 $0, [$1], 1;", "=r,l", (words + at,))
    if way == "arithmetic":
        ticket = tl.where(at >= 0, (ticket.to(tl.float32) * 2).to(tl.int32), 0)
    elif way == "an address":
        ticket = tl.load((words.to(tl.int64) + ticket % 2 * 4).to(words.dtype)) - 64
    elif way == "a snippet":
        ticket = asm("mov.u32 $0, $1;", "=r,r", (ticket,))
    elif way == "a sum":
        ticket = tl.sum(ticket) + at * 0
    tl.store(words + 2 + at, ticket + 5)
    if thread() < takers:
        add(words + 2 + at, ticket + 1)


def check_a_result_that_differs_among_an_elements_threads_is_not_taken_for_the_first():
    for way in ("itself", "arithmetic", "an address", "a snippet", "a sum"):
        assert after(_tickets, way, 2) == [64, 64, 6, 6], way
        with refused("gave different results to the threads that hold one element"):
            after(_tickets, way, 3)
