"""Symmetric tensors that are sent to another process."""

import contextlib
import errno
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import LeakError, assert_all_freed, run_ranks
from tests.backends.nvshmem import rig
from tests.support import ROOT
from tests.support.children import Child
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
        pickle.loads(message := ForkingPickler.dumps(received))
        with pytest.raises(symmem.SymmemError, match="received already"):
            pickle.loads(message)
        ForkingPickler.dumps([tensor, received])  # Never received.
        del tensor, received
        symmem.finalize()
        eventually(
            lambda: (len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))) == before
        )

    run_ranks(body, 1, backend=None)


def shares_in_place(tensors):
    addresses = [each.data_ptr() for each in tensors]
    return all(each.share_memory_().is_shared() for each in tensors) and addresses == [
        each.data_ptr() for each in tensors
    ]


def test_share_memory_leaves_a_tensor_with_its_peers():
    def body(rank):
        model = torch.nn.Module()
        model.register_buffer("ours", symmem.zeros(4))
        model.register_buffer("plain", torch.zeros(4))
        handle = symmem.rendezvous(model.ours)
        theirs = handle.get_buffer(1 - rank, [4], torch.float32)
        assert not model.plain.is_shared()
        model.share_memory().ours.fill_(1 + rank)
        handle.barrier()
        assert (theirs.tolist(), model.plain.is_shared()) == ([2 - rank] * 4, True)
        received = pickle.loads(ForkingPickler.dumps(model.ours))
        every_kind = [model.ours[1:], theirs, handle.get_signal_pad(rank), received]
        with Child(every_kind) as child:
            assert child.ask(shares_in_place)
        assert shares_in_place(every_kind)

    run_ranks(body, 2)


def test_what_only_ranks_can_share_is_refused_and_stays_where_it_is():
    def refused(tensor, why):
        address = tensor.data_ptr()
        with pytest.raises(symmem.InvalidArgumentError, match=why):
            ForkingPickler.dumps(tensor)
        assert tensor.data_ptr() == address

    def body(rank):
        refused(symmem.empty(4, device="cuda"), "on CUDA")

    def strictly(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(4))
        refused(tensor, "strict")
        refused(handle.get_buffer(1 - rank, [4], tensor.dtype), "strict")
        refused(handle.get_signal_pad(rank), "strict")
        queue = multiprocessing.Queue()
        queue.put(tensor)
        with pytest.raises(symmem.InvalidArgumentError, match="strict"):
            queue.get(timeout=60)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            with pytest.raises(symmem.InvalidArgumentError, match="strict"):
                executor.submit(len, tensor).result(60)
            assert executor.submit(len, "it goes on").result(60) == 10

    rig.run(body, 2)
    run_ranks(strictly, 2, strict=True)


@pytest.mark.slow
def test_the_example():
    with compiled_bridge():
        output = subprocess.check_output(
            [sys.executable, ROOT / "examples/publish_weights.py"], text=True, timeout=200
        )
    assert (output.count("as the trainer's is"), output.splitlines()[-1]) == (3, "all freed")


@pytest.mark.parametrize("how", ["received", "inherited", "inherited strictly", "a peer view"])
def test_a_tensor_that_is_passed_on_through_a_queue_is_the_same_memory_and_outlasts_all(how):
    def forward(there, back, held):
        back.put((held[0] if held else there.get())[1:])
        signal.pause()

    def body(rank):
        fork = multiprocessing.get_context("fork")
        there, back = fork.Queue(), fork.Queue()
        held = [symmem.full((8 * MIB,), 1 + rank, dtype=torch.uint8)]
        theirs = symmem.rendezvous(held[0]).get_buffer(1 - rank, [8 * MIB], torch.uint8)
        if how in ("inherited strictly", "a peer view"):
            held = [theirs]
        dist.barrier()
        inherited = held if how.startswith("inherited") else []
        relay = fork.Process(target=forward, args=(there, back, inherited), daemon=True)
        relay.start()
        if not inherited:
            there.put(held[0])
        passed = back.get(timeout=60)
        relay.kill()
        relay.join()
        held[0].fill_(5)
        assert passed.unique().tolist() == [5]
        passed = pickle.loads(ForkingPickler.dumps(passed))
        del held, inherited, theirs
        eventually(lambda: symmem.num_active_allocations() == 0)
        symmem.collect()
        tenant = symmem.zeros(8 * MIB, dtype=torch.uint8)
        assert passed.unique().tolist() == [5]
        del tenant
        with pytest.raises(LeakError, match="sent to another process"):
            assert_all_freed()
        del passed
        assert_all_freed()
        dist.barrier()
        assert heap_pages() < MIB

    run_ranks(body, 2, strict=how == "inherited strictly")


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


def test_a_queue_whose_sender_runs_out_of_descriptors_raises_at_get():
    def body(rank):
        queue = multiprocessing.Queue()
        queue.put(symmem.zeros(4))
        received = queue.get()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        queue.put(received)
        try:
            with pytest.raises(symmem.BackendUnavailableError, match="ulimit -n"):
                queue.get()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    run_ranks(body, 1, backend=None)
