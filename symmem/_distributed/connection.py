"""Connects a group's ranks for the backend, apart from the link that ``rendezvous`` uses."""

import collections
import contextlib
import secrets
from dataclasses import dataclass

import torch.distributed as dist

from .. import _C, _devices, _groups, _heaps
from .._errors import PeerLostError, SymmemError
from .._groups import verdict
from .._groups.link import Connector, Link
from .._groups.mailbox import Mailbox
from .gloo import Gloo
from .hosts import Hosts
from .messages import GlooMessages, Messages, SharedMessages
from .transport import OneHost, Transport

_SET_UP = "the symmem backend's set-up"


@dataclass(frozen=True)
class Connection:
    transport: Transport
    messages: Messages
    link: Link

    def close(self, why: SymmemError) -> None:
        self.link.neighbours = {}
        self.messages.close(why)
        self.transport.close()


def connect(store: dist.Store, rank: int, world_ranks: list[int], timeout: float) -> Connection:
    """Collective."""
    _groups.forget_destroyed()  # Their ranks are numbered for a world that may be gone.
    with contextlib.ExitStack() as undo:
        connector = Connector(dist.PrefixStore("all", store), rank, world_ranks, timeout)
        link = connector.connect()
        undo.callback(link.close)
        if link.on_one_host:
            messages = SharedMessages(rank, len(world_ranks), _share_messenger(link, timeout))
            connection = Connection(OneHost(link.group), messages, link)
        else:
            connection = _connect_hosts(store, link, world_ranks, timeout)
        undo.pop_all()
        return connection


def _share_messenger(link: Link, timeout: float) -> _C.p2p.Engine:
    """Rank 0 makes the file, and passes it to the others."""
    rank, size = link.group.rank, link.group.size
    mailbox = Mailbox(rank)
    files: list[_C.p2p.File] = []
    made: list[_C.p2p.Engine] = []

    def introduce() -> bytes:
        if rank == 0:
            files.append(_C.p2p.File(size))
            return secrets.token_hex(16).encode()
        mailbox.listen()
        return mailbox.address.encode()

    def send() -> None:
        for other, address in enumerate(addresses if rank == 0 else [], start=1):
            mailbox.connect(other, address.decode())
            mailbox.send(other, secret, [files[0].fd])

    def attach() -> None:
        descriptors = [files[0].fd] if rank == 0 else dict(mailbox.receive(secret)).get(0)
        if not descriptors:
            raise PeerLostError("rank 0 did not send its descriptor")
        peers = [link.neighbours.get(other) for other in range(size)]
        heap = _heaps.of(_devices.CPU)
        made.append(_C.p2p.Engine(_heaps.node(), peers, descriptors[0], heap))

    try:
        secret, *addresses = verdict.gather(link.group, _SET_UP, introduce, timeout)
        verdict.gather(link.group, _SET_UP, send, timeout)
        verdict.gather(link.group, _SET_UP, attach, timeout)
        return made[0]
    finally:
        mailbox.close()
        files.clear()
        made.clear()


def _connect_hosts(
    store: dist.Store, link: Link, world_ranks: list[int], timeout: float
) -> Connection:
    rank, size = link.group.rank, link.group.size
    # Gloo leaves its addresses in the store, where a later group of the same name would find them.
    fresh = link.group.gather(_SET_UP, secrets.token_hex(8).encode() * (rank == 0), timeout)[0]
    by_leader = collections.defaultdict(list)
    for other, leader in enumerate(link.leaders):
        by_leader[leader].append(other)
    most = _C.MAX_PROCESSES_PER_HOST  # A more crowded host counts as several.
    hosts = [
        ranks[at : at + most] for ranks in by_leader.values() for at in range(0, len(ranks), most)
    ]
    index, ours = next((index, host) for index, host in enumerate(hosts) if rank in host)

    def under(name: str) -> dist.Store:
        return dist.PrefixStore(f"{fresh.decode()}/{name}", store)

    neighbours = [world_ranks[other] for other in ours]
    here = Connector(under(f"host{index}"), ours.index(rank), neighbours, timeout).connect().group
    leaders = Gloo(under("leaders"), index, len(hosts), timeout) if rank == ours[0] else None
    everyone = Gloo(under("everyone"), rank, size, timeout)
    link.group.close()
    transport = Hosts(rank, world_ranks, hosts, here, leaders, everyone)
    return Connection(transport, GlooMessages(everyone), link)
