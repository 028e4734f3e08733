"""Finds the native group behind a ``group`` argument, and keeps this rank's memberships.

State is keyed by the ``ProcessGroup`` object and goes with it, since torch reuses names.
"""

import multiprocessing
import secrets
import threading
import weakref
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist

from .._base import _C, compat, devices
from .._base.errors import InvalidArgumentError
from .._bootstrap.bootstrap import Bootstrap, Recovery
from .._bootstrap.topology import PeerMonitor, Topology
from .heaps import Heaps
from .membership import BackendMembership, Membership, end_at_exit

#: The name of symmem's backend in torch.distributed.
BACKEND = "symmem"
#: The names under which a group may have that backend. ``symmem emulate`` adds NCCL's.
backend_names = {BACKEND}

GroupLike: TypeAlias = dist.ProcessGroup | str | None


def process_group_of(group: GroupLike) -> dist.ProcessGroup | None:
    """Returns a live group of this rank's, or ``None`` in a world without torch.distributed."""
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
        raise InvalidArgumentError("group has been destroyed, or torch.distributed never knew it")
    return group


def _backend_membership(process_group: dist.ProcessGroup) -> Membership | None:
    """Returns the membership that symmem's backend made, if it serves any device of the group."""
    # A group that torch has shrunk keeps its parent's list of backends, but has only one of them.
    present = {device.type for device in compat.devices_of(process_group)}
    for entry in dist.get_backend(process_group).split(","):
        device, _, name = entry.strip().rpartition(":")
        if name not in backend_names or (device or "cpu") not in present:
            continue
        backend = compat.backend_of(process_group, torch.device(device or "cpu"))
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if backend.name() == BACKEND:
            membership: Membership = backend.membership
            return membership
    return None


class Groups:
    def __init__(self, peer_monitor: PeerMonitor, heaps: Heaps, *, forked: bool) -> None:
        self._peer_monitor = peer_monitor
        self._heaps = heaps
        #: Both dicts are keyed by a process group's ``id``, from symmem's first call in that group.
        self._by_id: dict[int, Membership] = {}
        self._process_groups: dict[int, weakref.ref[dist.ProcessGroup]] = {}
        #: Each of these is owned by its backend, which torch makes before the process group.
        self._of_backends: weakref.WeakSet[BackendMembership] = weakref.WeakSet()
        self._had_a_backend = False
        self._alone = Topology.solo()
        #: What belongs to this process's parent. It is kept, so that it never closes.
        self._inherited: list[object] = list(compat.live_process_groups()) if forked else []

    def resolve(self, group: GroupLike, timeout: float | None = None) -> _C.Group:
        """Returns the native group. The call is collective at a group's first use."""
        # The usual case makes no further call.
        if group is None and (ours := self._by_id.get(id(dist.group.WORLD))) and ours.topology:
            return ours.topology.group
        return self.topology_of(group, timeout).group

    def resolve_for_native(self, group: GroupLike) -> _C.Group:
        """Acts as ``resolve``, and has the native calls remember the world for the next time."""
        members = self.resolve(group)
        if group is None and (world := dist.group.WORLD) is not None:
            _C.remember_world(id(world), members)
        return members

    def known(self, group: GroupLike) -> _C.Group | None:
        """Acts as ``resolve_for_native``, but returns ``None`` where that would communicate."""
        if (process_group := process_group_of(group)) is not None:
            ours = self._by_id.get(id(process_group))
            if not (ours and ours.topology):
                return None
        return self.resolve_for_native(group)

    def topology_of(self, group: GroupLike, timeout: float | None = None) -> Topology:
        """The call is collective at a group's first use."""
        process_group = process_group_of(group)
        if process_group is None:
            return self._alone
        ours = self._membership_in(process_group)
        return ours.topology or ours.connect(timeout or self._heaps.timeout())

    def _membership_in(self, process_group: dist.ProcessGroup) -> Membership:
        if ours := self._by_id.get(key := id(process_group)):
            return ours
        if any(process_group is parents for parents in self._inherited):
            raise InvalidArgumentError("group belongs to the parent of this forked process")
        store, ranks = compat.store_of(process_group), dist.get_process_group_ranks(process_group)
        bootstraps = self._bootstraps(store, process_group.rank(), ranks)
        ours = _backend_membership(process_group) or Membership(bootstraps, ranks)
        self._process_groups[key] = weakref.ref(process_group, lambda _: self._forget(key))
        return self._by_id.setdefault(key, ours)

    def join_for_backend(
        self,
        store: dist.Store,
        rank: int,
        world_ranks: list[int],
        timeout: float,
        recovery: Recovery | None = None,
    ) -> BackendMembership:
        """Collective. The calling backend owns the result, and exposes it as ``membership``."""
        bootstraps = partial(self._bootstraps(store, rank, world_ranks), for_backend=True)
        # Only the first bootstrap is the recovery's. Any other follows symmem.finalize().
        first = [recovery]
        ours = BackendMembership(
            lambda seconds: bootstraps(seconds, recovery=first.pop() if first else None),
            world_ranks,
            timeout,
        )
        ours.connect(timeout)
        self._of_backends.add(ours)
        in_worker = multiprocessing.parent_process() is not None
        if in_worker and not self._had_a_backend and multiprocessing.get_start_method() != "spawn":
            compat.WorkerFinalizer(None, self._at_workers_end, exitpriority=0)
        self._had_a_backend = True
        return ours

    def unconnected(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float, why: str
    ) -> BackendMembership:
        """Local. Makes a membership that refuses every call, and is only good for a recovery."""
        ours = BackendMembership(self._bootstraps(store, rank, world_ranks), world_ranks, timeout)
        ours.name = secrets.token_hex(16)
        ours.abort(why)
        return ours

    def is_world(self, membership: Membership) -> bool:
        world = dist.group.WORLD
        return world is not None and _backend_membership(world) is membership

    def note_reconfigured(self, old: Membership, new: Membership) -> None:
        """A backend has taken a new membership, though its process group is the same object."""
        for key, ours in self._by_id.copy().items():
            if ours is old:
                self._forget(key)
        for process_group in list(compat.live_process_groups()):
            if (
                isinstance(process_group, dist.ProcessGroup)
                and _backend_membership(process_group) is new
            ):
                compat.set_world_ranks(process_group, new.world_ranks)

    def _bootstraps(self, store: dist.Store, rank: int, ranks: list[int]) -> partial[Bootstrap]:
        self.forget_destroyed()  # Destroyed groups may number their ranks for an earlier world.
        cpu = self._heaps.of(devices.CPU)
        return partial(Bootstrap, self._peer_monitor, cpu, store, rank, ranks)

    def any_rank_is_dead(self) -> bool:
        """Whether any group that this process has bootstrapped has seen a rank die."""
        self.forget_destroyed()
        return bool(self._peer_monitor.dead_in_world())

    def whole_world(self) -> _C.Group | None:
        """Returns the world's native group, or ``None`` if its ranks can no longer act together."""
        world = dist.group.WORLD
        if self.any_rank_is_dead() or (world is not None and self._membership_in(world).has_ended):
            return None
        group = self.resolve(None)
        return None if group.poisoned else group

    def _forget(self, key: int) -> None:
        self._process_groups.pop(key, None)
        if ours := self._by_id.pop(key, None):
            ours.end()

    def forget_destroyed(self) -> None:
        """Closes the groups that were destroyed while somebody kept the ``ProcessGroup`` object."""
        for key, process_group in self._process_groups.copy().items():
            if process_group() not in compat.live_process_groups():
                self._forget(key)

    def living_backends(self) -> list[BackendMembership]:
        return [each for each in list(self._of_backends) if not each.has_ended]

    def memberships(self) -> set[Membership]:
        return {*self._by_id.copy().values(), *self._of_backends}

    def finalize(self) -> None:
        for each in self.memberships():
            each.finalize()
        self._alone = Topology.solo()

    def at_exit(self) -> None:
        if self._had_a_backend:
            end_at_exit(self.living_backends())

    def _at_workers_end(self) -> None:
        """A worker that multiprocessing forked ends without running Python's exit handlers."""
        others = set(threading.enumerate()) - {threading.current_thread()}
        if all(thread.daemon for thread in others):  # Another kind of thread may still use a group.
            self.at_exit()

    def disown(self) -> None:
        """Keeps the parent's groups open, whatever this forked child goes on to drop."""
        self._inherited += [(each, each.disown()) for each in self.memberships()]
        _C.remember_world(0, None)
