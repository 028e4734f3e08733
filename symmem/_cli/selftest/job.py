"""The processes that torchrun started. They talk through its store, which no check can spoil."""

import contextlib
import itertools
import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._base import machine
from ..._base.errors import SymmemError


class TorchrunJob:
    """Without torchrun, this process is a job of one."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timedelta(seconds=timeout)
        store: dist.Store
        if "RANK" in os.environ:
            try:
                store, self.rank, self.size = next(dist.rendezvous("env://", timeout=self.timeout))
            except (ValueError, dist.DistError) as error:
                raise SymmemError(
                    f"RANK is set, but the selftest cannot join its job: {error}. Start it with "
                    "torchrun, or unset RANK to test one process"
                ) from None
        else:
            store, self.rank, self.size = dist.HashStore(), 0, 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"symmem/selftest/{attempt}", store)
        self._rounds = itertools.count()
        #: The identity of each rank's host.
        self.hosts: list[str] = self.gather(machine.host_identity())
        #: The ranks on this host.
        self.neighbours = [r for r, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    def gather(self, value: object) -> list[Any]:
        """Returns each rank's value. It waits long enough for a rank that must first time out."""
        turn = next(self._rounds)
        keys = [f"{turn}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._store.wait(keys, 2 * self.timeout)
        return [json.loads(each) for each in self._store.multi_get(keys)]

    def make_world(self, *, across_hosts: bool) -> None:
        """Starts torch.distributed, over Gloo: for the whole job, or for each host by itself."""
        ranks = list(range(self.size)) if across_hosts else self.neighbours
        dist.init_process_group(
            "gloo",
            store=dist.PrefixStore(f"world of {ranks[0]}", self._store),
            rank=ranks.index(self.rank),
            world_size=len(ranks),
            timeout=self.timeout,
        )

    def leave(self) -> None:
        """Waits for rank 0's report, since torchrun ends all ranks once one has exited with 1."""
        with contextlib.suppress(dist.DistError):  # A rank that is lost is in the report already.
            self.gather(None)
