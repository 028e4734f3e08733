"""Runs ranks on two hosts: network namespaces of the test's own, joined by a veth pair."""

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

_INTERFACE = "veth0"


class NoNamespaces(Exception):
    """This user or machine cannot make network namespaces."""


def _ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True)
    if done.returncode:
        raise NoNamespaces(f"`ip {' '.join(words)}` failed: {done.stderr.strip()}")


@contextlib.contextmanager
def two_namespaces():
    """Yields their names, by the letters "a" and "b". They reach nothing but each other."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise NoNamespaces("network namespaces need root and iproute2")
    names = {host: f"symmem-{secrets.token_hex(4)}-{host}" for host in "ab"}
    with contextlib.ExitStack() as undo:
        for name in names.values():
            _ip("netns", "add", name)
            undo.callback(_ip, "netns", "del", name)
        peer = ("peer", "name", _INTERFACE, "netns", names["b"])
        _ip("-n", names["a"], "link", "add", _INTERFACE, "type", "veth", *peer)
        for number, name in enumerate(names.values(), 1):
            _ip("-n", name, "address", "add", f"192.0.2.{number}/30", "dev", _INTERFACE)
            for interface in ("lo", _INTERFACE):
                _ip("-n", name, "link", "set", interface, "up")
        yield names


def run_on_hosts(names, body, hosts, *, group_timeout=60, **options):
    """Runs `body(rank, join)` on the host of each letter in `hosts`, such as "aabb".

    `join()` makes the world. Its store is a file, which both hosts reach and no death ends.
    """

    def main(rank):
        # Only this thread moves, and the threads that it starts; a new rank has no others.
        with open(f"/run/netns/{names[hosts[rank]]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = _INTERFACE

        def join():
            store, timeout = dist.FileStore(path), timedelta(seconds=group_timeout)
            dist.init_process_group("symmem", None, timeout, len(hosts), rank, store)

        return body(rank, join)

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/store"
        return run_ranks(main, len(hosts), backend=None, **options)
