"""Connects every pair of a group's ranks by TCP.

Each rank listens until all are connected. A caller first says who it is, with a secret that came
through the store, so a stranger or a rank of another job is dropped.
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
from collections.abc import Iterator

from .._base import _C
from .._base.errors import BackendUnavailableError, PeerTimeoutError
from . import consensus, interface

#: A connection to each rank, with ``None`` in this rank's own place.
Mesh = list[socket.socket | None]

_GREETING = struct.Struct("<16sII")  # The listener's secret, the caller's rank, and the mesh.

# Connections are made in one round and accepted in the next. Before Linux 5.4, only 128 can wait.
_CALLS_PER_ROUND = 120


@contextlib.contextmanager
def connected(
    group: _C.Group, name: str, count: int, timeout: float, hub: int | None = None
) -> Iterator[list[Mesh]]:
    """Collective. Yields ``count`` meshes, and then closes the sockets that are still in them.

    With a ``hub``, only that rank is connected to the others.
    """
    with contextlib.ExitStack() as owned:
        yield _Connector(group, count, timeout, hub, owned).connect(name)


class _Connector:
    def __init__(
        self,
        group: _C.Group,
        count: int,
        timeout: float,
        hub: int | None,
        owned: contextlib.ExitStack,
    ) -> None:
        self._group = group
        self._timeout = timeout
        self._hub = hub
        self._owned = owned
        self._meshes: list[Mesh] = [[None] * group.size for _ in range(count)]
        self._secret = secrets.token_bytes(16)
        self._selector = owned.enter_context(selectors.PollSelector())
        self._addresses: list[tuple[str, int, str]] = []

    def connect(self, name: str) -> list[Mesh]:
        def in_a_round(step: consensus.Step) -> list[bytes]:
            return consensus.gather(self._group, name, step, self._timeout)

        self._addresses = [json.loads(each) for each in in_a_round(self._listen)]
        # Each rank calls the half of the ranks that follow it in a ring.
        distances = range(1, self._group.size // 2 + 1)
        step = _CALLS_PER_ROUND // len(self._meshes)
        batches = [distances[at : at + step] for at in range(0, len(distances), step)]
        for previous, batch in itertools.pairwise([range(0), *batches, range(0)]):
            in_a_round(functools.partial(self._answer_and_call, previous, batch))
        return self._meshes

    def _listen(self) -> bytes:
        listener = self._owned.enter_context(interface.listen())
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        return json.dumps([*listener.getsockname()[:2], self._secret.hex()]).encode()

    def _answer_and_call(self, answered: range, called: range) -> None:
        rank, size = self._group.rank, self._group.size

        def calls(caller: int, distance: int) -> bool:  # Of two opposite ranks, one calls.
            wanted = self._hub in (None, caller, (caller + distance) % size)
            return wanted and (2 * distance < size or caller < distance)

        callers = [(rank - far) % size for far in answered if calls((rank - far) % size, far)]
        deadline = time.monotonic() + self._timeout
        while silent := [each for each in callers if not all(mesh[each] for mesh in self._meshes)]:
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"rank {silent[0]} did not connect within {self._timeout:g} s"
                )
            self._answer()
        for distance in called:
            if calls(rank, distance):
                self._call((rank + distance) % size)

    def _call(self, rank: int) -> None:
        host, port, secret = self._addresses[rank]
        for index in range(len(self._meshes)):
            try:
                # With half the timeout, the peers are still in the round to hear of a failure.
                connection = socket.create_connection((host, port), min(self._timeout / 2, 2e6))
                self._owned.enter_context(connection)
                connection.sendall(_GREETING.pack(bytes.fromhex(secret), self._group.rank, index))
            except OSError as error:
                raise BackendUnavailableError(
                    f"cannot connect to rank {rank} at {host}: {error}. {interface.SETTING} should "
                    "name an interface that all hosts reach, and `ulimit -n` should allow "
                    f"{len(self._meshes)} descriptors for each rank"
                ) from None
            self._keep(connection, rank, index)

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
            self._keep(connection, *_GREETING.unpack(heard)[1:])
        else:
            connection.close()

    def _keep(self, connection: socket.socket, rank: int, index: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._meshes[index][rank] = connection
