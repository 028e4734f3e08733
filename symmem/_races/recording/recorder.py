"""Keeps one rank's log of events, and names memory and code as the events need them."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._api.tensors import storage_address
from ..._base import _C, compat, devices
from ..._runtime import streams
from ..._runtime.context import context
from .. import regions
from ..events import AT_ONCE, BOUNDARY, FIRST_THREAD, Buffer, Event, Label, Program, Touch
from ..link import JudgeLink

_BATCH = 256
#: The judge cannot play a peer's events past one that an idle rank is still holding.
_SEND_EVERY = 0.05


class _ThreadState(threading.local):
    #: The operator that the thread is inside. Accesses made meanwhile are logged under its name.
    operator: str | None = None
    #: How many events the thread has logged.
    logged = 0
    #: The number by which the judge knows the thread. It is unset until it is first asked for.
    number: int | None


class Recorder:
    """All of a rank's threads log here, so their events reach the judge in the order of time."""

    def __init__(self, rank: int, size: int, link: JudgeLink) -> None:
        self.rank, self.size, self.link = rank, size, link
        self.heap = context.heaps.of(devices.CPU)
        self.thread = _ThreadState()
        #: This is set once a call has involved a rank that the check does not have.
        self.world_has_grown = False
        self.has_transfers = False
        #: This logs the end of calls that torch has waited for out of sight.
        self.catch_up: Callable[[], None] = lambda: None
        #: This is given each event of the host's that is not an access, before that is logged.
        self.before_ordering: Callable[[str, tuple[Any, ...]], None] = lambda *_: None
        #: This finds the number of the calling thread, if it has one.
        self.identify_thread: Callable[[], int | None] = lambda: None
        self.is_open = True
        self._events: collections.deque[Event] = collections.deque()
        self._sending = threading.RLock()
        self._is_sending = False
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._run, name="symmem-race-log", daemon=True)
        self._sender.start()

    def log(self, event: str, program: Program, *arguments: Any) -> None:
        if not self.is_open:
            return
        if event != "end":
            self.catch_up()
        if event != "access" and program is None:
            self.before_ordering(event, arguments)
        is_access = event == "access" or (event == "begin" and arguments[-1])
        if is_access and (why := streams.why_unjudged()):
            self.log("unseen", None, why)
        self._append((event, time.time_ns(), program or streams.thread.stream, *arguments))
        self.thread.logged += 1
        if len(self._events) >= _BATCH:
            self.send()

    def log_between_threads(self, action: str, number: int) -> None:
        """``action`` is a method of ``judging.threads.Threads``. The caller may hold any lock."""
        if self.is_open:
            if action != "acquire":
                self.catch_up()
            self._append(("threads", time.time_ns(), None, action, number))

    def _append(self, event: Event) -> None:
        if event[0] == BOUNDARY or not (number := self.this_thread()):
            self._events.append(event)
            return
        there, back = (("threads", event[1], None, "switch", to) for to in (number, FIRST_THREAD))
        self._events.extend((there, event, back))  # No other thread can come between these.

    def this_thread(self) -> int | None:
        try:
            return self.thread.number
        except AttributeError:
            self.thread.number = None
            return self.identify_thread()

    @contextlib.contextmanager
    def as_thread(self, number: int | None) -> Iterator[None]:
        outer, self.thread.number = self.this_thread(), number
        try:
            yield
        finally:
            self.thread.number = outer

    def log_access(self, name: str, *touches: Touch | None, program: Program = None) -> None:
        if found := [each for each in touches if each]:
            self.log("access", program, self.label(name), found)

    def send(self) -> None:
        """Sends the events, or drops them if the judge has gone. The check's end then says why."""
        with self._sending:
            if self._is_sending or not self._events or not self.is_open:
                return
            self._is_sending = True  # A finalizer may log in the middle of this.
            try:
                self.link.send([self._events.popleft() for _ in range(len(self._events))])
            except BaseException as error:
                self.is_open = False
                if not isinstance(error, OSError):
                    raise
            finally:
                self._is_sending = False

    def close(self) -> None:
        self.is_open = False
        self._closed.set()
        self._sender.join()
        self.link.socket.close()

    def _run(self) -> None:
        while not self._closed.wait(_SEND_EVERY):
            self.catch_up()
            self.send()

    @property
    def is_strict(self) -> bool:
        options = self.heap.options
        return options is not None and options.collective

    def label(self, name: str, lasts: str = AT_ONCE) -> Label:
        return self.thread.operator or name, _C.find_site() or "an unknown line", lasts

    def place_of(self, address: int) -> tuple[Buffer, int] | None:
        return _C.races.find(self.heap, address, self.rank, True)

    def touch_of(self, kind: int, tensor: Tensor, elements: range | None = None) -> Touch | None:
        """Returns ``None`` unless the tensor has elements in some rank's symmetric CPU memory.
        ``elements`` selects a part of a contiguous tensor.
        """
        with compat.without_torch_function():
            if tensor.layout is not torch.strided or not (address := storage_address(tensor)):
                return None
            # A peer view has no allocator, so other tensors skip the longer search among peers.
            borrowed = not tensor.untyped_storage().resizable()
            found = _C.races.find(self.heap, address, self.rank, borrowed)
            if found is None or tensor.is_nested or not tensor.numel():
                return None
            buffer, size = found[0], tensor.itemsize
            start = found[1] + int(tensor.storage_offset()) * size
            if elements is None:
                return kind, buffer, [regions.strided(start, size, tensor.shape, tensor.stride())]
        return run_of(kind, buffer, start + elements.start * size, len(elements) * size)


def run_of(kind: int, buffer: Buffer, start: int, nbytes: int) -> Touch | None:
    return (kind, buffer, [(start, nbytes, ())]) if nbytes > 0 else None
