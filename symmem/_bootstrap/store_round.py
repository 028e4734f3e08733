"""One round of an exchange over a torch.distributed Store.

A round has three keys. Each rank appends its record to ``in`` and counts itself in ``count``. The
last to arrive compresses the records into ``out``, which all read; the last to leave deletes the
keys. That is five requests for a rank, however many ranks there are, and since ranks mostly say
the same, ``out`` stays small.

``out`` is written once, by compare-and-set, either with the records or with the reason of a rank
that gave up. So every rank reaches the same outcome.
"""

import contextlib
import queue
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

from .._base.errors import BackendUnavailableError, PeerLostError, PeerTimeoutError, SymmemError
from .._base.units import name_ranks
from . import descriptors

#: The first byte of an outcome.
RECORDS, TIMEOUT, LOST, _UNAVAILABLE = b"R", b"T", b"L", b"U"
POLL_SECONDS = 0.05

_HEADER = struct.Struct("<II")  # A record's rank and length.
_LENGTH = struct.Struct("<I")
_DEPARTURE = 1 << 32  # ``count`` has the arrivals in its low half.
_GRACE_SECONDS = 1.0  # How long the store gets to confirm a failure.


class Round:
    """One rank's part in a round. A store's calls cannot be interrupted, so a thread makes them.

    The caller of ``start`` waits for ``over``, and may call ``give_up`` meanwhile.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, key: str) -> None:
        self.over = threading.Event()
        self._shared_store = store
        self._rank = rank
        self._size = size
        self._use_key(key)
        #: ``_agreed`` is the value of ``out`` if this rank set it; ``_outcome`` is what it ends on.
        self._agreed = self._outcome = b""
        #: The lock guards writes to the round's keys, which must stop once there is an outcome.
        self._writing = threading.Lock()

    def _use_key(self, key: str) -> None:
        self._in, self._count, self._out = (f"{key}/{part}" for part in ("in", "count", "out"))

    def start(self, connect: Callable[[], dist.Store], record: bytes, timeout: float) -> None:
        def take_part() -> None:
            try:
                self._take_part(connect(), record, timeout)
            except RuntimeError as error:
                if shortage := descriptors.shortage():
                    failure = _UNAVAILABLE + f"cannot use the store: {shortage}".encode()
                else:
                    failure = LOST + f"the process group's store is unreachable: {error}".encode()
                self._outcome = self._outcome or failure
            finally:
                self.over.set()

        _in_background(take_part)

    def _take_part(self, store: dist.Store, record: bytes, timeout: float) -> None:
        if not self._arrive(store, record):
            store.wait([self._out], timedelta(seconds=min(timeout + 60, 2e6)))
        self._leave(store)

    def _arrive(self, store: dist.Store, record: bytes) -> bool:
        """Appends the record, and says whether this rank was last and so has written ``out``."""
        append(store, self._in, self._rank, record)
        if store.add(self._count, 1) != self._size:
            return False
        self._agreed = set_once(store, self._out, RECORDS + _pack(store.get(self._in)))
        return True

    def _leave(self, store: dist.Store) -> None:
        outcome = self._agreed or read(store, self._out)
        with self._writing:
            self._outcome = outcome or TIMEOUT + b"a peer gave up"
            departures, arrivals = divmod(store.add(self._count, _DEPARTURE), _DEPARTURE)
            if self._is_last_to_leave(departures, arrivals):
                for key in (self._in, self._count, self._out):
                    store.delete_key(key)

    def _is_last_to_leave(self, departures: int, arrivals: int) -> bool:
        # A failure stays until the missing ranks have come and read it, so that they fail at once.
        return departures == self._size

    def give_up(self, kind: bytes, reason: str) -> None:
        """Ends the round with this failure, unless it has an outcome already.

        ``{missing}`` in the reason stands for the ranks that have not arrived.
        """

        def publish() -> None:
            with self._writing, contextlib.suppress(RuntimeError):
                if not self._outcome:
                    self._publish(self._shared_store, kind, reason)

        _in_background(publish)
        if not self.over.wait(_GRACE_SECONDS):
            self._outcome = self._outcome or kind + reason.format(missing="the store").encode()
            self.over.set()

    def _publish(self, store: dist.Store, kind: bytes, reason: str) -> None:
        set_once(store, self._out, self._failure(kind, reason, read(store, self._in)))

    def _failure(self, kind: bytes, reason: str, appended: bytes) -> bytes:
        arrived = {rank for rank, _ in records_in(appended)}
        missing = [rank for rank in range(self._size) if rank not in arrived]
        return (
            kind + reason.format(missing=name_ranks(missing) or "the last rank to arrive").encode()
        )

    def result(self) -> list[bytes]:
        kind, body = self._outcome[:1], self._outcome[1:]
        if kind == RECORDS:
            return _unpack(body)
        failure = {
            TIMEOUT: PeerTimeoutError,
            LOST: PeerLostError,
            _UNAVAILABLE: BackendUnavailableError,
        }.get(kind, SymmemError)
        raise failure(body.decode(errors="replace") or "the exchange over the store failed")


def check_reachable(store: dist.Store, timeout: float) -> None:
    """Raises if the store's host has gone. A new client would try to connect until its timeout."""
    answers: queue.SimpleQueue[str] = queue.SimpleQueue()

    def ask() -> None:
        try:
            store.check(["symmem/reachable"])
            answers.put("")
        except RuntimeError as error:
            answers.put(f"is unreachable ({str(error).partition(chr(10))[0]})")

    _in_background(ask)
    advice = "Ranks meet through it, so keep it in a process that outlives them, such as a launcher"
    try:
        if problem := answers.get(timeout=min(timeout, 2e6)):
            raise PeerLostError(f"the process group's store {problem}. {advice}")
    except queue.Empty:
        raise PeerTimeoutError(
            f"the process group's store did not answer within {timeout:g} s. {advice}"
        ) from None


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="symmem-store", daemon=True).start()


def set_once(store: dist.Store, key: str, value: bytes) -> bytes:
    """Sets a key that has no value yet, and returns the value that it has. Never waits."""
    return store.compare_set(key, "", value)  # type: ignore[arg-type]


def read(store: dist.Store, key: str) -> bytes:
    """Reads a key without waiting, unlike ``store.get``. A missing key is made, and left empty."""
    return set_once(store, key, b"")


def append(store: dist.Store, key: str, rank: int, record: bytes) -> None:
    store.append(key, _HEADER.pack(rank, len(record)) + record)  # type: ignore[attr-defined]


def records_in(appended: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(appended):
        rank, length = _HEADER.unpack_from(appended, at)
        at += _HEADER.size + length
        yield rank, appended[at - length : at]


def _pack(appended: bytes) -> bytes:
    records = (record for _, record in sorted(records_in(appended)))
    return zlib.compress(b"".join(_LENGTH.pack(len(record)) + record for record in records))


def _unpack(packed: bytes) -> list[bytes]:
    joined = zlib.decompress(packed)
    records = []
    at = 0
    while at < len(joined):
        (length,) = _LENGTH.unpack_from(joined, at)
        at += _LENGTH.size + length
        records.append(joined[at - length : at])
    return records
