"""Bootstraps a group: finds out who shares a host, and connects its ranks to each other."""

import collections
import functools
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from .._base import _C, machine
from .._base.errors import PeerLostError, SymmemError
from . import consensus, gloo
from .descriptor_channel import DescriptorChannel
from .store_exchange import StoreExchange
from .topology import PeerMonitor, Topology

SET_UP = "symmem's group set-up"

# The kernel limits a user's descriptors in flight to `ulimit -n`, often 1,024.
_SENDS_PER_ROUND = 3


def _runs(leaders: list[int]) -> list[range]:
    """Splits the ranks into runs of consecutive ranks on one host. Each run shares a workspace."""
    starts = [0]
    for rank, host in enumerate(leaders):
        if rank - starts[-1] == _C.MAX_PROCESSES_PER_HOST or host != leaders[starts[-1]]:
            starts.append(rank)
    return list(map(range, starts, [*starts[1:], len(leaders)]))


@dataclass(frozen=True)
class Recovery:
    """What sets a bootstrap apart if its group replaces another, whose ranks had other numbers."""

    #: The name of the user's call.
    call: str
    #: A name that only attempts with these very processes use.
    job: str
    #: This function lists the ranks of the new group that are known to have died.
    find_dead: Callable[[], list[int]]
    #: An error for all ranks to raise in the first round.
    refusal: SymmemError | None


@dataclass(eq=False)
class Bootstrap:
    """One attempt to connect the ranks that share ``store``, which no other attempt may be using.

    1. Each rank tells the others its host and the address of its descriptor channel.
    2. Ranks on one host send each other their heap files and liveness pipes, a few in each round.
       The first rank of each run adds the workspace, which ``charged_heap`` counts as internal.
    3. On one host, the group moves from the store to shared memory. Across hosts, a group
       ``for_backend`` connects Gloo for torch.distributed's calls. symmem's own stay on the store,
       where a round completes for all ranks or for none, as a collective allocation needs.
    """

    peer_monitor: PeerMonitor
    charged_heap: _C.Heap
    store: dist.Store
    rank: int
    world_ranks: list[int]
    timeout: float
    for_backend: bool = False
    recovery: Recovery | None = None

    def __post_init__(self) -> None:
        rank, world_ranks = self.rank, self.world_ranks
        self._channel = DescriptorChannel(rank)
        job = self.recovery.job if self.recovery else self.peer_monitor.job()
        self._exchange = StoreExchange(self.store, rank, len(world_ranks), job)
        self._exchange.find_dead = self._find_dead
        self._first_group = (
            _C.Group.over(rank, world_ranks, self._exchange.all_gather)
            if len(world_ranks) > 1
            else _C.Group.solo(world_ranks[0])
        )
        #: What ``connect`` fills in. A timeout or a lost peer there leaves its group poisoned.
        self.topology = self.peer_monitor.add(Topology(self._first_group, world_ranks))
        #: A run's first rank has its workspace and rings as files, and the others as descriptors.
        self._files: list[_C.SharedFile] = []
        self._descriptors: list[int] = []
        #: A native group for each sequence of calls. They wait here until all ranks have theirs.
        self._groups: list[_C.Group] = []

    def connect(self) -> None:
        try:
            if len(self.world_ranks) > 1 or self.for_backend:
                self._connect()
            else:
                self.topology.leaders, self.topology.on_one_host = [0], True
        except BaseException:
            # The native group refers back to this object, in a cycle that gc cannot see.
            self.topology.close()
            raise
        finally:
            self._channel.close()
            self._files.clear()
            self._groups.clear()
            self._exchange.find_dead = functools.partial(self.peer_monitor.dead_in, self.topology)

    def _find_dead(self) -> list[int]:
        if self.recovery:
            return (
                self.recovery.find_dead() or self.topology.dead_ranks() or self._channel.hung_up()
            )
        dead = self.peer_monitor.dead_in_world()
        known = [rank for rank, world_rank in enumerate(self.world_ranks) if world_rank in dead]
        return self.peer_monitor.confirm_deaths(self.topology, known) or self._channel.hung_up()

    def _round(self, step: consensus.Step) -> list[bytes]:
        call = self.recovery.call if self.recovery else SET_UP
        return consensus.gather(self._first_group, call, step, self.timeout)

    def _connect(self) -> None:
        self._hellos = [json.loads(each) for each in self._round(self._hello)]
        self._secret = self._hellos[0]["secret"].encode()
        hosts: dict[str, list[int]] = collections.defaultdict(list)
        for rank, hello in enumerate(self._hellos):
            hosts[hello["host"]].append(rank)
        leaders = [hosts[hello["host"]][0] for hello in self._hellos]
        self._runs = _runs(leaders)
        self._run = next(run for run in self._runs if self.rank in run)
        topology = self.topology
        topology.name = self._exchange.namespace or secrets.token_hex(16)
        topology.on_one_host = len(self._runs) == 1
        #: How many sequences of calls use the workspace: symmem's own, and the backend's.
        self._sequences = topology.on_one_host + self.for_backend

        parts = list(hosts.values())
        if max(map(len, parts)) > _C.MAX_PROCESSES_PER_HOST:
            parts = list(map(list, self._runs)) if self.for_backend else [[self.rank]]
        here = next(part for part in parts if self.rank in part)
        at = here.index(self.rank)
        others = here[at + 1 :] + here[:at]
        for first in range(0, max(map(len, parts)) - 1, _SENDS_PER_ROUND):
            self._round(functools.partial(self._swap, others, first))
        self._round(functools.partial(self._attach, others))

        if topology.on_one_host:
            self._first_group.close()
            topology.group = self._groups[0]
        else:
            topology.namespace = self._exchange.namespace
            if self.for_backend:
                with gloo.connected(self._first_group, self._round, self.timeout) as network:
                    self._round(functools.partial(self._join_hosts, network))
        if self.for_backend:
            topology.backend = self._groups[-1]
        topology.leaders = leaders

    def _hello(self) -> bytes:
        if self.recovery and self.recovery.refusal:
            raise self.recovery.refusal
        self._channel.listen()
        hello = {
            "address": self._channel.address,
            "secret": secrets.token_hex(16) if self.rank == 0 else "",
            "host": machine.host_identity(),
            "endpoint": str(self.peer_monitor.endpoint().id),
        }
        return json.dumps(hello).encode()

    def _swap(self, others: list[int], first: int) -> None:
        if first == 0:
            for rank in others:
                self._channel.connect(rank, self._hellos[rank]["address"])
        self._receive()
        own, files = self.peer_monitor.endpoint().descriptors, self._make_files()
        for rank in others[first : first + _SENDS_PER_ROUND]:
            self._channel.send(rank, self._secret, own + files if rank in self._run else own)

    def _make_files(self) -> list[int]:
        """Makes the run's shared files on its first rank, once, and returns their descriptors."""
        size, one_host = len(self._run), self.topology.on_one_host
        if self.rank == self._run[0] and not self._files:
            if size > 1 and self._sequences:
                self._files.append(_C.SharedFile.workspace(size, self._sequences))
            if one_host and self.for_backend:
                self._files.append(_C.engine.Messages.ring_file(size))
        return [file.fd for file in self._files]

    def _receive(self) -> None:
        for rank, (heap, liveness_pipe, *files) in self._channel.receive(self._secret):
            endpoint = int(self._hellos[rank]["endpoint"])
            self.topology.neighbours[rank] = self.peer_monitor.endpoint().attach(
                endpoint, heap, liveness_pipe
            )
            self._descriptors += files

    def _attach(self, others: list[int]) -> None:
        self._receive()
        topology, run = self.topology, self._run
        if silent := set(others) - topology.neighbours.keys():
            raise PeerLostError(f"rank {min(silent)} did not send its descriptors")
        endpoint, files = self.peer_monitor.endpoint(), self._descriptors or self._make_files()
        peers = [topology.neighbours.get(rank) for rank in run]
        members = self.world_ranks[run.start : run.stop]
        for index in range(self._sequences):
            self._groups.append(
                endpoint.join(
                    run.index(self.rank), members, peers, files[0], index, self.charged_heap
                )
                if len(run) > 1
                else _C.Group.solo(members[0])
            )
        if topology.on_one_host and self.for_backend:
            topology.messages = _C.engine.Messages.over_rings(
                endpoint, peers, files[-1], self.charged_heap
            )

    def _join_hosts(self, network: _C.engine.Network) -> None:
        starts = [run.start for run in self._runs]
        here = self.topology.within_host = self._groups.pop()
        self._groups.append(network.group(self.world_ranks, starts, here))
        self.topology.messages = network.messages()
