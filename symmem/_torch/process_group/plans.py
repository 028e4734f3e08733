"""Reads the arguments of ``dist.shrink_group`` and ``dist._reconfigure`` into a recovery's plan."""

import hashlib
from typing import NamedTuple

from ..._base.errors import InvalidArgumentError
from ..._runtime.context import context
from ..._runtime.groups import BACKEND
from ..._runtime.membership import BackendMembership
from ..._runtime.recovery import Plan


class Member(NamedTuple):
    """What a reconfigure handle says. Members that come as a set are ranked in this order."""

    world_rank: int
    #: The random name of the group that the member is in now, and its rank there.
    group: str
    rank: int

    def handle(self) -> str:
        return ":".join(map(str, (BACKEND, *self)))

    @staticmethod
    def of(handle: str) -> "Member":
        match handle.split(":"):
            case [name, world, group, rank] if (
                name == BACKEND and world.isdecimal() and rank.isdecimal()
            ):
                return Member(int(world), group, int(rank))
        raise InvalidArgumentError(
            f"{handle!r} is not a reconfigure handle of the {BACKEND} backend"
        )


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _checked(timeout: float) -> float:
    if timeout <= 0:
        raise InvalidArgumentError(f"timeout is {timeout:g} s, but it must be positive")
    return timeout


def plan_shrink(old: BackendMembership, rank: int, excluded: list[int], timeout: float) -> Plan:
    size = len(old.world_ranks)
    staying = [each for each in range(size) if each not in excluded]
    if rank in excluded or len(staying) + len(excluded) != size:
        raise InvalidArgumentError(
            f"ranks_to_exclude is {excluded}; expected different ranks from 0 to {size - 1}, "
            f"without this one, {rank}"
        )
    renumbered = context.groups.is_world(old)
    return Plan(
        call="shrink_group",
        key=_key(old.name, staying),
        rank=staying.index(rank),
        world_ranks=[new if renumbered else old.world_ranks[at] for new, at in enumerate(staying)],
        old_ranks=list(staying),
        unchanged=set(),  # torch destroys all other groups.
        timeout=_checked(timeout),
        group_timeout=timeout,
    )


def plan_reconfigure(
    old: BackendMembership, own: Member, uuid: int, members: list[Member], timeout: float
) -> Plan:
    if len(set(members)) != len(members):
        raise InvalidArgumentError("handles has the same handle twice")
    if own not in members:
        raise InvalidArgumentError(
            "handles does not include this rank's. A handle changes with each reconfiguration "
            "that succeeds, so call dist._get_reconfigure_handle() again"
        )
    renumbered = context.groups.is_world(old)
    old_ranks = [each.rank if each.group == old.name else None for each in members]
    return Plan(
        call="reconfigure",
        key=_key(uuid, members),
        rank=members.index(own),
        world_ranks=[new if renumbered else each.world_rank for new, each in enumerate(members)],
        old_ranks=old_ranks,
        unchanged={new for new, rank in enumerate(old_ranks) if new == rank},
        timeout=_checked(timeout),
        group_timeout=old.engine.timeout,
    )
