"""Runs ranks that may be killed, and checks the group that the others go on in."""

import multiprocessing
import os
import signal
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import run_ranks
from tests.support import kernel
from tests.support.ranks import eventually

KILLED = "killed"


def in_a_child(function, *arguments):
    """Returns what the function returns in a fork of this process, or KILLED."""
    ours, theirs = multiprocessing.Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.send((True, function(*arguments)))
        except BaseException:
            theirs.send((False, traceback.format_exc()))
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        try:
            succeeded, result = ours.recv()
        except EOFError:
            succeeded, result = True, KILLED
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == (-signal.SIGKILL if result == KILLED else 0)
    assert succeeded, result
    return result


def launch(request, hosts, body, **options):
    """Runs `body(rank, store)` on a host for each letter, before any process group is made.

    Each runs in a child of its rank, since run_ranks ends all ranks soon after one has died.
    """
    path = str(request.getfixturevalue("tmp_path") / "store")

    def main(rank):
        store = dist.FileStore(path)
        result = body(rank, store)
        store.set(f"done {rank}", "")
        eventually(lambda: store.check([f"done {each}" for each in range(len(hosts))]), 60)
        return result

    def supervise(rank, _=None):
        try:
            return in_a_child(main, rank)
        finally:
            dist.FileStore(path).set(f"done {rank}", "")

    if len(set(hosts)) == 1:
        return run_ranks(supervise, len(hosts), backend=None, **options)
    return request.getfixturevalue("on_hosts")(supervise, hosts, **options)


def join(rank, size, store, seconds=40, **options):
    dist.init_process_group(
        "symmem", None, timedelta(seconds=seconds), size, rank, store, **options
    )


def stall(store):
    store.set("stalled", str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)


def await_stall(store):
    """Returns the process id of the rank that calls `stall`, once that has stopped."""
    pid = int(store.get("stalled"))
    eventually(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T")
    return pid


def check_group(rank, size, group=None):
    """Checks this rank's place, and that collectives and messages work."""
    assert (dist.get_rank(group), dist.get_world_size(group)) == (rank, size)
    assert (group or dist.group.WORLD).name() == "custom"
    assert dist.get_process_group_ranks(group)[rank] == dist.get_rank()
    assert len(dist.get_process_group_ranks(group)) == size
    values = torch.full((3,), rank + 1.0)
    dist.all_reduce(values, group=group, async_op=True).wait()
    assert values.tolist() == [size * (size + 1) / 2] * 3
    if size > 1:
        sent = dist.isend(torch.tensor(rank), group=group, group_dst=(rank + 1) % size)
        dist.recv(received := torch.tensor(-1), group=group, group_src=(rank - 1) % size)
        sent.wait()
        assert received == (rank - 1) % size


def check_sharing(tensor, values, group=None):
    """Checks that the ranks' counterparts of `tensor` are filled with `values`."""
    handle = symmem.rendezvous(tensor, group)
    assert not handle.get_signal_pad(handle.rank).view(torch.int32).any()
    dist.barrier(group)
    for peer, value in enumerate(values):
        assert (handle.get_buffer(peer, tensor.shape, tensor.dtype) == value).all()
    handle.barrier()
    assert ops.all_reduce(symmem.full((2,), 1.0), group=group).tolist() == [len(values)] * 2


def heap_files():
    """The paths of the heaps that this process has open: its own, and one for each taken slot."""
    return [path for path, target in kernel.descriptors().items() if "symmem-heap" in target]


def watch_pages():
    """Returns a function that gives the bytes of real memory in the heaps that are open now."""
    files = [os.open(path, os.O_RDONLY) for path in heap_files()]
    return lambda: sum(os.fstat(each).st_blocks * 512 for each in files)
