"""No work is done on a wrong result, and a process that had one cannot claim success."""

import os
import subprocess
import sys

import pytest
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._runtime.context import context
from symmem.testing import RankError

from . import rig
from .faults import expect_a_stop, provoking, run_to_a_fault


@pytest.mark.parametrize("replayed", [False, True])
def test_nothing_that_was_queued_behind_a_fault_runs(replayed):
    backend = rig.gpu()

    def body(rank):
        symmem.init("cuda", early_checks=False)
        gradient, weight = (symmem.zeros(8, device="cuda") for _ in range(2))
        ops.all_reduce(gradient)

        def step():
            ops.all_reduce(gradient, ["min", "max"][rank])
            rig.fill(weight, 1)

        with provoking(backend):
            (rig.capture(step) if replayed else step)()
        expect_a_stop(backend, symmem.AsymmetryError, r"test_faults.py:\d+.*min.*max")
        assert rig.call("double_catch_up", 0) != 0, "torch's own calls must fail too"
        assert not weight.any()

    run_to_a_fault(backend, body, 2)


PROGRAM = """
import multiprocessing, pathlib, sys, time
import symmem
from tests.backends.nvshmem import rig

def work(ending):
    rig.install(pathlib.Path(sys.argv[1]), 0)
    symmem.rendezvous(tensor := symmem.empty(4, device="cuda")).wait_signal(0, timeout_ms=200)
    if ending != "returns":  # That one exits before the kernel has found its fault.
        rig.synchronize()
    if ending == "hangs":
        time.sleep(60)
    if ending == "fails":
        sys.exit(3)
    if ending == "closes its output":
        sys.stdout.close()

for ending in ("returns", "fails", "closes its output", "hangs"):
    worker = multiprocessing.get_context("fork").Process(target=work, args=[ending], daemon=True)
    worker.start()
    if ending == "hangs":
        input()
    else:
        worker.join()
        print(worker.exitcode != 0, flush=True)
work("returns")
"""


def test_a_fault_is_printed_unasked_and_the_exit_status_is_not_0():
    command = [sys.executable, "-c", PROGRAM, rig.build()]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=rig.ROOT, text=True, **pipes) as program:
        # The fourth report is from the worker that sleeps, and so makes no further call.
        reports = (line for line in program.stderr if "wait_signal(channel 0) at <string>" in line)
        assert len(list(zip(range(4), reports, strict=False))) == 4
        output, errors = program.communicate("\n", timeout=120)
    assert (output.split(), program.returncode) == (["True"] * 3, 1), errors
    assert "rank 0 did not answer within 0.2 s" in errors


ENDINGS = """
import multiprocessing, pathlib, sys
import symmem
from tests.backends.nvshmem import rig

def work(ending):
    rig.install(pathlib.Path(sys.argv[1]), 0)
    symmem.init("cuda", timeout=1)
    rig.call("double_fault") if ending == "an assertion" else rig.delay(ending)

for ending in ("an assertion", 60, 0.05):
    worker = multiprocessing.get_context("fork").Process(target=work, args=[ending])
    worker.start()
    worker.join()
    print(worker.exitcode, flush=True)
work("an assertion")
"""


def test_work_that_fails_without_a_report_or_never_ends_fails_the_exit():
    command = [sys.executable, "-c", ENDINGS, rig.build()]
    done = subprocess.run(command, cwd=rig.ROOT, capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.returncode) == (["1", "1", "0"], 1), done.stderr
    assert done.stderr.count("waiting for the device") == 2
    assert "symmem: the work queued on the GPU did not finish within 1 s" in done.stderr


INTERRUPTED = """
import pathlib, signal, sys
import symmem
from tests.backends.nvshmem import rig

rig.install(pathlib.Path(sys.argv[1]), 0)
symmem.init("cuda")
rig.delay(60)
signal.signal(signal.SIGALRM, signal.default_int_handler)
starter = type(symmem._runtime.context.context.nvshmem)
drain = starter.drain_at_exit
starter.drain_at_exit = lambda self: (signal.setitimer(signal.ITIMER_REAL, 0.5), drain(self))
"""


def test_an_interrupt_of_the_exits_wait_fails_the_exit():
    command = [sys.executable, "-c", INTERRUPTED, rig.build()]
    done = subprocess.run(command, cwd=rig.ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1, done.stderr
    assert "interrupted before the work queued on the GPU had finished" in done.stderr


ONE_ENDS_FIRST = """
import os, pathlib, sys, torch.distributed as dist, symmem
from tests.backends.nvshmem import rig

def work(rank, ending):
    rig.install(pathlib.Path(sys.argv[1]), rank)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/{ending}", rank=rank, world_size=2)
    handle = symmem.rendezvous(tensor := symmem.empty(4, device="cuda"))
    if rank == 1:
        handle.wait_signal(1, timeout_ms=100_000)
        if ending != "faults":
            with rig.new_stream():
                rig.delay(2)
                handle.put_signal(1)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0 and ending == "finalizes":
        del tensor
        symmem.finalize()
        os._exit(0)
    if rank == 0 and ending == "faults":
        rig.call("double_fault")
    sys.exit()

for ending in ("exits", "finalizes", "faults"):
    ranks = [os.fork() or work(rank, ending) for rank in range(2)]
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks), flush=True)
"""


def test_only_a_peer_that_fails_ends_the_waits_of_a_rank_that_exits_later(tmp_path):
    command = [sys.executable, "-c", ONE_ENDS_FIRST, rig.build(), tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, cwd=rig.ROOT, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.splitlines() == ["0 0", "0 0", "1 1"], done.stderr
    assert "when symmem ended the wait, and rank 0 of the world has exited" in done.stderr


def test_a_peer_that_exits_first_does_not_fail_work_that_needs_no_peer():
    def body(rank):
        symmem.init("cuda")
        dist.barrier()
        if rank == 1:
            os._exit(0)
        rig.delay(0.5)
        context.nvshmem.drain_at_exit()
        raise RuntimeError("it has drained")

    with pytest.raises(RankError, match="RuntimeError: it has drained"):
        rig.run(body, 2)


@pytest.mark.parametrize("finalized", [False, True])
def test_a_rank_of_run_ranks_that_returns_after_a_fault_has_failed(finalized):
    def body(rank):
        symmem.rendezvous(tensor := symmem.empty(4, device="cuda")).wait_signal(0, timeout_ms=200)
        del tensor
        if finalized:
            dist.destroy_process_group()
            symmem.finalize()

    with pytest.raises(RankError, match="PeerTimeoutError: wait_signal"):
        rig.run(body, 1)


def test_finalize_without_its_peers_leaves_a_waiting_kernel_its_whole_timeout():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(4, device="cuda"))
        handle.wait_signal(0)
        with rig.new_stream():
            rig.delay(0.5)
            handle.put_signal(0)
        del tensor
        dist.destroy_process_group()
        symmem.finalize()
        assert rig.call("double_synchronize") == 0

    rig.run(body, 1)


def test_a_peers_death_stops_a_kernel_that_waits():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(4, device="cuda"))
        if rank == 0:
            handle.wait_signal(1)
        dist.barrier()
        if rank == 1:
            os._exit(0)
        with pytest.raises(symmem.PeerLostError):
            symmem.collect()
        with pytest.raises(symmem.PeerLostError):
            ops.put(tensor, handle, 0)
        telltale = "wait_signal.*when symmem ended the wait, and rank 1 of the world has exited"
        expect_a_stop(rig, symmem.PeerLostError, telltale)
        raise RuntimeError("it has stopped")

    with pytest.raises(RankError, match="RuntimeError: it has stopped"):
        rig.run(body, 2)
