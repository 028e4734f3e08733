"""Sets a group of ranks up: finds out who shares a host, and attaches those to each other."""

import collections
import functools
import json
import os
import secrets
import weakref
from dataclasses import dataclass, field

import torch.distributed as dist

from .. import _C, _devices, _heaps, _machine
from .._errors import PeerLostError, SymmemError
from . import verdict
from .mailbox import Mailbox
from .store_exchange import StoreExchange

_SET_UP = "symmem's group set-up"

# The kernel limits a user's descriptors in flight to `ulimit -n`, often 1,024.
_SENDS_PER_ROUND = 3


@dataclass(eq=False)
class Link:
    """A native group, and what its set-up found out."""

    group: _C.Group
    world_ranks: list[int]
    #: For each rank, the lowest rank on its host. Empty if the set-up was cut short.
    leaders: list[int] = field(default_factory=list)
    #: The other ranks on this host.
    neighbours: dict[int, _C.Peer] = field(default_factory=dict)
    #: Whether ``group`` runs over shared memory, and can therefore share CPU tensors.
    on_one_host: bool = False

    def __post_init__(self) -> None:
        _links[id(self)] = self

    def dead_ranks(self) -> list[int]:
        return [rank for rank, peer in self.neighbours.items() if peer.dead]

    def close(self) -> None:
        self.neighbours = {}
        self.group.close()


_links: "weakref.WeakValueDictionary[int, Link]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_links.clear)


def dead_in_world() -> set[int]:
    """The ranks of the world that any open link knows to have ended."""
    links = filter(None, (reference() for reference in _links.valuerefs()))
    return {link.world_ranks[rank] for link in links for rank in link.dead_ranks()}


def solo(world_rank: int = 0) -> Link:
    return Link(_C.Group.solo(world_rank), [world_rank], [0], on_one_host=True)


class Connector:
    """One attempt to link the ranks that share ``store``, which nothing else may be linking."""

    def __init__(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> None:
        self._rank = rank
        self._world_ranks = world_ranks
        self._timeout = timeout
        self._mailbox = Mailbox(rank)
        self._exchange = StoreExchange(store, rank, len(world_ranks))
        self._exchange.find_dead = self._find_dead
        #: Runs over the store. If ``connect`` times out or loses a peer, its group is poisoned.
        self.link = Link(_C.Group.over(rank, world_ranks, self._exchange.all_gather), world_ranks)
        self._hellos: list[dict[str, str]] = []
        self._board: int | None = None

    def connect(self) -> Link:
        """Collective."""
        try:
            if len(self._world_ranks) > 1:
                return self._connect()
            self.link.close()
            return solo(self._world_ranks[0])
        except BaseException:
            self.link.close()  # Only closing ends the cycle through the native group.
            raise
        finally:
            self._mailbox.close()
            self._exchange.find_dead = self.link.dead_ranks

    def _find_dead(self) -> list[int]:
        dead = dead_in_world()
        known = [rank for rank, world_rank in enumerate(self._world_ranks) if world_rank in dead]
        return known or self._mailbox.hung_up()

    def _round(self, step: verdict.Step) -> list[bytes]:
        return verdict.gather(self.link.group, _SET_UP, step, self._timeout)

    def _connect(self) -> Link:
        self._greet()
        hosts: dict[str, list[int]] = collections.defaultdict(list)
        for rank, hello in enumerate(self._hellos):
            hosts[hello["host"]].append(rank)
        leaders = [hosts[hello["host"]][0] for hello in self._hellos]

        here = hosts[self._hellos[self._rank]["host"]]
        at = here.index(self._rank)
        others = here[at + 1 :] + here[:at]
        crowd = max(map(len, hosts.values()))
        if crowd > _C.MAX_PROCESSES_PER_HOST:
            others, crowd = [], 1
        one_host = crowd == len(leaders)
        board_files: list[_C.ExchangeFile] = []  # Rank 0's must stay open until it is mapped.

        def swap(first: int) -> None:
            if first == 0:
                if one_host and self._rank == 0:
                    board_files.append(_C.ExchangeFile(len(leaders)))
                    self._board = board_files[0].fd
                for rank in others:
                    self._mailbox.connect(rank, self._hellos[rank]["address"])
            self._receive()
            descriptors = _heaps.node().descriptors + [file.fd for file in board_files]
            for rank in others[first : first + _SENDS_PER_ROUND]:
                self._mailbox.send(rank, self._secret(), descriptors)

        for first in range(0, crowd - 1, _SENDS_PER_ROUND):
            self._round(functools.partial(swap, first))

        result = self.link

        def attach() -> None:
            nonlocal result
            self._receive()
            if silent := set(others) - self.link.neighbours.keys():
                raise PeerLostError(f"rank {min(silent)} did not send its descriptors")
            if one_host:
                result = Link(
                    self._join(),
                    self._world_ranks,
                    neighbours=self.link.neighbours,
                    on_one_host=True,
                )

        self._round(attach)
        if result is not self.link:
            self.link.close()
        result.leaders = leaders
        return result

    def _greet(self) -> None:
        """The only round under fixed keys. A refusal takes two, so it waits for the new keys."""
        hello = {
            "address": self._mailbox.address,
            "secret": secrets.token_hex(16) if self._rank == 0 else "",
        }
        failures = []
        try:
            self._mailbox.listen()
            hello |= {"host": _machine.host_identity(), "node": str(_heaps.node().id)}
        except (OSError, SymmemError) as error:
            failures.append(error)
        self._hellos = [json.loads(each) for each in self._round(json.dumps(hello).encode)]
        self._exchange.move_to(self._hellos[0]["address"])

        def report() -> None:
            if failures:
                raise failures.pop()

        if not all("node" in each for each in self._hellos):
            self._round(report)

    def _secret(self) -> bytes:
        return self._hellos[0]["secret"].encode()

    def _receive(self) -> None:
        for rank, (heap, lifeline, *board) in self._mailbox.receive(self._secret()):
            node = int(self._hellos[rank]["node"])
            self.link.neighbours[rank] = _heaps.node().attach(node, heap, lifeline)
            if board:
                (self._board,) = board

    def _join(self) -> _C.Group:
        assert self._board is not None
        peers = [self.link.neighbours.get(rank) for rank in range(len(self._world_ranks))]
        return _heaps.node().join(
            self._rank, self._world_ranks, peers, self._board, _heaps.of(_devices.CPU)
        )
