"""The calls of torch.distributed, as accesses and as order, under each backend."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from symmem.testing import assert_no_leaks
from tests.races.support import check, collector, reports

RANKS = range(3)


def ones(count=1):
    return torch.ones(count)


def some():
    return [ones() for _ in RANKS]


def functional(name, tensor):
    return getattr(torch.ops._c10d_functional, name)(tensor, "sum", dist.group.WORLD.group_name)


def wait_tensor(tensor):
    return torch.ops._c10d_functional.wait_tensor(tensor)


def between(rank, send, receive):
    """From rank 0 to rank 1."""
    return (send, receive, lambda: None)[rank]()


EVERY_PAIR = {(one, other) for one in RANKS for other in RANKS if one != other}
FROM_1, TO_1 = {(1, 0), (1, 2)}, {(0, 1), (2, 1)}
#: Each call, and the pairs of ranks that it orders.
FLOWS = {
    "barrier": (lambda rank: dist.barrier(), EVERY_PAIR),
    "all_reduce": (lambda rank: dist.all_reduce(ones()), EVERY_PAIR),
    "all_reduce of nothing": (lambda rank: dist.all_reduce(ones(0)), set()),
    "all_gather": (lambda rank: dist.all_gather(some(), ones()), EVERY_PAIR),
    "all_gather_object": (lambda rank: dist.all_gather_object([0] * 3, rank), EVERY_PAIR),
    "reduce_scatter": (lambda rank: dist.reduce_scatter_tensor(ones(), ones(3)), EVERY_PAIR),
    "all_to_all": (lambda rank: dist.all_to_all_single(ones(3), ones(3)), EVERY_PAIR),
    "uneven all_to_all": (
        lambda rank: dist.all_to_all_single(
            ones(), ones(), [int(r == (rank - 1) % 3) for r in RANKS],
            [int(r == (rank + 1) % 3) for r in RANKS],
        ),
        {(0, 1), (1, 2), (2, 0)},
    ),
    "broadcast": (lambda rank: dist.broadcast(ones(), 1), FROM_1),
    "scatter": (lambda rank: dist.scatter(ones(), some() if rank == 1 else None, 1), FROM_1),
    "reduce": (lambda rank: dist.reduce(ones(), 1), TO_1),
    "gather": (lambda rank: dist.gather(ones(), some() if rank == 1 else None, 1), TO_1),
    "send": (
        lambda rank: between(rank, lambda: dist.send(ones(), 1), lambda: dist.recv(ones(), 0)),
        {(0, 1)},
    ),
    "recv from any": (
        lambda rank: between(rank, lambda: dist.send(ones(), 1), lambda: dist.recv(ones())),
        {(0, 1)},
    ),
    "functional": (
        lambda rank: wait_tensor(functional("all_reduce", ones())),
        EVERY_PAIR,
    ),
}  # fmt: skip


@pytest.fixture(params=["gloo", "symmem"])
def backend(request):
    return request.param


@pytest.mark.every_torch
def test_a_call_orders_ranks_along_its_flow_of_data(backend):
    def probing(call, writer, reader):
        def program(w):
            if w.rank == writer:
                w.t.fill_(1)
            call(w.rank)
            if w.rank == reader:
                w.on(writer).sum()

        return program

    programs = {
        (name, pair): probing(call, *pair)
        for name, (call, _) in FLOWS.items()
        for pair in sorted(EVERY_PAIR)
    }
    found = reports(programs, 3, backend=backend)
    for name, (_, ordered) in FLOWS.items():
        assert {pair for pair in EVERY_PAIR if found[name, pair] is None} == ordered, name


CASES, case = collector()


@case
def a_result(w, racy):
    dist.all_reduce(w.t)  # race
    if not racy:
        dist.barrier()
    w.on(w.next).sum()  # race


@case
def an_input(w, racy):
    w.on(w.next)[0 if racy else 1].fill_(1)  # race
    dist.all_gather_into_tensor(torch.empty(24), w.t[0])  # race


@case
def a_piece_may_arrive_before_the_other_ranks_begin(w, racy):
    if w.rank == 1:
        w.on(0)[2 if racy else 1].sum()  # race
    dist.all_gather_into_tensor(w.t[:3].view(-1), ones(8))  # race


@case
def a_subgroup(w, racy):
    pair = dist.new_group([1, 2])
    if w.rank == 2:
        w.t.fill_(1)  # race
    if w.rank:
        dist.broadcast(ones(), 2, pair)
    if w.rank == (0 if racy else 1):
        w.on(2).sum()  # race


def overlapped(wait):
    def case(w, racy):
        work = dist.all_reduce(w.t, async_op=True)  # race
        time.sleep(0.02)
        if not racy:
            wait(work)
        w.h.barrier()
        w.on(w.next).sum()  # race
        work.wait()

    case.__name__ = f"asynchronous, until {wait.__name__}"
    return case


@case
@overlapped
def wait(work):
    work.wait()


@case
@overlapped
def a_poll(work):
    while not work.is_completed():
        time.sleep(0.001)


@case
@overlapped
def its_future(work):
    work.get_future().wait()


@case
@overlapped
def a_future_made_from_it(work):
    future = work.get_future()
    future.then(lambda done: None).wait()


@case
@overlapped
def all_futures(work):
    futures = [work.get_future()]
    torch.futures.collect_all(futures).wait()


@case
def an_asynchronous_call_orders_nothing_until_then(w, racy):
    w.t.fill_(1)  # race
    work = dist.barrier(async_op=True)
    time.sleep(0.02) if racy else work.wait()
    w.on(w.next).sum()  # race
    work.wait()


@case
def a_rank_races_with_its_own_call(w, racy):
    works = [dist.all_reduce(w.t[0], async_op=True)]  # race
    works.append(dist.broadcast(w.t[1], 0, async_op=True))
    w.t[0 if racy else 2].sum()  # race
    for work in works:
        work.wait()


@case
def a_method_of_the_group(w, racy):
    work = dist.group.WORLD.allreduce([w.t])  # race
    time.sleep(0.05) if racy else work.wait()
    w.t.sum()  # race
    work.wait()


@case
def a_callback_is_no_wait(w, racy):
    work, done = dist.all_reduce(w.t, async_op=True), threading.Event()  # race
    work.get_future().then(lambda _: done.set())
    done.wait() if racy else work.wait()
    w.t.sum()  # race
    work.wait()


@case
def a_callback_may_use_the_result_but_only_it(w, racy):
    done = threading.Event()
    future = dist.all_reduce(w.t, async_op=True).get_future()  # race
    future = future.then(lambda result: result.value()[0].div_(3)).then(lambda _: w.t.neg_())
    future.add_done_callback(lambda _: done.set())
    done.wait() if racy else future.wait()
    w.t.sum()  # race
    done.wait()


@case
def a_callback_may_complete_another_future(w, racy):
    mine = torch.futures.Future()
    future = dist.all_reduce(w.t, async_op=True).get_future()  # race
    future.add_done_callback(lambda _: mine.set_result(None))
    None if racy else mine.wait()
    w.t.sum()  # race
    mine.wait()


@case
def a_callback_on_the_backends_thread(w, racy):
    time.sleep(0.02 * (w.rank == 1))
    future = dist.all_reduce(ones(), async_op=True).get_future()
    future.then(lambda _: w.rank == 0 and w.t[0].zero_()).wait()  # race
    w.on(0)[0 if racy else 1].sum()  # race


@case
def a_call_that_is_never_waited_for(w, racy):
    dist.all_reduce(w.t[0], async_op=True)  # race
    dist.barrier()
    w.on(w.next)[0 if racy else 1].sum()  # race


@case
def a_functional_collective(w, racy):
    group = dist.group.WORLD.group_name
    result = torch.ops._c10d_functional.all_reduce_(w.t, "sum", group)  # race
    if not racy:
        wait_tensor(result)
    w.h.barrier()
    w.on(w.next).sum()  # race
    wait_tensor(result)


@case
def a_receiver_may_write_what_was_sent(w, racy):
    if w.rank == 0:
        dist.isend(w.t, 1).wait() if racy else dist.send(w.t, 1)  # race
    elif w.rank == 1:
        dist.recv(torch.empty(8, 8), 0)
        w.on(0).zero_()  # race


@case
def messages_meet_by_their_tags(w, racy):
    if w.rank == 0:
        first = dist.isend(ones(), 1, tag=1)
        w.t.fill_(1)  # race
        dist.isend(ones(), 1, tag=2).wait()
        first.wait()
    elif w.rank == 1:
        works = {tag: dist.irecv(ones(), 0, tag=tag) for tag in (2, 1)}
        works.pop(1 if racy else 2).wait()
        w.on(0).sum()  # race
        works.popitem()[1].wait()


@case
def a_batch_of_messages(w, racy):
    previous = (w.rank - 1) % w.size
    batch = [dist.P2POp(dist.isend, w.t[0], w.next), dist.P2POp(dist.irecv, w.t[1], previous)]
    works = dist.batch_isend_irecv(batch)  # race
    w.t[1 if racy else 0].sum()  # race
    for work in works:
        work.wait()


@pytest.mark.every_torch
def test_a_calls_accesses_last_until_it_is_waited_for(backend):
    found = check(CASES, 3, backend=backend)
    assert "(all_reduce, until it is waited for)" in found["asynchronous, until wait"]
    assert "to mend it: wait for the all_reduce before" in found["a_rank_races_with_its_own_call"]


def test_the_check_keeps_no_tensor_of_a_call(backend):
    def program(w):
        with assert_no_leaks(track="all"):
            dist.all_reduce(ones(), async_op=True).wait()
            dist.all_reduce(ones(), async_op=True).get_future().wait()
            dist.group.WORLD.allreduce([ones()]).wait()

    assert reports({"": program}, backend=backend) == {"": None}


def ddp_waits_where_it_cannot_be_seen(w, racy):
    model = torch.nn.Linear(8, 8, bias=False)
    model.weight.data = w.t
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        w.h.barrier()
        w.on(w.next).sum()  # race
        with ddp.no_sync() if racy else contextlib.nullcontext():
            ddp(torch.ones(8)).sum().backward()
        optimizer.step()  # race


def ddp_waits_for_what_its_hook_returns(w, racy):
    def hook(_, bucket):
        future = dist.all_reduce(w.t, async_op=True).get_future()  # race
        racy and w.t.sum()  # race
        return future.then(lambda _: bucket.buffer())

    ddp = DistributedDataParallel(torch.nn.Linear(8, 8, bias=False))
    ddp.register_comm_hook(None, hook)
    ddp(torch.ones(8)).sum().backward()
    w.t.sum()


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.parametrize("backend", ["gloo", "symmem"])
@pytest.mark.with_dynamo
def test_ddp(backend):
    check([ddp_waits_where_it_cannot_be_seen, ddp_waits_for_what_its_hook_returns], backend=backend)


def test_only_gloo_writes_to_the_other_ranks_of_a_reduce():
    def program(w):
        if w.rank == 0:
            w.on(1).sum()
        dist.reduce(w.t, 0)

    assert "write by rank 1" in reports({"": program})[""]
    assert reports({"": program}, backend="symmem") == {"": None}
