"""What a group's bootstrap found out about its ranks, and how this process notices their deaths."""

import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from .._base import _C, compat
from .._base.errors import is_ending_in_an_error


@dataclass(eq=False)
class Topology:
    """How a process group's ranks reach each other, and the hosts that they are on."""

    #: The native group for symmem's own calls.
    group: _C.Group
    world_ranks: list[int]
    #: For each rank, the lowest rank on its host. The list is empty if the bootstrap was cut short.
    leaders: list[int] = field(default_factory=list)
    #: The other ranks on this host.
    neighbours: dict[int, _C.Peer] = field(default_factory=dict)
    #: Whether ``group`` runs over shared memory, and can therefore share CPU tensors.
    on_one_host: bool = False
    #: A random name that all ranks know the group by.
    name: str = ""
    #: For a group across hosts: the random name under which it uses the store.
    namespace: str | None = None
    #: The native group for the backend's collectives, which are not ordered with ``group``.
    backend: _C.Group | None = None
    #: This carries the backend's sends and receives. Across hosts, it also notices remote deaths.
    messages: _C.engine.Messages | None = None
    #: Across hosts: the part of ``backend`` that runs over shared memory.
    within_host: _C.Group | None = None

    @staticmethod
    def solo() -> "Topology":
        return Topology(_C.Group.solo(0), [0], [0], on_one_host=True)

    def dead_ranks(self) -> list[int]:
        near = [rank for rank, peer in self.neighbours.items() if peer.dead]
        messages = None if self.on_one_host else self.messages
        return near or (messages.dead_ranks() if messages else [])

    def connected_ranks(self) -> list[int]:
        """Across hosts: the ranks whose connections to this one are open."""
        messages = None if self.on_one_host else self.messages
        return messages.present_ranks() if messages else []

    def close(self) -> None:
        for group in filter(None, [self.group, self.backend, self.within_host]):
            group.close()
        self.neighbours = {}
        self.namespace = self.backend = self.messages = None


def _report_and_exit(exit_now: Callable[[int], NoReturn], status: int) -> NoReturn:
    _C.report_exit(status)
    exit_now(status)


class PeerMonitor:
    """Owns this process's endpoint, and knows from the open topologies which peers have died."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._endpoint: _C.Endpoint | None = None
        self._had_endpoint = False
        self._topologies: weakref.WeakValueDictionary[int, Topology] = weakref.WeakValueDictionary()

    def endpoint(self) -> _C.Endpoint:
        """Returns the endpoint, which is made at its first use since it takes descriptors."""
        with self._lock:
            if self._endpoint is None:
                self._endpoint = _C.Endpoint()
                # A worker that was forked ends without running Python's exit handlers.
                if multiprocessing.parent_process() and not self._had_endpoint:
                    compat.WorkerFinalizer(None, self.note_exit, exitpriority=0)
                self._had_endpoint = True
            return self._endpoint

    def note_exit(self) -> None:
        """Notes that the process is exiting. Peers count it as failed unless its status is 0."""
        if self._had_endpoint:
            # Exit handlers are not told the status. Native code hears it from the C library, but
            # not from os._exit, with which a forked worker ends after its handlers.
            os._exit = functools.partial(_report_and_exit, os._exit)
        if self._endpoint:
            self._endpoint.note_exit()

    def note_finalize(self) -> None:
        """Notes that this process has finished with its peers, who will see it as gone."""
        if self._endpoint and not is_ending_in_an_error():
            self._endpoint.note_finalize()

    def drop_endpoint(self) -> None:
        """Drops the endpoint. Peers see this process as gone once the heap and groups do so too."""
        self._endpoint = None

    def add(self, topology: Topology) -> Topology:
        """Has ``dead_in_world`` consult ``topology`` for as long as that lives."""
        self._topologies[id(topology)] = topology
        return topology

    def _living(self) -> list[Topology]:
        return [each for reference in self._topologies.valuerefs() if (each := reference())]

    def dead_in_world(self) -> set[int]:
        """Returns the world ranks that any open topology knows to have ended."""
        return {each.world_ranks[rank] for each in self._living() for rank in each.dead_ranks()}

    def dead_in(self, topology: Topology) -> list[int]:
        """Returns the ranks that ``topology`` has seen end, unless another contradicts it."""
        return self.confirm_deaths(topology, topology.dead_ranks())

    def confirm_deaths(self, topology: Topology, suspects: list[int]) -> list[int]:
        """Returns those of ``topology``'s ``suspects`` that are connected in no open topology.

        A rank that cuts a group's connections in a large send cannot say so, and seems dead there.
        """
        topologies = self._living() if suspects else []
        alive = {each.world_ranks[rank] for each in topologies for rank in each.connected_ranks()}
        return [rank for rank in suspects if topology.world_ranks[rank] not in alive]

    def neighbour_ids(self) -> set[int]:
        """Returns the endpoints of the processes on this host that are in any open topology."""
        return {peer.id for each in self._living() for peer in each.neighbours.values()}

    def job(self) -> str | None:
        """Returns a name unique to this run of the job: that of its largest group across hosts."""
        across = [each for each in self._living() if each.namespace]
        return max(across, key=lambda each: len(each.world_ranks)).namespace if across else None
