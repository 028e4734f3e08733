"""Finds the native group behind a ``group`` argument, and sets it up at its first use.

State is keyed by the ``ProcessGroup`` object and goes with it, since torch reuses names.
"""

import os
import threading
import weakref
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .. import _C, _heaps
from .._errors import InvalidArgumentError
from .link import Connector, Link, dead_in_world, solo

GroupLike: TypeAlias = dist.ProcessGroup | str | None


class _Entry:
    def __init__(self, process_group: dist.ProcessGroup) -> None:
        key = id(process_group)
        self.process_group = weakref.ref(process_group, lambda _: _forget(key))
        self.connecting = threading.Lock()
        self.link: Link | None = None


_entries: dict[int, _Entry] = {}
_alone = solo()
# In a forked child: the parent's groups, whose connections the child must not touch.
_inherited: list[object] = []


def resolve(group: GroupLike, timeout: float | None = None) -> _C.Group:
    """Collective at a group's first use."""
    # The usual case, without a further call.
    if group is None and (entry := _entries.get(id(c10d._world.default_pg))) and entry.link:
        return entry.link.group
    return link_of(group, timeout).group


def link_of(group: GroupLike, timeout: float | None = None) -> Link:
    """Collective at a group's first use."""
    process_group = process_group_of(group)
    if process_group is None:
        return _alone
    entry = _entries.get(id(process_group))
    return (entry and entry.link) or _connect(process_group, timeout or _heaps.timeout())


def process_group_of(group: GroupLike) -> dist.ProcessGroup | None:
    """A live group that this rank is in; ``None`` in a world of one without torch.distributed."""
    world = c10d._world
    if group is None:
        return world.default_pg
    if isinstance(group, str):
        try:
            group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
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
    if group not in world.pg_map:
        raise InvalidArgumentError("group has been destroyed")
    return group


def _connect(process_group: dist.ProcessGroup, timeout: float) -> Link:
    if any(process_group is parents for parents in _inherited):
        raise InvalidArgumentError("group belongs to the parent of this forked process")
    forget_destroyed()
    entry = _entries.setdefault(id(process_group), _Entry(process_group))
    with entry.connecting:
        if entry.link is None:
            connector = Connector(
                c10d._get_process_group_store(process_group),
                process_group.rank(),
                dist.get_process_group_ranks(process_group),
                timeout,
            )
            try:
                entry.link = connector.connect()
            finally:
                if connector.link.group.poisoned:
                    entry.link = connector.link
        return entry.link


def any_rank_is_dead() -> bool:
    """As far as the groups that this process has set up can tell."""
    forget_destroyed()
    return bool(dead_in_world())


def _forget(key: int) -> None:
    entry = _entries.pop(key, None)
    if entry and entry.link:
        entry.link.close()


def forget_destroyed() -> None:
    """Lets go of the groups that were destroyed while somebody kept the object."""
    for key, entry in _entries.copy().items():
        if entry.process_group() not in c10d._world.pg_map:
            _forget(key)


def forget_all() -> None:
    global _alone
    for key, entry in _entries.copy().items():
        if entry.link and entry.link.group.lost_a_peer:
            entry.link.close()  # Remembered, since setting it up again would wait for the dead.
        else:
            _forget(key)
    _alone = solo()


def _start_afresh() -> None:
    global _alone
    _inherited.extend([*c10d._world.pg_map, *_entries.values()])
    _entries.clear()
    _alone = solo()


os.register_at_fork(after_in_child=_start_afresh)
