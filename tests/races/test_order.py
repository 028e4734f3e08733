"""What puts one rank's accesses before another's, and what does not."""

import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from tests.races.support import check, collector, reports

CASES, case = collector()


@case
def a_barrier(w, racy):
    w.t.fill_(1)  # race
    time.sleep(0.05) if racy else w.h.barrier()  # The data comes out right either way.
    assert w.on(w.next).sum() >= 0  # race


@case
def a_barrier_orders_only_its_group(w, racy):
    pair = dist.new_group([0, 1])
    handle = symmem.rendezvous(w.t, pair) if w.rank < 2 else None
    if w.rank == 0:
        w.t.fill_(1)  # race
    if handle:
        handle.barrier(channel=8)
    if w.rank == (2 if racy else 1):
        w.on(0).sum()  # race


@case
def order_is_transitive(w, racy):
    if w.rank == 0:
        w.t.fill_(1)  # race
        w.h.put_signal(1)
    elif w.rank == 1:
        if racy:
            w.h.put_signal(2)
        w.h.wait_signal(0)
        if not racy:
            w.h.put_signal(2)
    else:
        w.h.wait_signal(1)
        w.on(0).sum()  # race


@case
def a_signal_orders_only_what_came_before_it(w, racy):
    if w.rank == 0:
        w.t[0].fill_(1)
        ops.signal(w.flags[0], 1, 1)
        w.t[1].fill_(1)  # race
    elif w.rank == 1:
        time.sleep(0.02)
        ops.wait_until(w.flags[0], "==", 1)
        w.on(0)[1 if racy else 0].sum()  # race


@case
def a_wait_follows_only_the_signal_that_it_needed(w, racy):
    if w.rank == 0:
        ops.signal(w.flags[0], 1, 1)
        ops.put_with_signal(torch.ones(8), w.h, 1, w.flags[0], 2)  # race
    elif w.rank == 1:
        while w.unseen_flag() < 2:
            pass
        ops.wait_until(w.flags[0], ">=", 1 if racy else 2)
        w.t.sum()  # race


@case
def a_reader_that_is_far_behind(w, racy):
    if w.rank == 0:
        ops.signal(w.flags[0], 1, 1)
        w.t.fill_(1)  # race
        for value in range(2, 1100):
            ops.signal(w.flags[0], value, 1)
    elif w.rank == 1:
        while w.unseen_flag() < 1099:
            time.sleep(0.01)
        ops.wait_until(w.flags[0], ">=", 1 if racy else 2)
        w.on(0).sum()  # race


@case
def a_counter_of_signals(w, racy):
    if w.rank:
        flag, row = w.flags[0], torch.ones(8)
        ops.put_with_signal(row, w.h, 0, flag, 1, offset=8 * w.rank, op=" Add")  # race
    else:
        ops.wait_until(w.flags[0], ">=", 1 if racy else 2)
        w.t.sum()  # race


@case
def a_negative_flag(w, racy):
    if w.rank == 0:
        w.t.fill_(1)  # race
        ops.signal(w.flags[0], -1, 1)
    elif w.rank == 1:
        ops.wait_until(w.flags[0], "<=" if racy else "<", 0)
        w.on(0).sum()  # race


@case
def put_signal_follows_the_wait_for_the_one_before(w, racy):
    for step in range(8):
        slot = step % (2 if racy else 3)
        if w.rank == 0:
            w.on(1)[slot].fill_(step)  # race
            w.h.put_signal(1)
        elif w.rank == 1:
            w.h.wait_signal(0)
            w.t[slot].sum()  # race


@case
def a_lock(w, racy):
    lock = w.flags.view(torch.int32)[w.rank if racy else 0]
    for _ in range(20):
        while ops.atomic_compare_swap(lock, 0, 1, 0):
            pass
        w.on(0).add_(1)  # race
        ops.atomic_swap(lock, 0, 0)
    dist.barrier()
    assert racy or w.on(0)[0, 0] == 20 * w.size


@case
def a_ticket_lock(w, racy):
    ticket = int(ops.atomic_fetch_add(w.flags[0], 1, 0))
    while ops.atomic_fetch_add(w.flags[1], 0, 0) != ticket:
        pass
    if racy:
        ops.atomic_fetch_add(w.flags[1], 1, 0)
    w.on(0).add_(1)  # race
    if not racy:
        ops.atomic_fetch_add(w.flags[1], 1, 0)


@case
def a_broadcast_orders_the_root_first(w, racy):
    if w.rank == 0:
        w.t[0].fill_(1)  # race
    ops.broadcast(w.t[7], root=2 if racy else 0)
    if w.rank == 1:
        w.on(0)[0].sum()  # race


@case
def all_to_all_v_orders_only_those_who_send(w, racy):
    if w.rank == 0:
        w.t[0].fill_(1)  # race
    ops.all_to_all_v(w.t[4:], torch.ones(3, 8), torch.tensor([1, 0 if racy else 1, 1]))
    if w.rank == 1:
        w.on(0)[0].sum()  # race


@case
def only_the_first_rendezvous_orders(w, racy):
    other = symmem.empty(1)
    w.t.fill_(1)  # race
    symmem.rendezvous(w.t if racy else other)
    w.on(w.next).sum()  # race


@case
def a_refused_collective_orders_nothing_and_spoils_nothing(w, racy):
    w.t[0].fill_(1)  # race
    with pytest.raises((symmem.SymmemError, TypeError)):
        ops.all_reduce("a string" if w.rank else w.t[7])
    if not racy:
        ops.all_reduce(w.t[7])
    w.on(w.next)[0].sum()  # race


@case
def a_set_can_erase_an_add(w, racy):
    ops.signal(w.flags[0], 1, 0, "set" if racy and w.rank == 1 else "add")  # race


@case
def a_flag_that_is_put(w, racy):
    if w.rank == 0:
        ops.put(torch.ones(1, dtype=torch.int64), w.flags_h, 1)
        w.t.fill_(1)  # race
        ops.put(torch.tensor([2]), w.flags_h, 1)
    elif w.rank == 1:
        ops.wait_until(w.flags[0], ">=", 1 if racy else 2)
        w.on(0).sum()  # race


# Three faults that have been reported from real programs.


@case
def a_one_shot_loop_without_its_last_barrier(w, racy):
    for step in range(3):
        w.t.fill_(step)  # race
        w.h.barrier()
        sum(w.on(rank) for rank in range(w.size))  # race
        if not racy:
            w.h.barrier()


@case
def a_flag_that_is_zeroed_while_a_peer_signals(w, racy):
    w.flags.zero_()  # race
    if not racy:
        w.h.barrier()
    ops.signal(w.flags[0], 1, w.next)  # race


@case
def a_barrier_that_always_writes_one(w, racy):
    def barrier(number):
        for rank in range(w.size):
            ops.signal(w.flags[w.rank], 1 if racy else number, rank)
        for rank in range(w.size):
            ops.wait_until(w.flags[rank], ">=", 1 if racy else number)

    barrier(1)
    w.t.fill_(1)  # race
    time.sleep(0.02)
    barrier(2)
    w.on(w.next).sum()  # race


@case
def a_flag_that_is_reset_between_barriers(w, racy):
    for _ in range(3):
        ops.put_with_signal(torch.ones(8), w.h, w.next, w.flags[0], 1)  # race
        ops.wait_until(w.flags[0], ">=", 0 if racy else 1)
        w.t.sum()  # race
        w.h.barrier()
        w.flags.zero_()
        w.h.barrier()


def test_each_kind_of_order():
    found = check(CASES, 3)
    assert all(report.startswith("1 race in") for report in found.values())


def test_under_strict_allocation_and_rendezvous_order_nothing():
    def zeroed_and_signalled(w, barrier=False):
        flag = symmem.zeros(1, dtype=torch.int64)
        handle = symmem.rendezvous(flag)
        symmem.empty(1)
        if barrier:
            handle.barrier()
        ops.signal(flag, 1, w.next)
        dist.barrier()

    programs = {"bare": zeroed_and_signalled, "mended": lambda w: zeroed_and_signalled(w, True)}
    assert reports(programs) == {"bare": None, "mended": None}
    strict = reports(programs, strict=True)
    assert strict["mended"] is None
    assert "(fill_)" in strict["bare"]
    assert "atomic write" in strict["bare"]
