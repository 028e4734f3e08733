"""Connects a group's ranks for the backend, apart from the group that ``rendezvous`` uses."""

import collections
import contextlib
import functools
import secrets
from dataclasses import dataclass

import torch.distributed as dist

from ..._base import _C, devices
from ..._base.errors import PeerLostError
from ..._bootstrap import consensus
from ..._bootstrap.descriptor_channel import DescriptorChannel
from ..._bootstrap.topology import Topology
from ..._runtime.context import context
from .gloo import Gloo
from .hosts import Hosts
from .messages import GlooMessages

SET_UP = "the symmem backend's set-up"


@dataclass(frozen=True)
class Connection:
    group: _C.Group
    messages: _C.engine.Messages
    topology: Topology
    hosts: Hosts | None = None

    def close(self) -> None:
        """After the engine has let go of it."""
        if self.hosts:
            self.hosts.close()
        self.topology.close()


def connect(store: dist.Store, rank: int, world_ranks: list[int], timeout: float) -> Connection:
    """Collective."""
    with contextlib.ExitStack() as undo:
        bootstrap = context.groups.bootstrap(
            dist.PrefixStore("all", store), rank, world_ranks, timeout
        )
        topology = bootstrap.connect()
        undo.callback(topology.close)
        if topology.on_one_host:
            connection = Connection(topology.group, _share_rings(topology, timeout), topology)
        else:
            connection = bootstrap.run_on_all(
                SET_UP, functools.partial(_connect_hosts, store, topology, world_ranks, timeout)
            )
            topology.group.close()  # From here on, rounds go through Gloo.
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
        made.append(_C.engine.Messages.shared(endpoint, peers, descriptors[0], heap))

    try:
        secret, *addresses = consensus.gather(topology.group, SET_UP, introduce, timeout)
        consensus.gather(topology.group, SET_UP, send, timeout)
        consensus.gather(topology.group, SET_UP, attach, timeout)
        return made[0]
    finally:
        channel.close()
        files.clear()
        made.clear()


def _connect_hosts(
    store: dist.Store, topology: Topology, world_ranks: list[int], timeout: float
) -> Connection:
    rank, size = topology.group.rank, topology.group.size
    # Gloo leaves its addresses in the store, so its keys must be this bootstrap's own. It also
    # needs a client of its own, because it may be left waiting on one.
    store = dist.PrefixStore(str(topology.namespace), store.clone())  # type: ignore[attr-defined]
    by_leader = collections.defaultdict(list)
    for other, leader in enumerate(topology.leaders):
        by_leader[leader].append(other)
    most = _C.MAX_PROCESSES_PER_HOST  # A more crowded host counts as several.
    hosts = [
        ranks[at : at + most] for ranks in by_leader.values() for at in range(0, len(ranks), most)
    ]
    index, ours = next((index, host) for index, host in enumerate(hosts) if rank in host)

    def under(name: str) -> dist.Store:
        return dist.PrefixStore(name, store)

    neighbours = [world_ranks[other] for other in ours]
    here = (
        context.groups.bootstrap(under(f"host{index}"), ours.index(rank), neighbours, timeout)
        .connect()
        .group
    )
    leaders = Gloo(under("leaders"), index, len(hosts), timeout) if rank == ours[0] else None
    everyone = Gloo(under("everyone"), rank, size, timeout)
    network = Hosts(rank, world_ranks, hosts, here, leaders, everyone)
    messages = _C.engine.Messages.over(rank, size, GlooMessages(everyone))
    return Connection(network.group, messages, topology, network)
