"""Passes descriptors between the processes of a job on one host.

The socket is in the abstract namespace, so there is no file to leave behind. Its random name and
the job's secret travel through the store, and both ends check that the other is the same user.
No method waits: the caller knows from the store when the peers have done their part.
"""

import array
import contextlib
import os
import secrets
import select
import socket
import struct
from collections.abc import Iterator

from .._base.errors import BackendUnavailableError, PeerLostError

_KIND = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_RANK = struct.Struct("<I")
_MOST_DESCRIPTORS = 4


class DescriptorChannel:
    def __init__(self, rank: int) -> None:
        self.address = f"symmem-{secrets.token_hex(16)}"
        self._rank = rank
        self._listener: socket.socket | None = None
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: list[socket.socket] = []
        self._owned = contextlib.ExitStack()

    def listen(self) -> None:
        self._listener = self._owned.enter_context(socket.socket(socket.AF_UNIX, _KIND))
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(128)

    def close(self) -> None:
        """Closes the sockets, and every descriptor that was received."""
        self._owned.close()
        self._outgoing.clear()

    def connect(self, rank: int, address: str) -> None:
        connection = self._owned.enter_context(socket.socket(socket.AF_UNIX, _KIND))
        self._outgoing[rank] = connection
        with _blaming(rank):
            connection.connect(f"\0{address}")
        if not same_user(connection):
            raise BackendUnavailableError(
                f"rank {rank} runs as another user, so it cannot share memory"
            )

    def send(self, rank: int, secret: bytes, descriptors: list[int]) -> None:
        with _blaming(rank):
            socket.send_fds(self._outgoing[rank], [secret + _RANK.pack(self._rank)], descriptors)

    def receive(self, secret: bytes) -> Iterator[tuple[int, list[int]]]:
        """Yields the sender and the descriptors of each message that has arrived."""
        assert self._listener is not None
        with contextlib.suppress(BlockingIOError):
            while True:
                connection = self._owned.enter_context(self._listener.accept()[0])
                if same_user(connection):
                    connection.setblocking(False)
                    self._incoming.append(connection)
        for connection in self._incoming:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                message, descriptors = self._read(connection, len(secret) + _RANK.size)
                if secrets.compare_digest(message[: -_RANK.size], secret):
                    yield _RANK.unpack(message[-_RANK.size :])[0], descriptors

    def _read(self, connection: socket.socket, length: int) -> tuple[bytes, list[int]]:
        descriptors = array.array("i")
        space = socket.CMSG_SPACE(_MOST_DESCRIPTORS * descriptors.itemsize)
        message, controls, flags, _ = connection.recvmsg(length, space, socket.MSG_CMSG_CLOEXEC)
        for _, _, data in controls:
            descriptors.frombytes(data)
        for descriptor in descriptors:
            self._owned.callback(os.close, descriptor)
        if flags & socket.MSG_CTRUNC:
            raise BackendUnavailableError("too many open files to receive a peer's (see ulimit -n)")
        return message, list(descriptors)

    def hung_up(self) -> list[int]:
        """Lists the ranks that we connected to, and that have since closed their channels."""
        gone = []
        for rank, connection in self._outgoing.items():
            poll = select.poll()
            poll.register(connection, 0)
            if poll.poll(0):
                gone.append(rank)
        return gone


def same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


@contextlib.contextmanager
def _blaming(rank: int) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise PeerLostError(f"rank {rank} exited or was killed") from None
