"""The Exchange over a torch.distributed Store: for setting groups up, and for groups across hosts.

A round has three keys. Each rank appends its record to ``in`` and counts itself in ``count``. The
last to arrive compresses the records into ``out``, which all read; the last to leave deletes the
keys. That is five requests for a rank, however many ranks there are, and since ranks mostly say
the same, ``out`` stays small.

``out`` is written once, by compare-and-set, either with the records or with the reason of a rank
that gave up. So every rank reaches the same outcome.
"""

import contextlib
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

from .._base.errors import PeerLostError, PeerTimeoutError, SymmemError

_HEADER = struct.Struct("<II")  # A record's rank and length.
_LENGTH = struct.Struct("<I")
_DEPARTURE = 1 << 32  # ``count`` has the arrivals in its low half.
_RECORDS, _TIMEOUT, _LOST = b"R", b"T", b"L"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0  # How long the store gets to confirm a failure.


class StoreExchange:
    """``all_gather`` is the function behind ``_C.Group.over``."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.find_dead: Callable[[], list[int]] = list
        self._namespace: str | None = None
        self._rounds = 0
        self._connection: dist.Store | None = None

    def move_to(self, namespace: str) -> None:
        """Continues under keys that no other exchange will ever use."""
        self._namespace = namespace

    def connection(self) -> dist.Store:
        """A client of our own, since waiting on a store blocks its other users."""
        if self._connection is None:
            self._connection = self.store.clone()  # type: ignore[attr-defined]
        return self._connection

    def all_gather(
        self, record: bytes, timeout: float, abandoned: Callable[[], bool]
    ) -> list[bytes]:
        # The first round has no namespace yet, so the next bootstrap of this group uses the same
        # keys. A failure must therefore not be left in them.
        first = self._namespace is None
        key = "symmem/hello" if first else f"symmem/{self._namespace}/{self._rounds}"
        self._rounds += not first
        this = _Round(self, key, leave_failure=not first)
        deadline = time.monotonic() + timeout
        try:
            # The store's calls cannot be interrupted, so they run on a thread of their own.
            _in_background(lambda: this.take_part(record, timeout))
            while not this.over.wait(_POLL_SECONDS):
                if dead := self.find_dead():
                    this.give_up(_LOST, f"{_name_ranks(dead)} exited or was killed")
                elif abandoned():
                    this.give_up(_TIMEOUT, f"rank {self.rank} gave up")
                elif time.monotonic() > deadline:
                    this.give_up(_TIMEOUT, f"{{missing}} did not join within {timeout:g} s")
        except BaseException:
            this.give_up(_TIMEOUT, f"rank {self.rank} was interrupted")
            raise
        return this.result()


class _Round:
    def __init__(self, exchange: StoreExchange, key: str, *, leave_failure: bool) -> None:
        self._exchange = exchange
        self._in, self._count, self._out = (f"{key}/{part}" for part in ("in", "count", "out"))
        self._leave_failure = leave_failure
        self._outcome = b""
        self._leaving = threading.Lock()  # Nothing may be written once this rank has left.
        self.over = threading.Event()

    def take_part(self, record: bytes, timeout: float) -> None:
        try:
            store = self._exchange.connection()
            store.append(self._in, _HEADER.pack(self._exchange.rank, len(record)) + record)  # type: ignore[attr-defined]
            if store.add(self._count, 1) == self._exchange.size:
                outcome = _set_once(store, self._out, _RECORDS + _pack(store.get(self._in)))
            else:
                store.wait([self._out], timedelta(seconds=min(timeout + 60, 2e6)))
                outcome = _set_once(store, self._out, b"")
            with self._leaving:
                self._outcome = outcome or _TIMEOUT + b"a peer gave up"
                self._leave(store)
        except RuntimeError as error:
            lost = f"the process group's store is unreachable: {error}".encode()
            self._outcome = self._outcome or _LOST + lost
        finally:
            self.over.set()

    def _leave(self, store: dist.Store) -> None:
        departures, arrivals = divmod(store.add(self._count, _DEPARTURE), _DEPARTURE)
        # The last rank to leave deletes the keys. A failure that is to be left stays until the
        # missing ranks have come and read it, so that they fail at once instead of timing out.
        if departures == (self._exchange.size if self._leave_failure else arrivals):
            for key in (self._in, self._count, self._out):
                store.delete_key(key)

    def give_up(self, kind: bytes, reason: str) -> None:
        """Ends the round with this failure, unless it has an outcome already."""

        def publish() -> None:
            store = self._exchange.store
            with self._leaving, contextlib.suppress(RuntimeError):
                if not self._outcome:
                    arrived = {rank for rank, _ in _records_in(_set_once(store, self._in, b""))}
                    missing = [rank for rank in range(self._exchange.size) if rank not in arrived]
                    _set_once(
                        store,
                        self._out,
                        kind + reason.format(missing=_name_ranks(missing)).encode(),
                    )

        _in_background(publish)
        if not self.over.wait(_GRACE_SECONDS):
            self._outcome = self._outcome or kind + reason.format(missing="the store").encode()
            self.over.set()

    def result(self) -> list[bytes]:
        kind, body = self._outcome[:1], self._outcome[1:]
        if kind == _RECORDS:
            return _unpack(body)
        failure = {_TIMEOUT: PeerTimeoutError, _LOST: PeerLostError}.get(kind, SymmemError)
        raise failure(body.decode(errors="replace") or "the exchange over the store failed")


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="symmem-store", daemon=True).start()


def _set_once(store: dist.Store, key: str, value: bytes) -> bytes:
    """Sets a key that has no value yet, and returns the value that it has. Never waits."""
    return store.compare_set(key, "", value)  # type: ignore[arg-type]


def _records_in(appended: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(appended):
        rank, length = _HEADER.unpack_from(appended, at)
        at += _HEADER.size + length
        yield rank, appended[at - length : at]


def _pack(appended: bytes) -> bytes:
    records = (record for _, record in sorted(_records_in(appended)))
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


def _name_ranks(ranks: list[int]) -> str:
    if not ranks:
        return "the last rank to arrive"
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
