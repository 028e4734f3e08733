"""The first round of an exchange, in which the ranks also agree on keys of their own.

A store can outlive the processes that use it: torchrun keeps one across restarts. So any fixed key
may hold what a dead attempt left there, and only a random name proves that its writer is alive.

1. Each rank but 0 appends a random nonce to the fixed key ``hellos``.
2. Rank 0 picks a random namespace. It answers every nonce that it finds, old or new, by writing the
   namespace to a key named after the nonce.
3. A rank that finds its answer joins an ordinary round in that namespace. Nobody reads the answers
   to old nonces, so only living ranks take part.
"""

import secrets
import time

import torch.distributed as dist

from .store_round import LOST, RECORDS, Round, append, read, records_in, set_once

_HELLOS = "symmem/hellos"
# Ranks poll, since they wait for either of two keys. The pause is a tenth of the wait so far.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.25


def _answer_to(nonce: bytes) -> str:
    return f"symmem/answer/{nonce.decode()}"


class FirstRound(Round):
    """``job`` is the namespace of an earlier exchange that still spans these ranks' hosts, if any.

    Only a rank's neighbours see it die, and they may have no round in which to say so: the dead
    rank may be 0, or the others may come late. They leave a notice under ``job``, which no earlier
    attempt can have used.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, job: str | None) -> None:
        super().__init__(store, rank, size, "")
        #: The namespace is set once this rank has joined the round.
        self.namespace: str | None = None
        self._notice = job and f"symmem/{job}/death"
        self._answered: set[bytes] = set()

    def _take_part(self, store: dist.Store, record: bytes, timeout: float) -> None:
        nonce = secrets.token_hex(16).encode()
        if self._rank == 0:
            self._join(store, nonce, record)
        else:
            append(store, _HELLOS, self._rank, nonce)
        start = time.monotonic()
        while not self._outcome:
            if self.namespace is None and store.check([_answer_to(nonce)]):
                self._join(store, read(store, _answer_to(nonce)), record)
            # Read before `out` is checked. A rank that gives up and tries again writes `out` and
            # then a new nonce, which must not be answered with this failed round.
            hellos = read(store, _HELLOS) if self._rank == 0 else b""
            if self.namespace and store.check([self._out]):
                self._leave(store)
                break
            for _, theirs in records_in(hellos):
                if theirs not in self._answered:
                    self._answered.add(theirs)
                    store.set(_answer_to(theirs), nonce)  # type: ignore[arg-type]
            if self._notice and store.check([self._notice]):
                self._fail(store, store.get(self._notice))
            time.sleep(min(max((time.monotonic() - start) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        self._clear_up(store)

    def _join(self, store: dist.Store, namespace: bytes, record: bytes) -> None:
        with self._writing:
            # The namespace is empty if rank 0 has just given up, and deleted the answer.
            if namespace and not self._outcome:
                self.namespace = namespace.decode()
                self._use_key(f"symmem/{self.namespace}/first")
                self._arrive(store, record)

    def _fail(self, store: dist.Store, failure: bytes) -> None:
        if self.namespace:
            set_once(store, self._out, failure)
        else:
            self._outcome = failure

    def _publish(self, store: dist.Store, kind: bytes, reason: str) -> None:
        failure = self._failure(kind, reason, read(store, self._in if self.namespace else _HELLOS))
        if self._notice and kind == LOST:
            set_once(store, self._notice, failure)
        self._fail(store, failure)

    def _is_last_to_leave(self, departures: int, arrivals: int) -> bool:
        # After a failure, nobody tells a late rank the namespace, so it is not waited for.
        return departures == (self._size if self._outcome.startswith(RECORDS) else arrivals)

    def _clear_up(self, store: dist.Store) -> None:
        for nonce in self._answered:
            store.delete_key(_answer_to(nonce))
        # After a failure `hellos` stays, since it may have a nonce of the next attempt already.
        if self._rank == 0 and self._outcome.startswith(RECORDS):
            store.delete_key(_HELLOS)
