"""Finds the native group behind a ``group`` argument, and bootstraps it at its first use.

State is keyed by the ``ProcessGroup`` object and goes with it, since torch reuses names.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import TypeAlias

import torch.distributed as dist

from .._base import _C, compat, devices
from .._base.errors import InvalidArgumentError
from .._bootstrap.bootstrap import Bootstrap
from .._bootstrap.topology import Neighbourhood, Topology
from .heaps import Heaps

GroupLike: TypeAlias = dist.ProcessGroup | str | None


def process_group_of(group: GroupLike) -> dist.ProcessGroup | None:
    """A live group that this rank is in; ``None`` in a world of one without torch.distributed."""
    if group is None:
        return dist.group.WORLD
    if isinstance(group, str):
        find = compat.group_named
        try:
            group = find(group)
        except (RuntimeError, ValueError, TypeError):
            raise InvalidArgumentError(
                f"group {group!r} is not the name of a process group, or has been destroyed"
            ) from None
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise InvalidArgumentError("group does not include this rank")
        raise TypeError(
            f"group must be a ProcessGroup, its name or None, not {type(group).__name__}"
        )
    if group not in compat.live_process_groups():
        raise InvalidArgumentError("group has been destroyed")
    return group


@dataclass
class _GroupState:
    process_group: "weakref.ref[dist.ProcessGroup]"
    #: Held during the bootstrap, so that only one thread runs it.
    lock: threading.Lock = field(default_factory=threading.Lock)
    topology: Topology | None = None


class Groups:
    def __init__(self, neighbourhood: Neighbourhood, heaps: Heaps, *, forked: bool) -> None:
        self._neighbourhood = neighbourhood
        self._heaps = heaps
        #: By the ``id`` of the process group.
        self._states: dict[int, _GroupState] = {}
        self._alone = Topology.solo()
        self._disowned = False
        #: The process groups of this process's parent. They are kept, so that they never close.
        self._inherited = list(compat.live_process_groups()) if forked else []

    def resolve(self, group: GroupLike, timeout: float | None = None) -> _C.Group:
        """Collective at a group's first use."""
        # The usual case makes no further call.
        if group is None and (state := self._states.get(id(dist.group.WORLD))) and state.topology:
            return state.topology.group
        return self.topology_of(group, timeout).group

    def resolve_for_native(self, group: GroupLike) -> _C.Group:
        """The native collectives then remember the world, and do not ask for it again."""
        members = self.resolve(group)
        if group is None and (world := dist.group.WORLD) is not None:
            _C.remember_world(id(world), members)
        return members

    def known(self, group: GroupLike) -> _C.Group | None:
        """The same, but ``None`` before the group's first use, so that it never communicates."""
        if (process_group := process_group_of(group)) is not None:
            state = self._states.get(id(process_group))
            if not (state and state.topology):
                return None
        return self.resolve_for_native(group)

    def topology_of(self, group: GroupLike, timeout: float | None = None) -> Topology:
        """Collective at a group's first use."""
        process_group = process_group_of(group)
        if process_group is None:
            return self._alone
        if (state := self._states.get(id(process_group))) and state.topology:
            return state.topology
        return self._connect(process_group, timeout or self._heaps.timeout())

    def bootstrap(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> Bootstrap:
        """For ranks that are to be connected over ``store``. Its caller owns the result."""
        self.forget_destroyed()  # Such groups number their ranks for a world that may be gone.
        accountant = self._heaps.of(devices.CPU)
        return Bootstrap(self._neighbourhood, accountant, store, rank, world_ranks, timeout)

    def _connect(self, process_group: dist.ProcessGroup, timeout: float) -> Topology:
        if any(process_group is parents for parents in self._inherited):
            raise InvalidArgumentError("group belongs to the parent of this forked process")
        key = id(process_group)
        reference = weakref.ref(process_group, lambda _: self._forget(key))
        state = self._states.setdefault(key, _GroupState(reference))
        with state.lock:
            if state.topology is None:
                bootstrap = self.bootstrap(
                    compat.store_of(process_group),
                    process_group.rank(),
                    dist.get_process_group_ranks(process_group),
                    timeout,
                )
                try:
                    state.topology = bootstrap.connect()
                finally:
                    # After a timeout or a death, later calls must fail at once, not try again.
                    if bootstrap.topology.group.poisoned:
                        state.topology = bootstrap.topology
            return state.topology

    def any_rank_is_dead(self) -> bool:
        """As far as the groups that this process has bootstrapped can tell."""
        self.forget_destroyed()
        return bool(self._neighbourhood.dead_in_world())

    def world_is_whole(self) -> bool:
        """Whether all ranks can still make a collective call together. It never communicates."""
        world = self.known(None)
        return world is not None and not world.poisoned and not self.any_rank_is_dead()

    def _forget(self, key: int) -> None:
        if self._disowned:
            return
        _C.remember_world(0, None)
        state = self._states.pop(key, None)
        if state and state.topology:
            state.topology.close()

    def forget_destroyed(self) -> None:
        """Closes the groups that were destroyed while somebody kept the ``ProcessGroup`` object."""
        for key, state in self._states.copy().items():
            if state.process_group() not in compat.live_process_groups():
                self._forget(key)

    def close_all(self) -> None:
        """Each group is bootstrapped again at its next use, unless it has lost a peer."""
        for key, state in self._states.copy().items():
            if state.topology and state.topology.group.lost_a_peer:
                state.topology.close()  # Remembered: a new bootstrap would wait for the dead rank.
            else:
                self._forget(key)
        self._alone = Topology.solo()

    def disown(self) -> None:
        """In a forked child: keeps the parent's groups as they are, whatever is dropped here."""
        self._disowned = True
        _C.remember_world(0, None)
