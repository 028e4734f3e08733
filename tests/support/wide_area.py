"""Runs one rank on each of several hosts, whose packets cross a wire that can delay them.

A host is a network namespace with a tunnel, and the wire is a process that forwards between those.
"""

import collections
import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import select
import struct
import time
from pathlib import Path

from . import hosts

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
#: With these, TCP sends a whole operand without waiting, so that only a call's own hops count.
_ROUTE = "initcwnd 1000 initrwnd 1000 rto_min 2s congctl reno"
_SETTINGS = {
    "tcp_slow_start_after_idle": "0",
    "tcp_early_retrans": "0",
    "tcp_rmem": "4096 64000000 64000000",
    "tcp_wmem": "4096 64000000 64000000",
}


class Wire:
    """Ranks control the wire through a file, since they are not forked from its owner."""

    def __init__(self, folder):
        self._path = Path(folder, "delay")
        self._path.write_bytes(bytes(8))

    def set_delay(self, seconds):
        with self._path.open("r+b") as file:
            file.write(struct.pack("d", seconds))

    def forward(self, names, ready):
        ctypes.CDLL(None).prctl(1, 9)  # The wire is killed if its parent is.
        tunnels = [_tunnel(name, number) for number, name in enumerate(names, 1)]
        delay, due = os.open(self._path, os.O_RDONLY), collections.deque()
        ready.set()
        while True:
            nap = max(0, due[0][0] - time.monotonic()) if due else None
            for tunnel in select.select(tunnels, [], [], nap)[0]:
                (seconds,) = struct.unpack("d", os.pread(delay, 8, 0))
                due.append((time.monotonic() + seconds, os.read(tunnel, 65536)))
            while due and due[0][0] <= time.monotonic():
                packet = due.popleft()[1]
                if packet[0] >> 4 == 4:  # The last byte of an IPv4 destination numbers its host.
                    os.write(tunnels[packet[19] - 1], packet)


def _tunnel(name, number):
    hosts.enter(name)
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH", hosts.INTERFACE.encode(), _TUN_WITHOUT_HEADER)
    fcntl.ioctl(tunnel, _TUNSETIFF, request)
    hosts.ip("link", "set", hosts.INTERFACE, "mtu", "60000", "txqueuelen", "10000", "up")
    hosts.ip("address", "add", f"192.0.2.{number}/32", "dev", hosts.INTERFACE)
    hosts.ip("route", "add", "192.0.2.0/24", "dev", hosts.INTERFACE, *_ROUTE.split())
    for setting, value in _SETTINGS.items():
        Path("/proc/sys/net/ipv4", setting).write_text(value)
    return tunnel


@contextlib.contextmanager
def wired_namespaces(letters, folder):
    """Yields their names by letter, for `hosts.run_on_hosts`, and the Wire between them."""
    if not os.access("/dev/net/tun", os.W_OK):
        raise hosts.NoNamespaces("a delayed wire needs /dev/net/tun")
    with hosts.namespaces(letters) as names:
        wire, forking = Wire(folder), multiprocessing.get_context("fork")
        ready = forking.Event()
        process = forking.Process(target=wire.forward, args=(names.values(), ready), daemon=True)
        process.start()
        try:
            while not ready.wait(0.1):
                if not process.is_alive():
                    raise hosts.NoNamespaces("the tunnels could not be set up")
            yield names, wire
        finally:
            process.kill()
            process.join()
