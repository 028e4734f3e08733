"""Makes any process of this user on this host a sharer of one CPU allocation.

The owner makes an offer, whose ticket travels however the user likes. The borrower calls the
owner's socket with the ticket's secret, and the two swap heap files and liveness pipes, as ranks
do. The borrower then takes a hold on the block and says so, which ends the offer.

Any other holder passes a block on with a hold that is made already, and lies in a descriptor. The
borrower calls it in the same way, and is given that descriptor.
"""

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from .._base import _C
from .._base.errors import BackendUnavailableError, PeerLostError, PeerTimeoutError, SymmemError
from .descriptor_channel import same_user

_ENDPOINT = struct.Struct("<Q")
_SECRET_BYTES = 16
_LONGEST_MESSAGE = 1024
_TAKEN = b"taken"


@dataclass(frozen=True)
class Ticket:
    address: str
    secret: bytes
    #: The block's remote key, or ``None`` if it is being passed on.
    key: list[int] | None
    #: Where the lent bytes start: in the block if there is a key, and otherwise in its file.
    offset: int
    nbytes: int
    #: What errors call the tensor.
    name: str
    timeout: float


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _introduce(connection: socket.socket, endpoint: _C.Endpoint, secret: bytes) -> None:
    socket.send_fds(connection, [secret + _ENDPOINT.pack(endpoint.id)], endpoint.descriptors)


@contextlib.contextmanager
def _introduction(connection: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    message, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, 2)
    try:
        yield message, descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _expect(count: int, descriptors: list[int]) -> None:
    if len(descriptors) != count:
        raise BackendUnavailableError("too many open files to receive a peer's (see ulimit -n)")


def _attach(endpoint: _C.Endpoint, message: bytes, descriptors: list[int]) -> _C.Peer:
    _expect(2, descriptors)
    endpoint.notice_deaths()  # This frees the slots of earlier peers that have ended.
    return endpoint.attach(*_ENDPOINT.unpack(message[_SECRET_BYTES:]), *descriptors)


class Lender:
    """The sender's side of loans. One thread accepts borrowers, and starts a thread for each."""

    def __init__(self, endpoint: _C.Endpoint, timeout: float) -> None:
        self._endpoint: _C.Endpoint | None = endpoint
        self._timeout = timeout
        self._offers: dict[bytes, _C.Offer | _C.PassedOn] = {}
        self._address = f"\0symmem-{secrets.token_hex(16)}"
        self._listener = _new_socket()
        self._listener.bind(self._address)
        self._listener.listen(128)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="symmem-lender", daemon=True)
        self._thread.start()

    def offer(self, allocation: _C.Snapshot, address: int, nbytes: int) -> Ticket:
        offer, name = _C.Offer(address), f"the symmetric tensor allocated at {allocation.site}"
        return self._issue(offer, offer.key, address - allocation.address, nbytes, name)

    def pass_on(self, address: int, nbytes: int) -> Ticket:
        """Offers memory that this process holds, but that is not one of its own allocations."""
        offer = _C.PassedOn(address, nbytes)
        return self._issue(offer, None, offer.offset, nbytes, "a symmetric tensor")

    def _issue(
        self,
        offer: _C.Offer | _C.PassedOn,
        key: list[int] | None,
        offset: int,
        nbytes: int,
        name: str,
    ) -> Ticket:
        secret = secrets.token_bytes(_SECRET_BYTES)
        self._offers[secret] = offer
        return Ticket(self._address, secret, key, offset, nbytes, name, self._timeout)

    def close(self) -> None:
        """Withdraws the offers that are left."""
        self._closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.disown()

    def disown(self) -> None:
        """Drops the socket and the offers. A forked child's copy of the socket would hide its
        parent's death, and its copies of the offers would keep their blocks.
        """
        self._listener.close()
        self._offers.clear()
        self._endpoint = None

    def _answer(self) -> None:
        while not self._closing.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Unless the lender is closing, descriptors have run out for now.
                self._closing.wait(0.05)
                continue
            try:
                threading.Thread(
                    target=self._serve, name="symmem-loan", args=(connection,), daemon=True
                ).start()
            except RuntimeError:
                self._serve(connection)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(min(self._timeout, 2e6))
            if not same_user(connection):
                return
            with _introduction(connection) as (message, descriptors):
                secret, endpoint = message[:_SECRET_BYTES], self._endpoint
                held: list[object] = [self._offers.pop(secret, None)]
                try:
                    if held[0] is None or endpoint is None:
                        raise SymmemError("it has been received already")
                    if not isinstance(held[0], _C.PassedOn):
                        held.append(_attach(endpoint, message, descriptors))
                except SymmemError as error:
                    connection.send(str(error).encode())
                    return
            if isinstance(held[0], _C.PassedOn):
                socket.send_fds(connection, [secret], [held[0].fd])
            else:
                _introduce(connection, endpoint, secret)
            connection.recv(len(_TAKEN))
            held.clear()


def _take(
    endpoint: _C.Endpoint, ticket: Ticket, message: bytes, descriptors: list[int]
) -> _C.Loan | _C.PassedLoan:
    if ticket.key is None:
        _expect(1, descriptors)
        return _C.PassedLoan(descriptors[0], ticket.offset, ticket.nbytes)
    owner = _attach(endpoint, message, descriptors)
    return _C.Loan(endpoint, owner, ticket.key, ticket.offset, ticket.nbytes)


def borrow(endpoint: _C.Endpoint, ticket: Ticket) -> _C.Loan | _C.PassedLoan:
    """Fetches the loan that a ticket stands for. ``endpoint`` must not be the owner's."""
    failed = f"cannot receive {ticket.name}"
    try:
        with _new_socket() as connection:
            # The timeout is set after connecting, since it would make a full backlog an error.
            connection.connect(ticket.address)
            connection.settimeout(min(ticket.timeout, 2e6))
            if not same_user(connection):
                raise BackendUnavailableError(f"{failed}: its sender is another user")
            _introduce(connection, endpoint, ticket.secret)
            with _introduction(connection) as (message, descriptors):
                if not message:
                    raise ConnectionResetError
                if not message.startswith(ticket.secret):
                    raise SymmemError(f"{failed}: {message.decode(errors='replace')}")
                loan = _take(endpoint, ticket, message, descriptors)
            with contextlib.suppress(ConnectionError):
                connection.send(_TAKEN)
                connection.recv(1)  # The sender closes once the offer has ended.
            return loan
    except TimeoutError:
        raise PeerTimeoutError(
            f"{failed}: its sender did not answer within {ticket.timeout:g} s (timeout)"
        ) from None
    except ConnectionError:
        raise PeerLostError(
            f"{failed}: its sender has exited or finalized, or is on another host"
        ) from None
