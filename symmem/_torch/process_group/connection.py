"""Connects a group's ranks for the backend, apart from the group that ``rendezvous`` uses."""

import contextlib
import secrets
from dataclasses import dataclass

import torch.distributed as dist

from ..._base import _C, devices
from ..._base.errors import PeerLostError
from ..._bootstrap import consensus, tcp
from ..._bootstrap.descriptor_channel import DescriptorChannel
from ..._bootstrap.topology import Topology
from ..._runtime.context import context

SET_UP = "the symmem backend's set-up"


@dataclass(frozen=True)
class Connection:
    group: _C.Group
    messages: _C.engine.Messages
    #: The whole group's, and across hosts also that of this rank's host.
    topologies: list[Topology]

    def close(self) -> None:
        """After the engine has let go of it."""
        self.group.close()
        for topology in self.topologies:
            topology.close()


def connect(store: dist.Store, rank: int, world_ranks: list[int], timeout: float) -> Connection:
    """Collective."""
    with contextlib.ExitStack() as undo:
        topology = context.groups.bootstrap(
            dist.PrefixStore("all", store), rank, world_ranks, timeout
        ).connect()
        undo.callback(topology.close)
        if topology.on_one_host:
            connection = Connection(topology.group, _share_rings(topology, timeout), [topology])
        else:
            connection = _connect_hosts(store, topology, timeout, undo)
            topology.group.close()  # From here on, rounds do not go through the store.
        undo.pop_all()
        return connection


def _share_rings(topology: Topology, timeout: float) -> _C.engine.Messages:
    """Rank 0 makes the file, and passes it to the others."""
    rank, size = topology.group.rank, topology.group.size
    channel = DescriptorChannel(rank)
    files: list[_C.engine.RingFile] = []
    made: list[_C.engine.Messages] = []

    def introduce() -> bytes:
        if rank == 0:
            files.append(_C.engine.RingFile(size))
            return secrets.token_hex(16).encode()
        channel.listen()
        return channel.address.encode()

    def send() -> None:
        for other, address in enumerate(addresses if rank == 0 else [], start=1):
            channel.connect(other, address.decode())
            channel.send(other, secret, [files[0].fd])

    def attach() -> None:
        descriptors = [files[0].fd] if rank == 0 else dict(channel.receive(secret)).get(0)
        if not descriptors:
            raise PeerLostError("rank 0 did not send its descriptor")
        peers = [topology.neighbours.get(other) for other in range(size)]
        heap = context.heaps.of(devices.CPU)
        endpoint = context.neighbourhood.endpoint()
        made.append(_C.engine.Messages.over_rings(endpoint, peers, descriptors[0], heap))

    try:
        secret, *addresses = consensus.gather(topology.group, SET_UP, introduce, timeout)
        consensus.gather(topology.group, SET_UP, send, timeout)
        consensus.gather(topology.group, SET_UP, attach, timeout)
        return made[0]
    finally:
        channel.close()
        files.clear()
        made.clear()


def _leaders(topology: Topology) -> list[int]:
    """The first rank of each run of consecutive ranks that can share memory."""
    leaders = [0]
    for rank, host in enumerate(topology.leaders):
        crowded = rank - leaders[-1] == _C.MAX_PROCESSES_PER_HOST
        if crowded or host != topology.leaders[leaders[-1]]:
            leaders.append(rank)
    return leaders


def _connect_hosts(
    store: dist.Store, topology: Topology, timeout: float, undo: contextlib.ExitStack
) -> Connection:
    group, leaders = topology.group, _leaders(topology)
    first = max(leader for leader in leaders if leader <= group.rank)
    end = min(leader for leader in [*leaders, group.size] if leader > group.rank)
    here: list[Topology] = []
    made: list[Connection] = []

    def meet_neighbours() -> None:
        ours = dist.PrefixStore(f"{topology.namespace}/host{first}", store)
        members = topology.world_ranks[first:end]
        here.append(context.groups.bootstrap(ours, group.rank - first, members, timeout).connect())
        undo.callback(here[0].close)

    def join() -> None:
        network = _C.engine.group_over_sockets(
            group.rank, topology.world_ranks, leaders, here[0].group, for_collectives
        )
        undo.callback(network.close)
        messages = _C.engine.Messages.over_sockets(for_messages)
        made.append(Connection(network, messages, [topology, *here]))

    try:
        consensus.gather(group, SET_UP, meet_neighbours, timeout)
        with tcp.connected(group, SET_UP, 2, timeout) as (for_collectives, for_messages):
            consensus.gather(group, SET_UP, join, timeout)
        topology.messages = made[0].messages
        return made[0]
    finally:
        made.clear()
