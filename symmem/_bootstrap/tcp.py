"""Connects each of a group's ranks to rank 0 by TCP, for the race check.

Rank 0 listens until all are connected. A caller first says who it is, with a secret that came
in a round of the group, so a stranger or a rank of another job is dropped.
"""

import contextlib
import functools
import itertools
import json
import secrets
import selectors
import socket
import struct
import time

from .._base import _C
from .._base.errors import BackendUnavailableError, PeerTimeoutError
from . import consensus, interface

_GREETING = struct.Struct("<16sI")  # The listener's secret, and the caller's rank.

# Connections are made in one round and accepted in the next. Before Linux 5.4, only 128 can wait.
_CALLS_PER_ROUND = 120


def connect_to_rank_0(group: _C.Group, name: str, timeout: float) -> list[socket.socket]:
    """Collective. Rank 0 gets a connection to each other rank, in order, and they get theirs."""
    with contextlib.ExitStack() as owned:
        connections = _Connector(group, timeout, owned).connect(name)
        return [socket.socket(fileno=each.detach()) for each in connections]


class _Connector:
    def __init__(self, group: _C.Group, timeout: float, owned: contextlib.ExitStack) -> None:
        self._group = group
        self._timeout = timeout
        self._owned = owned
        self._connections: dict[int, socket.socket] = {}
        self._secret = secrets.token_bytes(16)
        self._selector = owned.enter_context(selectors.PollSelector())

    def connect(self, name: str) -> list[socket.socket]:
        def in_a_round(step: consensus.Step) -> list[bytes]:
            return consensus.gather(self._group, name, step, self._timeout)

        self._host, self._port, secret = json.loads(in_a_round(self._listen)[0])
        self._secret = bytes.fromhex(secret)
        callers, step = range(1, self._group.size), _CALLS_PER_ROUND
        batches = [callers[at : at + step] for at in range(0, len(callers), step)]
        for previous, batch in itertools.pairwise([range(0), *batches, range(0)]):
            in_a_round(functools.partial(self._answer_or_call, previous, batch))
        return [self._connections[rank] for rank in sorted(self._connections)]

    def _listen(self) -> bytes:
        if self._group.rank != 0:
            return b""
        listener = self._owned.enter_context(interface.listen())
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        return json.dumps([*listener.getsockname()[:2], self._secret.hex()]).encode()

    def _answer_or_call(self, answered: range, calling: range) -> None:
        if self._group.rank in calling:
            self._call()
        deadline = time.monotonic() + self._timeout
        while self._group.rank == 0 and (silent := set(answered) - self._connections.keys()):
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"rank {min(silent)} did not connect within {self._timeout:g} s"
                )
            self._answer()

    def _call(self) -> None:
        try:
            # With half the timeout, the peers are still in the round to hear of a failure.
            patience = min(self._timeout / 2, 2e6)
            connection = socket.create_connection((self._host, self._port), patience)
            self._owned.enter_context(connection)
            connection.sendall(_GREETING.pack(self._secret, self._group.rank))
        except OSError as error:
            raise BackendUnavailableError(
                f"cannot connect to rank 0 at {self._host}: {error}. {interface.ADVICE}"
            ) from None
        self._keep(connection, 0)

    def _answer(self) -> None:
        for key, _ in self._selector.select(1):
            ready = key.fileobj
            assert isinstance(ready, socket.socket)
            with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
                if key.data is None:
                    connection = self._owned.enter_context(ready.accept()[0])
                    connection.setblocking(False)
                    self._selector.register(connection, selectors.EVENT_READ, bytearray())
                else:
                    self._hear(ready, key.data)

    def _hear(self, connection: socket.socket, heard: bytearray) -> None:
        more = b""
        with contextlib.suppress(ConnectionError):
            more = connection.recv(_GREETING.size - len(heard))
        heard += more
        if more and len(heard) < _GREETING.size:
            return
        self._selector.unregister(connection)
        if more and secrets.compare_digest(heard[: len(self._secret)], self._secret):
            self._keep(connection, _GREETING.unpack(heard)[1])
        else:
            connection.close()

    def _keep(self, connection: socket.socket, rank: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[rank] = connection
