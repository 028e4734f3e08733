"""Tells checks when torch.distributed's default group, the *world*, begins and ends.

Programs import ``init_process_group`` by name, perhaps before any check has begun. So the hooks are
on two functions that torch.distributed calls from inside.
"""

import functools
import os
import sys
import traceback
from collections.abc import Iterable

import torch.distributed as dist

from .._base import compat
from .._base.errors import SymmemError
from ._races import RaceCheck, RaceError


class WorldListener:
    def world_begins(self) -> None:
        """``init_process_group`` is about to return, on all ranks."""

    def world_ends(self) -> None:
        """The world is being destroyed or replaced. A process without a group is a world of one."""

    def world_is_missed(self, why: str) -> None:
        """There is a new world, whose ranks cannot begin a check together."""


#: These hear of a beginning in this order, and of an end in the reverse, so that their checks nest.
_listeners: list[WorldListener] = []


def listen(listener: WorldListener) -> None:
    """Makes ``listener`` the innermost."""
    _hook()
    _listeners[:] = [*(each for each in _listeners if each is not listener), listener]


def has_no_peers() -> bool:
    """Whether the world's other ranks are pretended, as under two backends of torch's tests."""
    return dist.is_initialized() and dist.get_backend() in ("fake", "threaded")


@functools.cache
def _hook() -> None:
    set_world, after_new_group = compat.set_default_group, compat.barrier_follows_init
    is_new = False

    def setting_world(group: dist.ProcessGroup | None) -> None:
        nonlocal is_new
        for listener in _listeners[::-1]:
            listener.world_ends()
        set_world(group)
        caller = None if group is None else traceback.extract_stack(limit=2)[0].name
        is_new = caller == "init_process_group"
        if caller and not is_new:
            for listener in list(_listeners):
                listener.world_is_missed("its world was replaced, but not by init_process_group")

    def ending_new_group() -> int:
        nonlocal is_new
        begins, is_new = is_new and not has_no_peers(), False
        for listener in list(_listeners) if begins else ():
            listener.world_begins()
        return after_new_group()

    setattr(*compat.place_of("set_default_group"), setting_world)
    setattr(*compat.place_of("barrier_follows_init"), ending_new_group)


class RaceChecks(WorldListener):
    """A race check for each world that the process has, from its making until ``close``."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        #: The pair of sites of each race that was passed over.
        self.ignored: list[tuple[str, str]] = []
        self._ignore = tuple(ignore)
        self._pid = os.getpid()
        self._check: RaceCheck | None = None
        self._errors: list[Exception] = []
        if not has_no_peers():
            self._open()
        listen(self)

    def _open(self) -> None:
        check = RaceCheck(ignore=self._ignore)
        check.open()
        self._check = check

    def world_begins(self) -> None:
        if os.getpid() == self._pid:  # A forked child is no part of its parent's check.
            self._open()
            listen(self)

    def world_ends(self) -> None:
        has_peers = (world := dist.group.WORLD) is not None and world.size() > 1
        if (
            self._check
            and has_peers
            and isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
        ):
            # The peers may be waiting for this rank, so it must not wait for them.
            self._errors.append(SymmemError("its group was destroyed during an exception"))
            self._end(self._errors[-1])
        self._end(None)

    def world_is_missed(self, why: str) -> None:
        self._errors.append(SymmemError(why))

    def _end(self, error: BaseException | None) -> None:
        check, self._check = self._check, None
        if check:
            try:
                check.close(error)
            except (RaceError, SymmemError) as failure:
                self._errors.append(failure.with_traceback(None))  # Its frames hold tensors.
            self.ignored += check.ignored

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        """Raises what the checks found. After an ``error`` it neither raises nor waits."""
        __tracebackhide__ = True
        _listeners.remove(self)
        self._end(error)
        if self._errors and error is None:
            raise next((each for each in self._errors if type(each) is RaceError), self._errors[0])
