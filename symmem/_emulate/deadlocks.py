"""Finds waits that nothing can end, as when a program waits for work that it queues later.

A wait for this process's own memory is one, unless another thread might write there. A wait for
symmetric memory is one if all ranks are in such waits. They learn that through the world's store,
where each stalled rank counts its polls. If every count goes on rising, then every rank has looked
in vain at memory that nobody was left to change. That holds however slow a rank is.
"""

import contextlib
import json
import math
import threading
import time
import uuid
from collections.abc import Callable

import torch.distributed as dist

from .._base import compat as base
from .._base.errors import PeerTimeoutError
from .._runtime.context import context
from .streams import IN_PROGRAM_ORDER

#: A wait that is shorter than this is left alone.
_PATIENCE = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1
#: The first look after a snapshot may report a poll from before it, so it takes two.
_LOOKS_IN_VAIN = 2
_KEY = "symmem/emulate/stall"

#: For each stalled rank, a name that no other stall has, and how often that rank has looked.
_Snapshot = dict[str, int]


def _other_threads_might_write() -> bool:
    """symmem's threads do not, nor does the one with which torch's test classes take tracebacks."""
    return not all(
        each is threading.current_thread()
        or each.name.startswith("symmem-")
        or each.name.endswith("(_event_listener)")
        for each in threading.enumerate()
    )


class Stall:
    """Watches over one stretch of time in which this rank has only polled in vain."""

    def __init__(self) -> None:
        self._state: object = None
        self._name, self._looks, self._looked_at = "", 0, -math.inf
        self._first: _Snapshot = {}

    def why_hopeless(self, state: Callable[[], object], *, is_shared: bool) -> str:
        """Call this after each poll. If ``state`` changes, the wait may yet end by itself."""
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return ""
        self._looked_at = time.monotonic()
        if (now := (state(), is_shared)) != self._state or _other_threads_might_write():
            self._state, self._name, self._looks = now, uuid.uuid4().hex, 0
            return ""
        self._looks += 1
        if not (is_shared and dist.is_initialized()):
            is_known, why = self._looks > _LOOKS_IN_VAIN, "no other rank can write there"
        else:
            is_known, why = False, "every rank is waiting"
            with contextlib.suppress(dist.DistError):  # The rank that served the store has gone.
                is_known = self._all_ranks_stall()
        return f". Nothing can end this wait, since {why}. {IN_PROGRAM_ORDER}" if is_known else ""

    def _all_ranks_stall(self) -> bool:
        assert dist.group.WORLD
        store, verdict = base.store_of(dist.group.WORLD), f"{_KEY}/verdict"
        keys = [f"{_KEY}/{rank}" for rank in range(dist.get_world_size())]
        # The first rank that knows stops counting, so it has to tell the others.
        if store.check([verdict]) and self._name in json.loads(store.get(verdict)):
            return True
        store.set(keys[dist.get_rank()], json.dumps([self._name, self._looks]))
        if not store.check(keys):
            return False
        latest: _Snapshot = dict(map(json.loads, store.multi_get(keys)))
        if latest.keys() != self._first.keys():
            self._first = latest
        if any(looks < self._first[name] + _LOOKS_IN_VAIN for name, looks in latest.items()):
            return False
        store.set(verdict, json.dumps(latest))
        return True


def wait_until(poll: Callable[[], bool], describe: Callable[[], str], *, is_shared: bool) -> None:
    """``poll`` must pause for a moment before it returns false."""
    __tracebackhide__ = True
    stall, start, timeout = Stall(), time.monotonic(), context.heaps.timeout()
    while not poll():
        if (waited := time.monotonic() - start) >= timeout:
            raise PeerTimeoutError(f"{describe()} after {timeout:g} s\n{IN_PROGRAM_ORDER}")
        if waited >= _PATIENCE and (why := stall.why_hopeless(describe, is_shared=is_shared)):
            raise PeerTimeoutError(f"{describe()}{why}")
