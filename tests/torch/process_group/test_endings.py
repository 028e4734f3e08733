"""What finalize(), destroy_process_group and a rank's exit do to calls and messages."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.support import ROOT
from tests.support.ranks import eventually, launcher_store, pretend_host, run_on


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_finalize_keeps_every_message_whose_send_completed(hosts):
    def body(rank):
        groups = [None, dist.new_group(), dist.new_group()]
        following, preceding = (rank + 1) % 3, (rank - 1) % 3
        for turn in range(3):
            for number, group in enumerate(groups):
                for tag in (0, 1):
                    dist.send(
                        torch.full((1000,), 10.0 * turn + number + tag), following, group, tag
                    )
            unmatched = dist.isend(torch.ones(1 << 18), following)
            if turn < 2:
                symmem.finalize()
                with pytest.raises(symmem.SymmemError, match=r"finalize|has left the group"):
                    unmatched.wait()
        room = torch.zeros(1 << 18)
        for number, group in enumerate(groups):
            for tag in (1, 0):
                for turn in range(3):
                    assert dist.recv(room[:1000], group=group, tag=tag) == preceding
                    assert room[:1000].unique().tolist() == [10 * turn + number + tag]
        dist.recv(room, preceding)
        unmatched.wait()
        for _ in range(100):  # The kept messages have not upset the count of what may go at once.
            dist.send(room[:1000], following)
            dist.recv(room[:1000], preceding)

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_destroying_a_group_ends_a_stuck_collective_and_finishes_a_late_one(hosts):
    def body(rank):
        late, stuck, store = dist.new_group(), dist.new_group(), launcher_store()
        time.sleep(0.3 * rank)
        dist.all_reduce(total := torch.ones(1), group=late, async_op=True)
        dist.destroy_process_group(late)
        assert total.item() == 2
        if rank == 1:
            store.wait(["destroyed"])
            with pytest.raises(symmem.SymmemError, match="rank 0"):
                dist.barrier(stuck)
            return
        with ThreadPoolExecutor(1) as pool:
            blocked = pool.submit(lambda: stuck.allreduce([torch.ones(1)]).wait())
            eventually(blocked.running)
            time.sleep(0.2)
            queued = dist.barrier(stuck, async_op=True)
            dist.destroy_process_group(stuck)
            for wait in (blocked.result, queued.wait):
                with pytest.raises(symmem.InvalidArgumentError, match="has been destroyed"):
                    wait()
        store.set("destroyed", "")

    run_on(hosts, body)


def broadcast_to_a_late_rank(rank, path):
    dist.init_process_group("symmem", init_method=f"file://{path}", rank=rank, world_size=2)
    time.sleep(6 * rank)  # That is longer than destroy_process_group would wait.
    dist.broadcast(value := torch.tensor([7 - rank]), 0, async_op=rank == 0)
    assert value.item() == 7


def test_a_rank_that_exits_finishes_its_collectives_with_a_late_peer(tmp_path):
    def body(_):
        torch.multiprocessing.start_processes(
            broadcast_to_a_late_rank, (tmp_path / "store",), 2, start_method="fork"
        )

    run_ranks(body, 1, backend=None)


def outlive_rank_1(rank, hosts, path, status):
    """Rank 1 exits with `status` after a caught exception. Rank 0 waits for what rank 2 sends."""
    pretend_host(hosts[rank])
    dist.init_process_group("symmem", init_method=f"file://{path}", rank=rank, world_size=3)
    store, flag = dist.FileStore(f"{path}.done"), symmem.zeros(1, dtype=torch.int64)
    if shared := len(set(hosts)) == 1:
        symmem.rendezvous(flag)
    dist.barrier()
    if rank == 1:
        del flag
        try:
            raise ValueError
        except ValueError:
            sys.exit(status)
    if rank == 2:
        if status == 0:
            store.wait(["gone"])
            time.sleep(0.3)
            dist.send(torch.ones(1), 0)
            time.sleep(0.3)
            if shared:
                symmem.ops.signal(flag, 1, 0)
        store.wait(["done"])
        return
    with pytest.raises(symmem.PeerLostError):
        dist.recv(torch.ones(1), 1)
    store.set("gone", "")
    waits = [lambda: dist.recv(torch.ones(1)), lambda: symmem.ops.wait_until(flag, "==", 1)]
    for wait in waits[: 1 + shared]:
        if status == 0:
            wait()
        else:
            with pytest.raises(symmem.PeerLostError, match="rank 1"):
                wait()
    store.set("done", "")


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_a_forked_worker_has_finished_only_if_its_status_is_0(hosts):
    def body(_):
        for status in (0, 3):
            with tempfile.TemporaryDirectory() as folder:
                workers = [
                    multiprocessing.get_context("fork").Process(
                        target=outlive_rank_1, args=(rank, hosts, f"{folder}/store", status)
                    )
                    for rank in range(3)
                ]
                for each in workers:
                    each.start()
                for each in workers:
                    each.join()
            assert [each.exitcode for each in workers] == [0, status, 0]

    run_ranks(body, 1, backend=None)


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "status"), [("aaa", 0), ("aaa", 1), ("aba", 0)])
def test_an_interpreter_has_finished_only_if_its_status_is_0(tmp_path, hosts, status):
    script = (
        f"import sys, {__name__} as tests; "
        f"tests.outlive_rank_1(int(sys.argv[1]), {hosts!r}, '{tmp_path}/store', {status})"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank], cwd=ROOT) for rank in "012"]
    try:
        assert [each.wait(120) for each in ranks] == [0, status, 0]
    finally:
        for each in ranks:
            each.kill()
