"""Triton 3.9's atomic loads, stores and polls, as more forms of `litmus`."""

import triton.language as tl

import symmem.triton as nvshmem
from tests.races.litmus import IN_ANY_ORDER, NEEDS_ACQUIRE, NEEDS_RELEASE, litmus
from tests.races.waits import TOO_EARLY

AN_HOUR = tl.constexpr(3600 * 10**9)
MAY_POLL = "if {plain} polls, a wait or an atomic there; if not, a barrier between it and {store}"


@litmus(
    *(
        [(wait, *arguments), *(each.replace("{wait}", f"{{{wait}}}") for each in advice)]
        for wait in ("load", "poll", "timed")
        for arguments, *advice in [
            [(None, None, "sys", "sys")],
            [("relaxed", None, "sys", "sys"), NEEDS_RELEASE],
            [(None, "relaxed", "sys", "sys"), NEEDS_ACQUIRE],
            [(None, None, None, "sys"), 'scope="sys" at {send}'],
            [(None, None, "sys", None), 'scope="sys" at {wait}'],
        ]
    )
)
def a_stored_flag(
    t, flags, ones, rank, wait: tl.constexpr, release: tl.constexpr, acquire: tl.constexpr,
    sender: tl.constexpr, receiver: tl.constexpr,
):  # fmt: skip
    if rank == 0:
        tl.store(nvshmem.ptr(t, 1), 1)
        tl.atomic_store(nvshmem.ptr(flags, 1), -1, sem=release, scope=sender)  # send
    elif rank == 1:
        if wait == "load":
            while tl.atomic_load(flags, sem=acquire, scope=receiver) != -1:  # load
                pass
        elif wait == "poll":
            tl.atomic_poll(flags, -1, sem=acquire, scope=receiver)  # poll
        else:
            while not tl.atomic_poll(flags, -1, acquire, receiver, AN_HOUR):  # timed
                pass
        tl.load(t)


@litmus(
    *([(form, 2)] for form in range(2)),
    [(0, 1), TOO_EARLY.replace("WAIT", "tl.atomic_load at {direct}")],
    [(1, 1), TOO_EARLY.replace("WAIT", "tl.atomic_load at {wrapped}")],
    programs=3,
)
def a_counter_that_is_loaded(t, flags, ones, rank, form: tl.constexpr, needed: tl.constexpr):
    if tl.program_id(0) < 2:
        tl.store(t + tl.program_id(0), 1)  # store
        tl.atomic_add(flags, 1, sem="release")
    else:
        if form == 0:
            while tl.atomic_load(flags) < needed:  # direct
                pass
        else:
            while tl.condition(tl.atomic_load(flags) < needed):  # wrapped
                pass
        tl.load(t + 1)  # load


@litmus([(2,)], [(1,), TOO_EARLY.replace("WAIT", "tl.atomic_poll at {wait}")], programs=3)
def a_block_of_flags(t, flags, ones, rank, count: tl.constexpr):
    """The first program waits for later ones, and for another value from each."""
    me = tl.program_id(0)
    if me == 0:
        senders = 1 + tl.arange(0, count)
        tl.atomic_poll(flags + senders, senders)  # wait
        tl.load(t + 2)  # load
    else:
        tl.store(t + me, 1)  # store
        tl.atomic_store(flags + me, me)


@litmus(
    [("succeeds",)],
    [("is ignored",), IN_ANY_ORDER],
    [("times out",), NEEDS_ACQUIRE],
    programs=2,
)
def a_timed_poll(t, flags, ones, rank, outcome: tl.constexpr):
    """The flag is always set by the time of the poll."""
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        tl.atomic_store(flags, 1)
    elif outcome == "succeeds":
        if flags.atomic_poll(1, timeout_ns=0):
            tl.load(t)
    elif outcome == "is ignored":
        tl.atomic_poll(flags, 1, timeout_ns=0)
        tl.load(t)
    else:
        tl.atomic_poll(flags, 1, sem="relaxed")
        if not tl.atomic_poll(flags, 2, timeout_ns=0):  # wait
            tl.load(t)


@litmus(
    [(True, True)],
    [(False, True), MAY_POLL],
    [(True, False), "a barrier after {overwrite} and before {load}"],
)
def only_atomics_may_meet(t, flags, ones, rank, loads: tl.constexpr, stores: tl.constexpr):
    if rank == 0:
        if loads:
            tl.atomic_load(t, sem="relaxed", scope="sys")  # load
        else:
            tl.load(t)  # plain
    elif rank == 1:
        if stores:
            tl.atomic_store(nvshmem.ptr(t, 0), 1, sem="relaxed", scope="sys")  # store
        else:
            tl.store(nvshmem.ptr(t, 0), 1)  # overwrite


@litmus([()], programs=2)
def a_tile_of_float_flags(t, flags, ones, rank):
    floats = flags.to(tl.pointer_type(tl.float32))
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        tl.atomic_store(floats + tl.arange(0, 16), tl.full((16,), 1.0, tl.float32))
    else:
        while tl.atomic_load(floats + 15) == 0:
            pass
        tl.load(t)
