"""This rank's part in one process group, from the bootstrap to its end.

The ranks bootstrap at the group's first use or, under symmem's backend, when it is created.
``symmem.finalize()`` disconnects a group until its next use. Destroying or aborting one ends it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from functools import partial

from .._base import _C, errors
from .._base.errors import InvalidArgumentError, PeerTimeoutError, SymmemError
from .._bootstrap.bootstrap import Bootstrap
from .._bootstrap.topology import Topology

CloseReason = _C.engine.CloseReason

DESTROYED = "the group has been destroyed"
_FINALIZED = "symmem.finalize() was called"

#: How long the interpreter's exit waits for futures' callbacks.
_CALLBACK_SECONDS = 5.0
#: How long a rank that finalizes alone waits for messages that are on their way.
_CROSSING_SECONDS = 0.5


class Membership:
    """Connects this rank to one process group. ``new_bootstrap`` takes a timeout."""

    def __init__(self, new_bootstrap: Callable[[float], Bootstrap], world_ranks: list[int]) -> None:
        self.world_ranks = world_ranks
        self.topology: Topology | None = None
        self._new_bootstrap: Callable[[float], Bootstrap] | None = new_bootstrap
        self._ended_because = DESTROYED
        #: Held during the bootstrap, so that only one thread runs it.
        self._lock = threading.Lock()

    @property
    def has_ended(self) -> bool:
        return self._new_bootstrap is None

    def connect(self, timeout: float) -> Topology:
        """Bootstraps the group, collectively, unless it is connected already."""
        with self._lock:
            return self.topology or self._bootstrap(timeout)

    def _bootstrap(self, timeout: float) -> Topology:
        if (new_bootstrap := self._new_bootstrap) is None:
            raise InvalidArgumentError(self._ended_because)
        bootstrap = new_bootstrap(timeout)
        try:
            bootstrap.connect()
        except BaseException:
            # After a timeout or a death, later calls must fail at once. If they tried again, they
            # would meet the calls that a late rank has yet to make.
            if bootstrap.topology.group.poisoned:
                self.topology = bootstrap.topology
            raise
        self._adopt(bootstrap.topology)
        if self.has_ended:  # Another thread has ended the membership meanwhile.
            self.end()
        return bootstrap.topology

    def _adopt(self, topology: Topology) -> None:
        self.topology = topology

    def _disconnect(self, why: str) -> Topology | None:
        _C.remember_world(0, None)
        topology, self.topology = self.topology, None
        if topology:
            topology.group.leave(InvalidArgumentError(why))
            topology.close()
        return topology

    def finalize(self) -> None:
        """Disconnects. A group that lost a peer stays failed, since a bootstrap would hang."""
        topology = self._disconnect(_FINALIZED)
        if topology and topology.group.lost_a_peer:
            self.topology = topology

    def end(self, why: str = DESTROYED) -> None:
        """Leaves the group for good, without waiting for anybody. Calls in progress fail."""
        self._new_bootstrap, self._ended_because = None, why
        self._disconnect(why)

    def abort(self, why: str) -> None:
        """Ends the membership, and does not deliver the messages that are on their way."""
        self.end(why)

    def disown(self) -> Topology | None:
        """Ends the membership in a forked child alone, and returns what must never be destroyed."""
        topology, self.topology, self._new_bootstrap = self.topology, None, None
        self._lock = threading.Lock()
        return topology


class BackendMembership(Membership):
    """A membership in a group of symmem's backend, whose ``engine`` uses the same connections."""

    def __init__(
        self, new_bootstrap: Callable[[float], Bootstrap], world_ranks: list[int], timeout: float
    ) -> None:
        super().__init__(new_bootstrap, world_ranks)
        # The next four are for a recovery, and so outlast the membership's end.
        #: All ranks have the same name, from their first bootstrap.
        self.name = ""
        #: The latest topology's native group, and its neighbours' endpoints.
        self.last_group: _C.Group | None = None
        self.neighbour_ids: set[int] = set()
        #: After a recovery has failed, the neighbours whose deaths the next attempt must notice.
        self.watched: dict[int, _C.Peer] = {}
        self.engine = _C.engine.Communicator(timeout, partial(_reconnect, weakref.ref(self)))

    def backend_group(self) -> _C.Group:
        """Returns the native group for torch.distributed's calls, and connects it if need be."""
        with self._lock:
            while not ((topology := self.topology) and (group := topology.backend)):
                if topology and not topology.leaders:  # Its bootstrap was cut short.
                    topology.group.check_not_poisoned()
                self._disconnect(_FINALIZED)  # finalize() may have left a failed group behind.
                self._bootstrap(self.engine.timeout)
            return group

    def _adopt(self, topology: Topology) -> None:
        assert topology.backend
        assert topology.messages
        self.engine.connect(topology.backend, topology.messages)
        self.topology = topology
        self.name = self.name or topology.name
        self.last_group = topology.group
        self.neighbour_ids = {peer.id for peer in topology.neighbours.values()}

    def pause_engine(self) -> None:
        """Disconnects the engine, which keeps the messages that have arrived for later receives."""
        self.engine.disconnect(InvalidArgumentError(_FINALIZED), CloseReason.PAUSE)
        if (topology := self.topology) and (group := topology.backend):
            topology.backend = None
            group.close()

    def finalize(self) -> None:
        self.pause_engine()
        self.watched = {}
        super().finalize()

    def end(self, why: str = DESTROYED, reason: CloseReason = CloseReason.SHUTDOWN) -> None:
        self._new_bootstrap, self._ended_because, self.watched = None, why, {}
        self.engine.disconnect(InvalidArgumentError(why), reason)
        self._disconnect(why)

    def abort(self, why: str) -> None:
        self.end(why, CloseReason.ABORT)


def _reconnect(reference: "weakref.ref[BackendMembership]") -> None:
    if (membership := reference()) is None:
        raise InvalidArgumentError(DESTROYED)
    membership.backend_group()


def pause_engines(memberships: list[BackendMembership], *, together: bool) -> None:
    """Finishes queued collectives and collects the last messages, before the heaps close."""
    for each in memberships:
        each.engine.flush()
    connected = [
        (topology.messages, topology.world_ranks, each.engine.timeout)
        for each in memberships
        if (topology := each.topology) and topology.messages
    ]
    try:
        # All groups stop before any waits, since ranks list their groups in different orders.
        for messages, _, _ in connected:
            messages.stop_sending(InvalidArgumentError(_FINALIZED))
        for messages, ranks, timeout in connected:
            seconds = timeout if together else _CROSSING_SECONDS
            if not messages.await_last_messages(seconds) and together:
                raise PeerTimeoutError(
                    f"finalize() did not hear from all of ranks {ranks} within {seconds:g} s, "
                    "so messages from them may be lost"
                )
    finally:
        for each in memberships:
            each.pause_engine()


def end_at_exit(memberships: list[BackendMembership]) -> None:
    try:
        if not errors.is_ending_in_an_error():
            for each in memberships:
                each.engine.flush()
            _C.engine.wait_for_tasks(_CALLBACK_SECONDS)  # Callbacks may start further collectives.
    finally:
        for each in memberships:
            each.end(DESTROYED, CloseReason.EXIT)
            # What is still queued now fails at once. No thread may be left in Python.
            with contextlib.suppress(SymmemError):
                each.engine.flush()
        _C.engine.wait_for_tasks(_CALLBACK_SECONDS)
