"""Symmetric tensors that are sent to another process."""

import contextlib
import errno
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch

import symmem
from symmem.testing import LeakError, assert_all_freed, run_ranks
from tests.backends.nvshmem import rig
from tests.support import ROOT
from tests.support.ranks import eventually
from tests.torch.bridge.support import compiled_bridge

pytestmark = pytest.mark.every_torch
MIB = 1 << 20


def heap_pages():
    """The kernel's count, in bytes, for every heap file that this process has open."""
    files = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "symmem-heap" in os.readlink(path := f"/proc/self/fd/{fd}"):
                files[os.stat(path).st_ino] = os.stat(path).st_blocks * 512
    return sum(files.values())


@contextlib.contextmanager
def worker(serve):
    """A process in no group, and a connection to it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        yield ours, process
    finally:
        process.kill()
        process.join()


def obey(connection):
    held = []
    while True:
        command = connection.recv()
        if not isinstance(command, str):
            held.append(command)
            command = "None"
        connection.send(eval(command))


def ask(connection, command):
    connection.send(command)
    assert connection.poll(60)
    return connection.recv()


def test_the_receiver_and_the_peers_all_see_the_same_memory():
    def body(rank):
        with worker(obey) as (connection, _):
            weights = torch.nn.Parameter(symmem.zeros(2, 3))
            handle = symmem.rendezvous(weights)
            ask(
                connection,
                {"all": weights, "column": weights.detach()[:, 1], "plain": torch.ones(1)},
            )
            assert symmem.is_symm_mem_tensor(weights)
            weights.detach().add_(1 + rank)
            assert ask(connection, "held[0]['column'].add_(10).tolist()") == [11 + rank] * 2
            assert ask(connection, "type(held[0]['all']), held[0]['all'].requires_grad") == (
                torch.nn.Parameter,
                True,
            )
            handle.barrier()
            theirs = handle.get_buffer(1 - rank, [3], torch.float32)
            assert theirs.tolist() == [2 - rank, 12 - rank, 2 - rank]
            handle.barrier()

    run_ranks(body, 2)


@pytest.mark.parametrize("ending", ["drops it", "is killed"])
def test_the_receiver_is_a_sharer_until_it(ending):
    def body(rank):
        with worker(obey) as (connection, process):
            message = ForkingPickler.dumps(symmem.full((8 * MIB,), 7, dtype=torch.uint8))
            assert symmem.num_active_allocations() == 0
            connection.send_bytes(message)
            connection.recv()
            tenant = symmem.full((8 * MIB,), 1, dtype=torch.uint8)
            assert ask(connection, "held[0].unique().tolist()") == [7]
            del tenant
            with pytest.raises(LeakError, match="sent to another process"):
                assert_all_freed()
            assert heap_pages() >= 8 * MIB
            if ending == "drops it":
                ask(connection, "held.clear()")
            else:
                process.kill()
                process.join()
            assert_all_freed()
            assert heap_pages() < MIB

    run_ranks(body, 1)


def test_a_tensor_outlasts_its_sender_and_then_its_pages_go():
    def send(connection):
        kept = [symmem.full((8 * MIB,), each, dtype=torch.uint8) for each in (1, 2)]
        connection.send(kept[0])
        connection.recv()
        connection.send(kept[1])
        connection.recv()

    def body(rank):
        with worker(send) as (connection, _):
            first = connection.recv()
            connection.send(None)
            too_late = connection.recv_bytes()
        with pytest.raises(
            symmem.PeerLostError, match=r"test_lending.py:\d+: its sender has exited"
        ):
            pickle.loads(too_late)
        symmem.finalize()
        assert first.unique().tolist() == [1]
        del first
        assert heap_pages() < MIB

    run_ranks(body, 1, backend=None)


def test_a_message_is_received_once_even_by_its_sender_and_finalize_leaves_nothing():
    def body(rank):
        before = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        tensor = symmem.zeros(4)
        for _ in range(200):
            received = pickle.loads(message := ForkingPickler.dumps(tensor))
            received += 1
        assert tensor.tolist() == [200] * 4
        with pytest.raises(symmem.SymmemError, match="received already"):
            pickle.loads(message)
        with pytest.raises(symmem.InvalidArgumentError, match="only its owner"):
            ForkingPickler.dumps(received[1:])
        ForkingPickler.dumps(tensor)  # Never received.
        del tensor, received
        symmem.finalize()
        eventually(
            lambda: (len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))) == before
        )

    run_ranks(body, 1, backend=None)


def test_share_memory_still_moves_a_tensor_out():
    tensor = symmem.full((4,), 2.0).share_memory_()
    assert tensor.is_shared()
    assert (symmem.num_active_allocations(), tensor.sum()) == (0, 8)


def test_what_only_ranks_can_share_is_refused_and_stays_where_it_is():
    def refused(tensor, why):
        address = tensor.data_ptr()
        with pytest.raises(symmem.InvalidArgumentError, match=why):
            ForkingPickler.dumps(tensor)
        assert tensor.data_ptr() == address

    def body(rank):
        refused(symmem.empty(4, device="cuda"), "on CUDA")
        handle = symmem.rendezvous(tensor := symmem.empty(4))
        refused(handle.get_buffer(1 - rank, [4], tensor.dtype), "only its owner")
        refused(handle.get_signal_pad(rank), "signal pad")

    rig.run(body, 2)
    run_ranks(lambda rank: refused(symmem.empty(4), "strict"), 1, strict=True)


@pytest.mark.slow
def test_the_example():
    with compiled_bridge():
        output = subprocess.check_output(
            [sys.executable, ROOT / "examples/publish_weights.py"], text=True, timeout=200
        )
    assert (output.count("as the trainer's is"), output.splitlines()[-1]) == (3, "all freed")


def refuses_to_send(tensor):
    try:
        ForkingPickler.dumps(tensor)
    except symmem.InvalidArgumentError as error:
        return "only its owner" in str(error)
    return False


def test_neither_an_heir_nor_one_who_borrowed_twice_can_send_it_on():
    def body(rank):
        tensor = symmem.zeros(4)
        with worker(lambda to: to.send([refuses_to_send(tensor), torch.ones(1).tolist()])) as ends:
            assert ends[0].recv() == [True, [1]]
        first, second = (pickle.loads(ForkingPickler.dumps(tensor)) for _ in range(2))
        del second
        assert refuses_to_send(first)

    run_ranks(body, 1)


def test_a_loaders_worker_keeps_seeing_a_symmetric_dataset():
    def body(rank):
        data = symmem.zeros(2, 3)
        loader = torch.utils.data.DataLoader(
            data, batch_size=None, num_workers=1, persistent_workers=True, timeout=60
        )
        for epoch in range(3):
            assert [row.tolist() for row in loader] == [[epoch] * 3] * 2
            data += 1

    run_ranks(body, 1)


def test_lending_recovers_when_descriptors_have_run_out():
    def body(rank):
        accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

        def failing_once(listener):
            if failures:
                raise failures.pop()
            return accept(listener)

        symmem.init(timeout=20)
        with mock.patch.object(socket.socket, "accept", failing_once):
            assert pickle.loads(ForkingPickler.dumps(symmem.full((1,), 7))).item() == 7
        assert not failures

    run_ranks(body, 1)
