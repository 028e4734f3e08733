"""Ends each call of torch.distributed when it has been waited for, in whichever way.

Python waits on a ``Work``, on its ``Future``, or with ``wait_tensor``. torch's own native code,
such as DDP's, waits where nothing can see it. Its calls end once they are found to have finished,
which is asked before every event. So do those whose future a communication hook hands to DDP.

A future's callback comes after the call, but the rest of the program does not until it waits. So a
call ends when a callback first does something, and begins again when that callback returns.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._api.tensors import storage_address
from ..._base import compat
from ..._leaks import frames
from ..._runtime import streams
from .calls import LoggedCall
from .patches import Patches
from .recorder import Recorder
from .threads import Threads


@dataclasses.dataclass(eq=False)
class PendingCall:
    call: LoggedCall
    #: A receive from any source learns that source here from its Work, just before its end.
    learn: Callable[[dist.Work], None] | None = None
    has_finished: Callable[[], bool] | None = None
    #: ``wait_tensor`` on a storage at one of these addresses waits for this call.
    storages: list[int] = dataclasses.field(default_factory=list)
    #: A weak reference whose callback runs when Python drops the Work, or the future.
    watch: object = None
    #: Whether a callback has run, which may have completed some other future.
    was_called_back: bool = False
    #: Whether the call's end is in the log only for the sake of a callback that is running.
    is_suspended: bool = False
    #: The stream on which the call began. torch's native code waits for it there.
    stream: str | None = dataclasses.field(default_factory=lambda: streams.thread.stream)


class _Callback(threading.local):
    def __init__(self) -> None:
        #: The calls whose future's callback this thread is running, and those that it has ended.
        self.calls: Sequence[PendingCall] = ()
        self.suspended: list[PendingCall] = []


class Works:
    def __init__(
        self,
        recorder: Recorder,
        threads: Threads,
        patches: Patches,
        watching: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Inside ``watching()``, the calling thread's operators are logged."""
        self._recorder, self._threads = recorder, threads
        self._patches, self._watching = patches, watching
        self._callback = _Callback()
        self._lock = threading.RLock()
        self._open: dict[int, PendingCall] = {}
        self._finishing: dict[int, PendingCall] = {}
        self._by_storage: dict[int, list[PendingCall]] = {}
        #: The keys are weak, since a Work keeps its tensors. Finished calls may share one Work.
        self._by_waitable: weakref.WeakKeyDictionary[object, list[PendingCall]]
        self._by_waitable = weakref.WeakKeyDictionary()
        #: This keeps a Work's Python object alive until torch has returned it to the caller.
        self._returning = threading.local()
        for name in ("wait", "value"):
            patches.wrap(compat.Future, name, self._after_future_wait)
        patches.wrap(compat.Future, "done", self._after_poll)
        for name in ("then", "add_done_callback"):
            patches.wrap(compat.Future, name, self._before_callback)
        patches.wrap(*compat.place_of("collect_futures"), self._after_collect)

    def until_waited(self, pending: PendingCall, work: dist.Work) -> None:
        self._open[pending.call.number] = pending
        self._by_waitable.setdefault(work, []).append(pending)
        self._returning.work = work
        pending.watch = weakref.ref(work, lambda _: self._work_dropped(pending))
        wrappers: dict[str, Callable[..., Any]] = {
            "wait": self._after_wait,
            "result": self._after_wait,
            "is_completed": self._after_is_completed,
            "get_future": self._after_get_future,
        }
        for owner in type(work).__mro__:
            for name in wrappers.keys() & vars(owner).keys():
                self._patches.wrap(owner, name, wrappers[name])

    def until_finished(self, pending: PendingCall, work: dist.Work) -> None:
        pending.has_finished = _test_of(work)
        self._open[pending.call.number] = self._finishing[pending.call.number] = pending

    def until_wait_tensor(self, pending: PendingCall) -> None:
        """The caller then says with ``tie`` which tensors may be waited for."""
        self._open[pending.call.number] = pending

    def tie(self, first: int, tensors: Iterable[Tensor]) -> None:
        """Makes ``wait_tensor`` on these tensors end the open calls numbered ``first`` or more."""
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
        if self._callback.calls:
            self._suspend(self._callback.calls)
        if self._finishing:
            self._end_finished()

    def end_all(self, first: int) -> None:
        """Ends the calls that were never waited for, when their check ends."""
        self._end(each for number, each in list(self._open.items()) if number >= first)
        self._returning.work = None

    def _suspend(self, calls: Iterable[PendingCall]) -> None:
        with self._lock:
            for pending in calls:
                if pending.call.number in self._open and not pending.is_suspended:
                    pending.is_suspended = True
                    self._callback.suspended.append(pending)
                    pending.call.end()

    def _resume(self, calls: Iterable[PendingCall]) -> None:
        with self._lock:
            for pending in calls:
                if pending.call.number in self._open:
                    pending.call.resume()
                    pending.is_suspended = False

    def _end_finished(self) -> None:
        with self._lock:
            for pending in list(self._finishing.values()):
                if pending.has_finished and pending.has_finished():
                    with streams.on(pending.stream), self._recorder.as_thread(pending.call.thread):
                        self._end([pending])

    def _end(self, calls: Iterable[PendingCall], work: object = None) -> None:
        # The lock keeps any thread from seeing a call gone before its end is in the log.
        with self._lock:
            for pending in list(calls):
                if pending in self._callback.calls or not self._open.pop(pending.call.number, None):
                    continue
                if pending.learn and isinstance(work, dist.Work):
                    pending.learn(work)
                if not pending.is_suspended:
                    pending.call.end()
                self._finishing.pop(pending.call.number, None)
                pending.has_finished = pending.watch = None
                for address in pending.storages:
                    self._by_storage[address].remove(pending)
                    if not self._by_storage[address]:
                        del self._by_storage[address]

    def _waited_on(self, waitable: object) -> None:
        with self._lock:
            self._end(calls := self._by_waitable.get(waitable, ()), waitable)
            self._threads.note_wait(waitable, is_first=bool(calls))
        if not self._callback.calls:
            self._by_waitable.pop(waitable, None)
        if getattr(self._returning, "work", None) is waitable:
            self._returning.work = None

    def _let_finish(self, calls: Iterable[PendingCall]) -> None:
        """Has these calls end once they finish. It takes no lock, as a finalizer may call it."""
        for pending in calls:
            if pending.call.number in self._open:
                self._finishing[pending.call.number] = pending

    def _work_dropped(self, pending: PendingCall) -> None:
        """Nobody can wait for the call now, so it matters only if it touches symmetric memory."""
        if not (pending.call.parts or pending.storages):
            pending.call.forget()
            pending.has_finished = lambda: True
            self._let_finish([pending])

    # These wrap the methods of Work and Future.

    def _after_wait(self, usual: Callable[..., Any], work: Any, *args: Any, **more: Any) -> Any:
        result = usual(work, *args, **more)
        if result is not False:
            holds_up_the_host = any((*args, *more.values()))  # As in NCCL, a timeout makes it so.
            with streams.on(None if holds_up_the_host else streams.thread.stream):
                self._waited_on(work)
        return result

    def _after_is_completed(self, usual: Callable[[Any], bool], work: Any) -> bool:
        with streams.on(None):  # It is the host that has learned of the end.
            return self._after_poll(usual, work)

    def _after_poll(self, usual: Callable[[Any], bool], waitable: Any) -> bool:
        if done := usual(waitable):
            self._waited_on(waitable)
        return done

    def _after_get_future(self, usual: Callable[[Any], Any], work: Any) -> Any:
        future = usual(work)
        if calls := self._by_waitable.get(work):
            calls = self._by_waitable[future] = list(calls)
            is_for_ddp = _is_in_a_communication_hook()
            for pending in calls:
                pending.watch = None
                if is_for_ddp:
                    pending.has_finished = _test_of(work)
                    pending.watch = weakref.ref(future, lambda _: self._let_finish(calls))
            self._returning.work = None
        return future

    def _after_future_wait(self, usual: Callable[[Any], Any], future: Any) -> Any:
        result = usual(future)
        if future in self._by_waitable:
            self._waited_on(future)
        elif not self._callback.calls:  # A callback may have completed this future by hand.
            self._end(each for each in list(self._open.values()) if each.was_called_back)
        return result

    def _after_collect(self, usual: Callable[[Any], Any], futures: Any) -> Any:
        whole = usual(futures)
        self._derive(whole, futures)
        return whole

    def _derive(self, future: object, parts: Iterable[object]) -> None:
        if calls := [each for part in parts for each in self._by_waitable.get(part, ())]:
            self._by_waitable[future] = calls

    def _before_callback(self, usual: Callable[..., Any], future: Any, callback: Any) -> Any:
        calls = self._by_waitable.get(future, ())
        self._let_finish(each for each in calls if each.has_finished)
        waited_by_python = [each for each in calls if not each.has_finished]

        in_its_thread = self._threads.calling_back()

        @functools.wraps(callback)
        def watched(done: object) -> Any:
            __tracebackhide__ = True
            with in_its_thread(), self._watching(), self._calling_back(waited_by_python):
                return callback(done)

        if (derived := usual(future, watched)) is not None:
            self._derive(derived, [future])
        return derived

    @contextlib.contextmanager
    def _calling_back(self, calls: list[PendingCall]) -> Iterator[None]:
        state, suspended = self._callback, list[PendingCall]()
        outer = state.calls, state.suspended
        state.calls, state.suspended = [*state.calls, *calls], suspended
        for pending in calls:
            pending.was_called_back = True
        try:
            yield
        finally:
            state.calls = ()
            self._resume(suspended)
            state.calls, state.suspended = outer


def _is_in_a_communication_hook() -> bool:
    """Whether a function that DDP has given a bucket is running, in this thread's backward pass."""
    frame = inspect.currentframe() if compat.backward_pass() != -1 else None
    while (frame := frame and frame.f_back) and frame.f_globals is not vars(torch.autograd.graph):
        if any(type(each) is dist.GradBucket for each in frames.variables_of(frame).values()):
            return True
    return False


def _test_of(work: dist.Work) -> Callable[[], bool]:
    """Polls the future if there is one, since Gloo completes that before the Work itself."""
    if type(work) is dist.Work:
        with contextlib.suppress(RuntimeError):  # A message has no future.
            return inspect.unwrap(dist.Work.get_future)(work).done  # type: ignore[no-any-return]
    return functools.partial(inspect.unwrap(type(work).is_completed), work)
