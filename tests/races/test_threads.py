"""A rank's threads are ordered only where one has waited for another."""

import concurrent.futures
import contextlib
import ctypes
import io
import logging
import queue
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from symmem.testing import run_ranks
from tests.races.support import World, check, collector, report_of

pytestmark = pytest.mark.every_torch

CASES, case = collector()


def by_chance(happened):
    """Waits for a list to fill, which the check cannot see. So the data always comes out right."""
    while not happened:
        time.sleep(0.001)


def started(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def hand_over(w, racy, send, receive):
    """A worker writes, and the main thread tells the peer."""
    written = []
    thread = started(lambda: (w.t.fill_(1), send(), written.append(1)))  # race
    by_chance(written)
    racy or receive()
    w.h.barrier()
    w.on(w.next).sum()  # race
    thread.join()


def handing_over(name, make):
    def program(w, racy):
        hand_over(w, racy, *make())

    program.__name__, program.__wrapped__ = name, hand_over
    CASES.append(program)


handing_over("an_event", lambda: ((e := threading.Event()).set, e.wait))
handing_over("a_polled_event", lambda: ((e := threading.Event()).set, e.is_set))
handing_over("a_semaphore", lambda: ((s := threading.Semaphore(0)).release, s.acquire))
handing_over("a_queue", lambda: (lambda: q.put(1), (q := queue.Queue()).get))
handing_over("a_simple_queue", lambda: (lambda: q.put(1), (q := queue.SimpleQueue()).get))
handing_over("a_lock", lambda: ((k := threading.Lock()).acquire() and k.release, k.acquire))
handing_over("a_done_future", lambda: (lambda: f.set_result(1), (f := torch.futures.Future()).done))
handing_over("torchs_future", lambda: (lambda: f.set_result(1), (f := torch.futures.Future()).wait))


@case
def a_worker_that_is_joined_too_late(w, racy):
    written = []
    thread = started(lambda: written.append(w.t.fill_(1).shape))  # race
    by_chance(written) if racy else thread.join()
    w.h.barrier()
    w.on(w.next).sum()  # race
    thread.join()


@case
def a_worker_that_does_not_wait_for_the_barrier(w, racy):
    met, event = [], threading.Event()

    def work():
        by_chance(met) if racy else event.wait()
        w.on(w.next).sum()  # race

    thread = started(work)
    w.t.fill_(1)  # race
    w.h.barrier()
    for _ in range(1100):  # The judge forgets what every thread has come after.
        w.flags.zero_()
    met.append(event.set())
    thread.join()


@case
def a_lock_of_the_program_but_not_that_of_a_log(w, racy):
    handler, written = logging.StreamHandler(io.StringIO()), []
    record, lock = logging.makeLogRecord({}), threading.RLock()

    def work():
        with lock:
            w.t.fill_(1)  # race
        written.append(handler.handle(record))

    thread = started(work)
    by_chance(written)
    handler.handle(record)
    with contextlib.nullcontext() if racy else lock:
        w.h.barrier()
    w.on(w.next).sum()  # race
    thread.join()


@case
def a_pool(w, racy):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for wait in (lambda f: f.result(), lambda f: concurrent.futures.wait([f])):
            written = []
            future = pool.submit(lambda to: to.append(w.t.fill_(1).shape), written)  # race
            by_chance(written)
            time.sleep(0.01)
            racy or wait(future)
            w.h.barrier()
            w.on(w.next).sum()  # race
            w.h.barrier()


@case
def a_worker_that_makes_the_call(w, racy):
    called = []
    w.t.fill_(1)  # race

    def work():
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        called.append(future.then(lambda _: w.on(w.next).sum()).wait())

    thread = started(work)
    by_chance(called) if racy else thread.join()
    w.on(w.next).sum()  # race
    thread.join()


def test_each_case_with_its_race_and_without():
    found = check(CASES)
    assert "threads are ordered only by" in found["a_worker_that_is_joined_too_late"]


def test_a_worker_that_is_older_than_the_check_and_threads_that_share_a_lock():
    def main(rank):
        w, tasks, lock = World(), queue.Queue(), threading.Lock()

        def serve():
            while True:
                tasks.get()()
                tasks.task_done()

        def read_on_the_worker():
            w.t.fill_(1)
            w.h.barrier()
            tasks.put(lambda: w.on(w.next).sum())
            tasks.join()

        def add():
            with lock:
                w.t.add_(1)

        started(serve)
        time.sleep(0.05)
        assert report_of(read_on_the_worker) is None
        assert report_of(lambda: [each.join() for each in [started(add), started(add)]]) is None

    run_ranks(main, 2)


def test_a_worker_that_is_blocked_in_native_code_when_the_check_begins():
    def main(rank):
        w, tasks, results = World(), queue.SimpleQueue(), queue.SimpleQueue()

        def read_on_the_worker():
            w.t.fill_(1)
            w.h.barrier()
            tasks.put(lambda: w.on(w.next).sum())
            results.get()
            w.h.barrier()
            w.t.fill_(2)

        def serve():
            result = tasks.get()()
            results.put(result)

        started(serve)
        time.sleep(0.05)
        assert report_of(read_on_the_worker) is None

    run_ranks(main, 2)


def test_a_check_leaves_no_hook_behind_and_asks_an_event_without_its_lock():
    def main(rank):
        classes = [threading.Condition, threading.Event, queue.SimpleQueue]
        classes += map(type, (threading.Lock(), threading.RLock(), ctypes.c_int, ctypes.Array))
        before, audited, event = [dict(vars(each)) for each in classes], set(), threading.Event()

        def ask_as_a_signal_handler_may():
            event.set()
            with event._cond:
                assert event.is_set()

        sys.addaudithook(lambda name, _: audited.add(name))
        assert report_of(ask_as_a_signal_handler_may) is None
        assert [dict(vars(each)) for each in classes] == before
        assert audited
        assert "sys.addaudithook" not in audited

    run_ranks(main, 2)
