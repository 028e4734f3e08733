"""Runs ranks on several hosts, which are network namespaces of the test's own."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile
from datetime import timedelta

import torch.distributed as dist

from symmem.testing import run_ranks

INTERFACE = "veth0"


class NoNamespaces(Exception):
    """This user or machine cannot make network namespaces."""


def ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True)
    if done.returncode:
        raise NoNamespaces(f"`ip {' '.join(words)}` failed: {done.stderr.strip()}")


def enter(name):
    """Moves this thread into a namespace, and with it the threads that it starts."""
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@contextlib.contextmanager
def namespaces(letters):
    """Yields their names, by letter. Each has only its loopback interface."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise NoNamespaces("network namespaces need root and iproute2")
    names = {host: f"symmem-{secrets.token_hex(4)}-{host}" for host in letters}
    with contextlib.ExitStack() as undo:
        for name in names.values():
            ip("netns", "add", name)
            undo.callback(ip, "netns", "del", name)
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextlib.contextmanager
def two_namespaces():
    """Yields the names of hosts "a" and "b". They reach nothing but each other."""
    with namespaces("ab") as names:
        peer = ("peer", "name", INTERFACE, "netns", names["b"])
        ip("-n", names["a"], "link", "add", INTERFACE, "type", "veth", *peer)
        for number, name in enumerate(names.values(), 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/30", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
        yield names


def run_on_hosts(names, body, hosts, *, group_timeout=60, **options):
    """Runs `body(rank, join)` on the host of each letter in `hosts`, such as "aabb".

    `join()` makes the world. Its store is a file, which all hosts reach and no death ends.
    """

    def main(rank):
        enter(names[hosts[rank]])  # A new rank has no other threads.
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

        def join():
            store, timeout = dist.FileStore(path), timedelta(seconds=group_timeout)
            dist.init_process_group("symmem", None, timeout, len(hosts), rank, store)

        return body(rank, join)

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/store"
        return run_ranks(main, len(hosts), backend=None, **options)
