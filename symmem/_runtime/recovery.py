"""Replaces a group of symmem's backend by one of other members, with no help from the lost ranks.

1. Each rank leaves the old group, which ends its waits and frees the peers that wait for it.
2. The members of the new group bootstrap it, under keys that no other list of members uses.
3. Each puts its blocks out of the reach of the ranks that were left out but are still running.
   A peer view cannot follow a block that moves, so they first make sure that none is left.

Every step can be repeated, so after a failure the old membership is good for another attempt.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from .._base import _C, compat, devices
from .._base.errors import InUseError, SymmemError
from .._bootstrap import consensus, store_round
from .._bootstrap.bootstrap import Recovery
from . import accounting
from .context import context
from .membership import BackendMembership, Membership
from .settling import settle_or_collect

_LEFT = "this rank has left the group, to shrink or reconfigure it"


@dataclasses.dataclass(frozen=True)
class Plan:
    """The new group, as this rank is asked to make it."""

    #: The name of the user's call, for errors.
    call: str
    #: The same on all members, and different for any other list of members.
    key: str
    rank: int
    world_ranks: list[int]
    #: Each member's rank in this rank's old group, or ``None`` if it comes from elsewhere.
    old_ranks: list[int | None]
    #: If the old group is the world, only subgroups within these world ranks live on.
    unchanged: set[int]
    #: The seconds that the ranks have to meet, and the timeout of the new group's calls.
    timeout: float
    group_timeout: float
    #: An error that all members are to raise instead.
    refusal: SymmemError | None = None


def replace(
    old: BackendMembership, store: dist.Store, plan: Plan, finish_calls: Callable[[], None] | None
) -> BackendMembership:
    """Collective over the new group. Without ``finish_calls``, calls in progress fail at once."""
    store_round.check_reachable(store, plan.timeout)
    is_world = context.groups.is_world(old)
    refusal = plan.refusal or (_refusal_for_heaps(plan.call) if is_world else None)
    neighbours = old.topology.neighbours if old.topology else old.watched
    watched = {rank: neighbours[rank] for rank in plan.old_ranks if rank in neighbours}
    del neighbours  # A dead rank's slot and pages go only with the last reference to it.
    if refusal is None:
        if finish_calls:
            finish_calls()
        _leave(old, plan.unchanged if is_world else None)
        old.watched = dict(watched)

    def find_dead() -> list[int]:
        ranks = enumerate(plan.old_ranks)
        return [new for new, rank in ranks if rank in watched and watched[rank].dead]

    with contextlib.ExitStack() as undo:
        undo.callback(watched.clear)  # An error's traceback keeps this frame.
        new = context.groups.join_for_backend(
            dist.PrefixStore(plan.key, store),
            plan.rank,
            plan.world_ranks,
            plan.timeout,
            Recovery(plan.call, plan.key, find_dead, refusal),
        )
        undo.callback(new.abort, _LEFT)
        assert new.topology
        group, left_out = new.topology.group, old.neighbour_ids - new.neighbour_ids
        group_counts = consensus.gather(group, plan.call, partial(_prepare, left_out), plan.timeout)
        consensus.gather(group, plan.call, partial(_exclude, left_out, is_world), plan.timeout)
        undo.pop_all()
    watched.clear()
    old.watched = {}
    if is_world:
        # torch names a group by this count, and a replacement has made fewer than the survivors.
        compat.set_group_count(max(map(int, group_counts)))
    new.engine.timeout = plan.group_timeout
    return new


def _collective_heaps() -> list[_C.Heap]:
    return [heap for heap in context.heaps.matching() if heap.options and heap.options.collective]


def _refusal_for_heaps(call: str) -> InUseError | None:
    """All ranks of the world must agree to free a collective heap's block, and one is missing."""

    def held() -> list[accounting.AllocationRecord]:
        return [
            record
            for record, each in accounting.snapshots(_collective_heaps())
            if each.state == "active" or each.works or each.graphs or each.children
        ]

    if settle_or_collect(lambda: not held()):
        return None
    return InUseError(
        f"{call} cannot change the world while there are symmetric tensors on CUDA or under "
        "strict, where the heap belongs to all of its ranks. Drop these, and try again:\n"
        f"{accounting.describe(held())}"
    )


def _leave(old: BackendMembership, unchanged: set[int] | None) -> None:
    """Leaves the group, and with ``unchanged`` also the subgroups that have any other rank."""
    leaving: set[Membership] = {old}
    if unchanged is not None:
        everyone = context.groups.memberships()
        leaving |= {each for each in everyone if not unchanged.issuperset(each.world_ranks)}
    for each in leaving:
        each.abort(_LEFT)
    cpu = context.heaps.of(devices.CPU)
    if unchanged is not None:
        cpu.retire_rendezvous(None)
    elif old.last_group:
        cpu.retire_rendezvous(old.last_group)
    # A call on another thread may still be writing to the peers' tensors.
    for each in leaving:
        if isinstance(each, BackendMembership):
            each.engine.flush()
    context.peer_monitor.endpoint().notice_deaths()


def _prepare(left_out: set[int]) -> bytes:
    """Refuses to go on while a peer view could go stale. Returns torch's count of groups."""
    cpu = context.heaps.of(devices.CPU)
    check = partial(context.peer_monitor.endpoint().check_old_views, cpu, list(left_out))

    def passes() -> bool:
        with contextlib.suppress(InUseError):
            check()
            return True
        return False

    # A wait on another thread counts as a view until it has noticed the end of its group.
    if not settle_or_collect(passes):
        check()
    return str(compat.group_count()).encode()


def _exclude(left_out: set[int], is_world: bool) -> None:
    staying = left_out & context.peer_monitor.neighbour_ids()
    cpu = context.heaps.of(devices.CPU)
    context.peer_monitor.endpoint().revoke(cpu, list(left_out - staying), list(staying))
    for heap in _collective_heaps() if is_world else []:
        if heap is cpu:
            heap.leave_world()
        else:
            context.abandon_cuda_heap()
