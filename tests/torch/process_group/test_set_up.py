"""Deaths and interruptions inside init_process_group and new_group."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._bootstrap.bootstrap import Bootstrap
from symmem._torch.process_group import connection
from symmem.testing import RankError
from tests.support.ranks import die, torchrun


@pytest.mark.slow
@pytest.mark.parametrize("step", ["init_process_group", "new_group"])
@pytest.mark.parametrize("victim", [0, 1])
def test_torchrun_recovers_at_its_first_restart(victim, step):
    script = Path(__file__).with_name("restarting.py")
    output = torchrun(2, "--max-restarts=1", script, victim, step)
    assert output.splitlines() == ["attempt 1 counted 2"] * 2


def die_at(step):
    if step == "before it":
        die()
    elif step == "connecting its host":
        connect = Bootstrap.connect
        first = iter([connect])
        Bootstrap.connect = lambda self: next(first, lambda _: die())(self)
    else:
        connection.Gloo = lambda *_: die()


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("call", "step"),
    [
        ("new_group", "before it"),
        ("new_group", "connecting its host"),
        ("new_group", "connecting Gloo"),
        ("init_process_group", "connecting its host"),
        ("init_process_group", "connecting Gloo"),
    ],
)
def test_a_death_is_named_on_every_host(on_hosts, call, step, victim):
    def body(rank, join):
        if call == "new_group":
            join()
            dist.barrier()
        if rank == victim:
            time.sleep(0.1)
            die_at(step)
        if rank == 3 - victim:
            time.sleep(0.5)  # It comes after the victim's neighbour has given up.
        with pytest.raises(symmem.PeerLostError, match=f"rank {victim} exited or was killed"):
            dist.new_group() if call == "new_group" else join()

    with pytest.raises(RankError) as raised:
        on_hosts(body, "aabb")
    assert list(raised.value.failures) == [victim], raised.value


def test_ctrl_c_ends_the_wait_for_gloo_on_every_host(on_hosts):
    def body(rank, join):
        join()
        if rank == 1:
            connection.Gloo = lambda *_: time.sleep(600)
        else:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises([KeyboardInterrupt, symmem.PeerTimeoutError][rank]):
            dist.new_group()
        dist.all_reduce(count := torch.ones(1))
        return count.item()

    assert on_hosts(body, "ab") == [2, 2]


def test_one_ranks_failure_after_gloo_has_connected_is_raised_on_all(on_hosts):
    def body(rank, join):
        join()
        hosts = connection.Hosts
        if rank == 1:
            connection.Hosts = lambda *_: int("planted")
        with pytest.raises(symmem.BackendUnavailableError, match=r"(?s)on rank 1.*planted"):
            dist.new_group()
        connection.Hosts = hosts
        dist.barrier(dist.new_group())

    on_hosts(body, "ab")
