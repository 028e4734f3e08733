"""Work on emulated streams, which is ordered only by the host's queueing and by events."""

import torch.distributed as dist

from symmem._runtime import streams
from tests.races.support import check, collector

CASES, case = collector()


@case
def two_streams(w, racy):
    w.t.fill_(1)
    with streams.on("stream 1"):
        w.t.add_(1)  # race
    streams.record(7, "stream 1")
    if not racy:
        streams.wait(7, "stream 2")
    with streams.on("stream 2"):
        w.t.sum()  # race


@case
def the_host(w, racy):
    if racy:
        streams.record(7, "stream 1")
    with streams.on("stream 1"):
        w.t.fill_(1)  # race
    if not racy:
        streams.record(7, "stream 1")
    streams.wait(7, None)
    w.t.sum()  # race


@case
def a_barrier_orders_only_its_stream(w, racy):
    with streams.on("stream 1"):
        w.t.fill_(1)  # race
    with streams.on("stream 2" if racy else "stream 1"):
        w.h.barrier()
        w.on(w.next).sum()  # race


@case
def a_read_beside_the_barriers_stream(w, racy):
    with streams.on("stream 1"):
        w.t.fill_(1)  # race
        w.h.barrier()
    with streams.on("stream 2" if racy else "stream 1"):
        w.on(w.next).sum()  # race


@case
def a_collective_on_a_stream(w, racy):
    with streams.on("stream 1"):
        dist.all_reduce(w.t)  # race
    with streams.on("stream 2" if racy else "stream 1"):
        w.t.sum()  # race


def test_streams_are_actors():
    found = check(CASES)
    assert "(add_, on stream 1)" in found["two_streams"]
    assert "wait_stream, so that stream 2 waits for stream 1 before" in found["two_streams"]
    assert "to mend it: synchronize with stream 1 before" in found["the_host"]
    wait = "to mend it: wait_stream, so that stream 2 waits for stream 1 before"
    assert f"{wait} the barrier at" in found["a_barrier_orders_only_its_stream"]
    assert f"{wait} {__file__}" in found["a_read_beside_the_barriers_stream"]
