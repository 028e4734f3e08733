"""Deaths and interruptions inside init_process_group and new_group."""

import contextlib
import gc
import os
import resource
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._bootstrap import gloo, interface, tcp
from symmem._bootstrap.bootstrap import Bootstrap
from symmem.testing import RankError, assert_no_races
from tests.support.ranks import die, eventually, run_on, torchrun


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "step"), [(0, "init_process_group"), (1, "new_group")])
def test_torchrun_recovers_at_its_first_restart(victim, step):
    script = Path(__file__).with_name("restarting.py")
    output = torchrun(2, "--max-restarts=1", script, victim, step)
    assert output.splitlines() == ["attempt 1 counted 2"] * 2


def die_at(step):
    if step == "before it":
        die()
    elif step == "connecting its host":
        Bootstrap._attach = lambda *_: die()
    else:
        gloo._Connector.connect = lambda *_: die()


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("call", "step"),
    [
        ("new_group", "before it"),
        ("new_group", "connecting its host"),
        ("new_group", "connecting the hosts"),
        ("init_process_group", "connecting its host"),
        ("init_process_group", "connecting the hosts"),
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


def test_ctrl_c_ends_the_set_up_on_every_host(on_hosts):
    def body(rank, join):
        join()
        if rank == 1:
            interface.name = lambda name=interface.name: time.sleep(2) or name()
        else:
            threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises([KeyboardInterrupt, symmem.PeerTimeoutError][rank]):
            dist.new_group()
        dist.all_reduce(count := torch.ones(1))
        return count.item()

    assert on_hosts(body, "ab") == [2, 2]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("GLOO_SOCKET_IFNAME", "eth9", "names 'eth9', which is not an interface.*lo, veth0"),
        ("GLOO_SOCKET_IFNAME", "lo", "cannot connect to rank 1: .*127.0.0.1.*GLOO_SOCKET_IFNAME"),
    ],
)
def test_one_ranks_bad_setting_is_raised_on_all(on_hosts, name, value, message):
    def body(rank, join):
        join()
        descriptors = len(os.listdir("/proc/self/fd"))
        with (
            mock.patch.dict(os.environ, {name: value} if rank == 1 else {}),
            pytest.raises(symmem.BackendUnavailableError, match=message),
        ):
            dist.new_group()
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
        os.environ["GLOO_SOCKET_IFNAME"] = " veth0 , lo"
        dist.barrier(dist.new_group())

    on_hosts(body, "ab")


def test_a_transport_that_gloo_lacks_is_refused_on_all_ranks(on_hosts):
    def body(rank, join):
        if rank == 1:
            os.environ["GLOO_DEVICE_TRANSPORT"] = "NO_SUCH"  # torch reads it only once.
        with pytest.raises(symmem.BackendUnavailableError, match="GLOO_DEVICE_TRANSPORT"):
            join()

    on_hosts(body, "ab")


def test_hosts_connect_over_ipv6(on_hosts):
    def body(rank, join):
        for words in ("flush dev veth0", f"add 2001:db8::{rank + 1}/64 dev veth0 nodad"):
            family = "-4" if "flush" in words else "-6"
            if subprocess.run(["ip", family, "address", *words.split()]).returncode:
                return None
        join()
        dist.all_reduce(count := torch.ones(1))
        return count.item()

    counts = on_hosts(body, "ab")
    if counts == [None, None]:
        pytest.skip("this kernel has no IPv6")
    assert counts == [2, 2]


def test_the_race_check_drops_strangers_and_connects_many_ranks_in_several_rounds(on_hosts):
    def body(rank, join):
        strangers = []

        def listen(listen=interface.listen):
            listener = listen()
            for said in (b"", b"GET /", bytes(20), b"x" * 100):
                strangers.append(socket.create_connection(listener.getsockname()[:2]))
                strangers[-1].sendall(said)
            strangers[1].close()
            return listener

        interface.listen, tcp._CALLS_PER_ROUND = listen, 2
        join()
        with assert_no_races():
            dist.all_to_all_single(out := torch.zeros(6 << 14), torch.full((6 << 14,), 1.0 * rank))
        return out.unique().tolist()

    assert on_hosts(body, "aababb") == [list(range(6))] * 6


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_running_out_of_descriptors_at_any_step_says_so_on_all_ranks(hosts):
    def body(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for spare in range(40):
            gc.collect()
            taken = []
            with contextlib.suppress(OSError):
                while rank == 1:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            for descriptor in taken[:spare]:
                os.close(descriptor)
            try:
                dist.new_group()
                return spare
            except symmem.BackendUnavailableError as error:
                message = str(error)
            finally:
                for descriptor in taken[spare:]:
                    os.close(descriptor)
            assert "ulimit -n" in message
        return None

    assert min(run_on(hosts, body)) > 2
