"""Connects the Gloo that carries a group's collectives and messages between hosts.

Gloo's own set-up waits on a store, where nothing can interrupt it or tell it of a death. So each
rank gives Gloo a store of its own, and the entries travel in the bootstrap's rounds.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist

from .._base import _C, compat
from .._base.errors import BackendUnavailableError, PeerTimeoutError
from . import consensus, descriptors, interface

#: How long a rank waits for its connections before the ranks meet again, and so notice a death.
_SECONDS_PER_ROUND = 0.2
#: What Gloo needs besides a socket for each peer. It aborts the process if it runs out.
_SPARE_DESCRIPTORS = 8

_Loader = Callable[[_C.Group, float], ModuleType]
_load_backend: _Loader


def set_loader(load_backend: _Loader) -> None:
    """The engine reaches Gloo through the compiled backend, which this loads on all ranks."""
    global _load_backend
    _load_backend = load_backend


@contextlib.contextmanager
def connected(
    group: _C.Group, in_a_round: Callable[[consensus.Step], list[bytes]], timeout: float
) -> Iterator[_C.engine.Network]:
    """Collective. The network closes once the block and all that was made from it have ended."""
    connector = _Connector(group, _load_backend(group, timeout), timeout)
    try:
        connector.peers = [json.loads(each) for each in in_a_round(connector.listen)]
        while awaited := [json.loads(each) for each in in_a_round(connector.connect) if each]:
            for rank, peer, late in awaited:
                if late:
                    raise PeerTimeoutError(
                        f"rank {rank} did not connect to rank {peer} within its timeout of "
                        f"{timeout:g} s. {interface.ADVICE}"
                    )
        assert connector.network
        yield connector.network
    except BaseException:
        if connector.network:
            connector.network.hurry()
        raise
    finally:
        connector.release()


class _Connector:
    def __init__(self, group: _C.Group, backend: ModuleType, timeout: float) -> None:
        self.network: _C.engine.Network | None = None
        #: For each rank, the entries of its store and the addresses at which it listens.
        self.peers: list[tuple[dict[str, str], list[str]]] = []
        self._group = group
        self._backend = backend
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._store = dist.HashStore()
        self._gloo: Any = None

    def listen(self) -> bytes:
        if shortage := descriptors.shortage(self._group.size + _SPARE_DESCRIPTORS):
            raise shortage
        before = _listeners()
        try:
            self._gloo = compat.lazy_gloo(
                self._store, self._group.rank, self._group.size, interface.name()
            )
        except RuntimeError as error:
            raise BackendUnavailableError(
                f"Gloo cannot listen for the other hosts: {_first_line(error)}. "
                f"See {interface.SETTING} and GLOO_DEVICE_TRANSPORT"
            ) from None
        entries = {key: self._store.get(key).hex() for key in self._store.list_keys()}
        return json.dumps([entries, sorted(_listeners() - before)]).encode()

    def connect(self) -> bytes:
        """Waits for a while. Returns nothing once this rank is connected to all."""
        try:
            self.network = self.network or self._open()
            peer = self.network.await_connections(min(_SECONDS_PER_ROUND, self._timeout / 2))
        except BackendUnavailableError as error:
            raise BackendUnavailableError(f"{_first_line(error)}. {interface.ADVICE}") from None
        if peer is not None:
            return json.dumps([self._group.rank, peer, time.monotonic() > self._deadline]).encode()
        self._hide_from_children(self.network)
        return b""

    def _open(self) -> _C.engine.Network:
        for entries, _ in self.peers:
            for key, value in entries.items():
                self._store.set(key, bytes.fromhex(value))  # type: ignore[arg-type]
        # Only the engine keeps Gloo from here on, since a forked child must never destroy it.
        gloo, self._gloo = self._gloo, None
        table, handle = self._backend.share_gloo(gloo)
        del gloo
        return _C.engine.Network(table, handle, self._group.rank, self._group.size)

    def _hide_from_children(self, network: _C.engine.Network) -> None:
        """A child that kept Gloo's sockets open would hide this process's death.

        Gloo does not say which they are, but each has one of its listeners' addresses at one end.
        """
        addresses = {address for _, listeners in self.peers for address in listeners}
        own = set(self.peers[self._group.rank][1])
        found = []
        for each in _tcp_sockets():
            with contextlib.suppress(OSError):
                if str(each.getsockname()[:2]) in own or str(each.getpeername()[:2]) in addresses:
                    each.set_inheritable(False)
                    found.append(each.fileno())
        network.close_in_children(found)

    def release(self) -> None:
        self._gloo = None
        if self.network:
            self.network.release()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ")


def _listeners() -> set[str]:
    found = set()
    for each in _tcp_sockets():
        with contextlib.suppress(OSError):
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(str(each.getsockname()[:2]))
    return found


def _tcp_sockets() -> Iterator[socket.socket]:
    """Lends each of this process's TCP sockets in turn. Its owner may close it at any time."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            # With this flag, Python leaves the socket's mode alone. IPv6 has the longer addresses.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            lent = socket.socket(socket.AF_INET6, kind, 0, fd)
            try:
                if lent.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                    yield lent
            finally:
                lent.detach()
