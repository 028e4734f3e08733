"""Bootstraps a group: finds out who shares a host, and attaches those to each other."""

import collections
import functools
import json
import secrets

import torch.distributed as dist

from .._base import _C, machine
from .._base.errors import PeerLostError
from . import consensus
from .descriptor_channel import DescriptorChannel
from .store_exchange import StoreExchange
from .topology import Neighbourhood, Topology

_SET_UP = "symmem's group set-up"

# The kernel limits a user's descriptors in flight to `ulimit -n`, often 1,024.
_SENDS_PER_ROUND = 3


class Bootstrap:
    """One attempt to connect the ranks that share ``store``, which no other may be using.

    1. Each rank tells the others its host and the address of its descriptor channel.
    2. Ranks on one host send each other their heap files and lifelines, a few in each round.
    3. If all ranks are on one host, the group moves from the store to a shared-memory exchange,
       whose memory shows as internal in ``accountant``.
    """

    def __init__(
        self,
        neighbourhood: Neighbourhood,
        accountant: _C.Heap,
        store: dist.Store,
        rank: int,
        world_ranks: list[int],
        timeout: float,
    ) -> None:
        self._neighbourhood = neighbourhood
        self._accountant = accountant
        self._rank = rank
        self._world_ranks = world_ranks
        self._timeout = timeout
        self._channel = DescriptorChannel(rank)
        self._exchange = StoreExchange(store, rank, len(world_ranks), neighbourhood.job())
        self._exchange.find_dead = self._find_dead
        #: Runs over the store. A timeout or a lost peer in ``connect`` poisons its group.
        self.topology = neighbourhood.add(
            Topology(_C.Group.over(rank, world_ranks, self._exchange.all_gather), world_ranks)
        )
        self._hellos: list[dict[str, str]] = []
        self._exchange_fd: int | None = None

    def connect(self) -> Topology:
        """Collective."""
        try:
            if len(self._world_ranks) > 1:
                return self._connect()
            self.topology.close()
            return Topology.solo(self._world_ranks[0])
        except BaseException:
            # The native group refers back to this object, in a cycle that gc cannot see.
            self.topology.close()
            raise
        finally:
            self._channel.close()
            self._exchange.find_dead = self.topology.dead_ranks

    def _find_dead(self) -> list[int]:
        dead = self._neighbourhood.dead_in_world()
        known = [rank for rank, world_rank in enumerate(self._world_ranks) if world_rank in dead]
        return known or self._channel.hung_up()

    def _round(self, step: consensus.Step) -> list[bytes]:
        return consensus.gather(self.topology.group, _SET_UP, step, self._timeout)

    def _connect(self) -> Topology:
        self._hellos = [json.loads(each) for each in self._round(self._hello)]
        hosts: dict[str, list[int]] = collections.defaultdict(list)
        for rank, hello in enumerate(self._hellos):
            hosts[hello["host"]].append(rank)
        leaders = [hosts[hello["host"]][0] for hello in self._hellos]

        here = hosts[self._hellos[self._rank]["host"]]
        at = here.index(self._rank)
        others = here[at + 1 :] + here[:at]
        most_on_a_host = max(map(len, hosts.values()))
        if most_on_a_host > _C.MAX_PROCESSES_PER_HOST:
            others, most_on_a_host = [], 1
        one_host = most_on_a_host == len(leaders)
        exchange_files: list[_C.ExchangeFile] = []  # Rank 0's must stay open until it is mapped.

        def swap(first: int) -> None:
            if first == 0:
                if one_host and self._rank == 0:
                    exchange_files.append(_C.ExchangeFile(len(leaders)))
                    self._exchange_fd = exchange_files[0].fd
                for rank in others:
                    self._channel.connect(rank, self._hellos[rank]["address"])
            self._receive()
            descriptors = self._neighbourhood.endpoint().descriptors + [
                file.fd for file in exchange_files
            ]
            for rank in others[first : first + _SENDS_PER_ROUND]:
                self._channel.send(rank, self._secret(), descriptors)

        for first in range(0, most_on_a_host - 1, _SENDS_PER_ROUND):
            self._round(functools.partial(swap, first))

        result = self.topology

        def attach() -> None:
            nonlocal result
            self._receive()
            if silent := set(others) - self.topology.neighbours.keys():
                raise PeerLostError(f"rank {min(silent)} did not send its descriptors")
            if one_host:
                result = Topology(
                    self._join(),
                    self._world_ranks,
                    neighbours=self.topology.neighbours,
                    on_one_host=True,
                )
                self._neighbourhood.add(result)

        self._round(attach)
        if result is self.topology:
            result.namespace = self._exchange.namespace
        else:
            self.topology.close()
        result.leaders = leaders
        return result

    def _hello(self) -> bytes:
        self._channel.listen()
        hello = {
            "address": self._channel.address,
            "secret": secrets.token_hex(16) if self._rank == 0 else "",
            "host": machine.host_identity(),
            "endpoint": str(self._neighbourhood.endpoint().id),
        }
        return json.dumps(hello).encode()

    def _secret(self) -> bytes:
        return self._hellos[0]["secret"].encode()

    def _receive(self) -> None:
        for rank, (heap, lifeline, *exchange_fd) in self._channel.receive(self._secret()):
            endpoint = int(self._hellos[rank]["endpoint"])
            self.topology.neighbours[rank] = self._neighbourhood.endpoint().attach(
                endpoint, heap, lifeline
            )
            if exchange_fd:
                (self._exchange_fd,) = exchange_fd

    def _join(self) -> _C.Group:
        assert self._exchange_fd is not None
        peers = [self.topology.neighbours.get(rank) for rank in range(len(self._world_ranks))]
        return self._neighbourhood.endpoint().join(
            self._rank, self._world_ranks, peers, self._exchange_fd, self._accountant
        )
