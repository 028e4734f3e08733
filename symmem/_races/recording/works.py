"""Ends each call of torch.distributed when it has been waited for, in whichever way.

Python waits on a ``Work``, on its ``Future``, or with ``wait_tensor``. torch's own native code,
such as DDP's, waits where nothing can see it. Its calls end once they are found to have finished,
which is asked before every event. So do those whose future has been given a callback, or handed on.
"""

import contextlib
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._api.tensors import storage_address
from ..._base import compat
from .calls import LoggedCall
from .patches import Patches


@dataclasses.dataclass(eq=False)
class Pending:
    call: LoggedCall
    #: For a receive from any source: is given the Work, just before the end.
    learn: Callable[[dist.Work], None] | None = None
    has_finished: Callable[[], bool] | None = None
    #: The addresses of the storages for which ``wait_tensor`` waits for it.
    storages: list[int] = dataclasses.field(default_factory=list)
    #: Says when Python has let go of the Work, or of the future.
    watch: object = None


class Works:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._open: dict[int, Pending] = {}
        self._finishing: dict[int, Pending] = {}
        self._by_storage: dict[int, list[Pending]] = {}
        #: Weak, since a Work keeps its tensors. The backend shares one among calls that are done.
        self._by_waitable: weakref.WeakKeyDictionary[object, list[Pending]]
        self._by_waitable = weakref.WeakKeyDictionary()
        #: Keeps a Work's Python object until torch has returned that same one to the caller.
        self._returning = threading.local()
        for name in ("wait", "value"):
            patches.wrap(compat.Future, name, self._after_future_wait)
        patches.wrap(compat.Future, "done", self._after_poll)
        for name in ("then", "add_done_callback"):
            patches.wrap(compat.Future, name, self._before_callback)

    def until_waited(self, pending: Pending, work: dist.Work) -> None:
        self._open[pending.call.number] = pending
        self._by_waitable.setdefault(work, []).append(pending)
        self._returning.work = work
        pending.watch = weakref.ref(work, lambda _: self._work_dropped(pending))
        wrappers: dict[str, Callable[..., Any]] = {
            "wait": self._after_wait,
            "result": self._after_wait,
            "is_completed": self._after_poll,
            "get_future": self._after_get_future,
        }
        for owner in type(work).__mro__:
            for name in wrappers.keys() & vars(owner).keys():
                self._patches.wrap(owner, name, wrappers[name])

    def until_finished(self, pending: Pending, work: dist.Work) -> None:
        pending.has_finished = _test_of(work)
        self._open[pending.call.number] = self._finishing[pending.call.number] = pending

    def until_wait_tensor(self, pending: Pending) -> None:
        """``tie`` says for which tensors."""
        self._open[pending.call.number] = pending

    def tie(self, first: int, tensors: Iterable[Tensor]) -> None:
        """For the open calls from the number ``first`` on."""
        addresses = set(map(storage_address, tensors))
        with self._lock:
            for number, pending in reversed(list(self._open.items())):
                if number < first:
                    break
                pending.storages += addresses
                for address in addresses:
                    self._by_storage.setdefault(address, []).append(pending)

    def waited_for(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._end(self._by_storage.get(storage_address(tensor), ()))

    def catch_up(self) -> None:
        if self._finishing:
            self._end_if_finished(self._finishing)

    def end_all(self, first: int) -> None:
        """At the end of a check, for the calls that were never waited for."""
        self._end(each for number, each in list(self._open.items()) if number >= first)
        self._returning.work = None

    def _end_if_finished(self, among: dict[int, Pending]) -> None:
        with self._lock:
            self._end(p for p in list(among.values()) if p.has_finished and p.has_finished())

    def _end(self, calls: Iterable[Pending], work: object = None) -> None:
        # Under the lock, so that no thread sees a call gone before its end is in the log.
        with self._lock:
            for pending in list(calls):
                if self._open.pop(pending.call.number, None) is None:
                    continue
                if pending.learn and isinstance(work, dist.Work):
                    pending.learn(work)
                pending.call.end()
                self._finishing.pop(pending.call.number, None)
                pending.has_finished = pending.watch = None
                for address in pending.storages:
                    self._by_storage[address].remove(pending)
                    if not self._by_storage[address]:
                        del self._by_storage[address]

    def _waited_on(self, waitable: object) -> None:
        self._end(self._by_waitable.pop(waitable, ()), waitable)
        if getattr(self._returning, "work", None) is waitable:
            self._returning.work = None

    def _let_finish(self, calls: Iterable[Pending]) -> None:
        """It takes no lock, since a reference may end anywhere."""
        for pending in calls:
            if pending.call.number in self._open:
                self._finishing[pending.call.number] = pending

    def _work_dropped(self, pending: Pending) -> None:
        """Nobody can wait for it now. Unless it touches symmetric memory, it no longer matters."""
        if not (pending.call.parts or pending.storages):
            pending.call.forget()
            pending.has_finished = lambda: True
            self._let_finish([pending])

    # What stands in for the methods of Work and Future.

    def _after_wait(self, usual: Callable[..., Any], work: Any, *args: Any, **more: Any) -> Any:
        result = usual(work, *args, **more)
        if result is not False:
            self._waited_on(work)
        return result

    def _after_poll(self, usual: Callable[[Any], bool], waitable: Any) -> bool:
        if done := usual(waitable):
            self._waited_on(waitable)
        return done

    def _after_get_future(self, usual: Callable[[Any], Any], work: Any) -> Any:
        future = usual(work)
        if calls := self._by_waitable.get(work):
            calls = self._by_waitable[future] = list(calls)
            has_finished = _test_of(work)
            for pending in calls:
                pending.has_finished = has_finished
                pending.watch = weakref.ref(future, lambda _: self._let_finish(calls))
            self._returning.work = None
        return future

    def _after_future_wait(self, usual: Callable[[Any], Any], future: Any) -> Any:
        result = usual(future)
        if future in self._by_waitable:
            self._waited_on(future)
        else:  # It may have been made from any of those that we know.
            self._end_if_finished(self._open)
        return result

    def _before_callback(self, usual: Callable[..., Any], future: Any, callback: Any) -> Any:
        self._let_finish(self._by_waitable.get(future, ()))
        return usual(future, callback)


def _test_of(work: dist.Work) -> Callable[[], bool]:
    """Gloo completes a Work's future first, so who waits on that may find the Work unfinished."""
    if type(work) is dist.Work:
        with contextlib.suppress(RuntimeError):  # It has none for a message.
            return inspect.unwrap(dist.Work.get_future)(work).done  # type: ignore[no-any-return]
    return work.is_completed
