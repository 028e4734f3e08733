"""The Exchange over a torch.distributed Store: for bootstraps, and for groups across hosts."""

import time
from collections.abc import Callable

import torch.distributed as dist

from .._base.units import name_ranks
from . import descriptors
from .first_round import FirstRound
from .store_round import LOST, POLL_SECONDS, TIMEOUT, Round


class StoreExchange:
    """``all_gather`` is the function behind ``_C.Group.over``. ``job`` is for ``FirstRound``."""

    def __init__(self, store: dist.Store, rank: int, size: int, job: str | None = None) -> None:
        #: This function lists the ranks that are known to have died.
        self.find_dead: Callable[[], list[int]] = list
        #: A random name that is in every key from the first round on, and in no other exchange's.
        self.namespace: str | None = None
        self._store = store
        self._rank = rank
        self._size = size
        self._job = job
        self._rounds = 0
        self._connection: dist.Store | None = None

    def connection(self) -> dist.Store:
        """Returns a client of our own, since waiting on a store blocks its other users.

        A rank with no descriptor for one uses the shared client, so that its peers hear of that.
        """
        if self._connection is None:
            if descriptors.shortage():  # torch would try again and again until its timeout.
                return self._store
            self._connection = self._store.clone()  # type: ignore[attr-defined]
        return self._connection

    def all_gather(
        self, record: bytes, timeout: float, abandoned: Callable[[], bool]
    ) -> list[bytes]:
        if self.namespace is None:
            first = FirstRound(self._store, self._rank, self._size, self._job)
            records = self._run(first, record, timeout, abandoned)
            self.namespace = first.namespace
            return records
        self._rounds += 1
        key = f"symmem/{self.namespace}/{self._rounds}"
        return self._run(
            Round(self._store, self._rank, self._size, key), record, timeout, abandoned
        )

    def _run(
        self, this: Round, record: bytes, timeout: float, abandoned: Callable[[], bool]
    ) -> list[bytes]:
        deadline = time.monotonic() + timeout
        try:
            this.start(self.connection, record, timeout)
            while not this.over.wait(POLL_SECONDS):
                if dead := self.find_dead():
                    this.give_up(LOST, f"{name_ranks(dead)} exited or was killed")
                elif abandoned():
                    this.give_up(TIMEOUT, f"rank {self._rank} gave up")
                elif time.monotonic() > deadline:
                    this.give_up(TIMEOUT, f"{{missing}} did not join within {timeout:g} s")
        except BaseException:
            this.give_up(TIMEOUT, f"rank {self._rank} was interrupted")
            raise
        return this.result()
