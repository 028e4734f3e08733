"""Helpers for code that runs inside ranks."""

import os
import signal
import subprocess
import sys
import time

import torch.distributed as dist

from symmem._base import machine
from symmem.testing import run_ranks


def pretend_host(name):
    """Makes this process report another kernel, as one on a second machine would."""
    machine.host_identity = lambda: f"host {name}"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def launcher_store():
    """A client of the store that run_ranks hosts, which outlives every rank and group."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def torchrun(ranks, *arguments, timeout=180, **options):
    """Runs a script under torchrun, on loopback, and returns its output."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *map(str, arguments),
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **options.pop("env", {})}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **options) as launcher:
        try:
            printed = launcher.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            printed = None
        finally:
            launcher.terminate()  # It then ends its ranks, which it could not if it were killed.
        assert printed, f"did not finish within {timeout} s:\n{''.join(launcher.communicate())}"
    assert launcher.returncode == 0, "".join(printed)
    return printed[0]


def run_on(hosts, body, **options):
    """Runs `body(rank)` in a "symmem" world, on a pretended host for each letter of `hosts`."""

    def main(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        return body(rank)

    return run_ranks(main, len(hosts), backend=None, **options)
