"""The Work objects that the backend returns. One that has finished keeps no tensor alive."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..._base import compat
from ..._base.errors import PeerTimeoutError, SymmemError
from . import threads

#: A call's output tensors, as its future gives them.
Results = Sequence[Tensor]

#: What ``wait`` does before it sleeps, given the Work and the user's timeout, if there is one.
Helper = Callable[["Work", float | None], None]


class Work(dist.Work):
    def __init__(self, name: str, results: Results, helper: Helper | None) -> None:
        super().__init__()
        self.name = name
        #: Whether ``finish`` was called. Its futures' callbacks may still be running.
        self.finished = False
        self._helper = helper
        self._results = results
        self._remembered: list[_Remembered] = []
        self._error: Exception | None = None
        self._source = -1
        self._futures: list[Future[Results]] = []
        self._waited_for = False
        self._announcer: int | None = None
        self._announced = False
        self._guard = threading.RLock()  # Makes finishing atomic for get_future.
        self._latch = threading.Lock()  # Held until the futures have been resolved.
        self._latch.acquire()

    def finish(self, error: Exception | None = None, source: int = -1) -> None:
        """Called once, when nothing else in the backend holds the call's tensors any more."""
        with self._guard:
            # A copy has no traceback, whose frames would hold the tensors.
            self._error = error and copy.copy(error)
            self._source = source
            rescue = not (self._waited_for or self._futures)
            if error is None:
                self._remembered = [_Remembered(tensor, rescue) for tensor in self._results]
            if error or not self._futures:
                self._results = ()
            self._helper = None
            self.finished = True
        if self._futures:
            threads.start(self._announce)  # Their callbacks may wait for later collectives.
        else:
            self._announce()

    def _announce(self) -> None:
        self._announcer = threading.get_ident()
        try:
            while self._futures:
                self._resolve(self._futures.pop(0), self._results)
        finally:
            self._results = ()
            self._announced = True
            self._announcer = None
            self._latch.release()

    def _resolve(self, future: Future[Results], results: Results) -> None:
        if self._error:
            compat.set_unwrap_function(future, _Failure.throw)
            future.set_result(_Failure(self._error))  # type: ignore[arg-type]
        else:
            future.set_result(list(results))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If ``timeout`` passes, the call goes on, and can be waited for again."""
        self._waited_for = True
        if not self._announced and self._announcer != threading.get_ident():
            seconds = timeout.total_seconds() if timeout and timeout.days >= 0 else None
            if helper := self._helper:
                helper(self, seconds)
            if not self._latch.acquire(timeout=min(seconds or -1, threading.TIMEOUT_MAX)):
                raise self.late(seconds or 0)
            self._latch.release()
        for remembered in self._remembered:
            remembered.stop_rescuing()
        if self._error:
            raise copy.copy(self._error)
        return True

    def late(self, seconds: float) -> PeerTimeoutError:
        return PeerTimeoutError(f"{self.name} did not finish within {seconds:g} s")

    def get_future(self) -> Future[Results]:
        future: Future[Results] = Future()
        with self._guard:
            if not self.finished:
                self._futures.append(future)
                return future
        self._resolve(future, () if self._error else self._recall())
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._recall()

    def _recall(self) -> list[Tensor]:
        return [remembered.recall() for remembered in self._remembered]

    def is_completed(self) -> bool:
        return self.finished

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error and copy.copy(self._error)

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank


class _Done(Work):
    """What every synchronous collective returns, since torch only calls its ``wait``."""

    def __init__(self) -> None:
        super().__init__("a synchronous call", (), None)
        self.finish()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class _Failure:
    """The value of a future whose call failed.

    C++ takes even ``set_exception``'s value for a success, and pickles it to find its tensors. DDP
    crashes if there are none, so pickling this raises the error too.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def throw(self) -> NoReturn:
        raise copy.copy(self._error)

    def __reduce__(self) -> NoReturn:
        self.throw()


class _Remembered:
    """A result that ``get_future`` can give for as long as something else keeps its memory.

    In ``all_reduce(x.clone(), async_op=True).get_future()`` nothing does, and the call may finish
    first. So until somebody has waited, a result that is about to be freed leaves a copy here.
    """

    def __init__(self, tensor: Tensor, rescue: bool) -> None:
        self._view: _WeakView | None = _WeakView(tensor) if not tensor.is_sparse else None
        self._copies: list[Tensor] = []
        on_death = None
        if rescue and self._view:
            on_death = functools.partial(_rescue, self._view, self._copies)
        self._tensor = weakref.ref(tensor, on_death)

    def stop_rescuing(self) -> None:
        if (tensor := self._tensor()) is not None:
            self._tensor = weakref.ref(tensor)

    def recall(self) -> Tensor:
        for found in (self._tensor(), *self._copies, self._view() if self._view else None):
            if found is not None:
                return found
        raise SymmemError(
            "the result has been freed, since a finished Work keeps no tensor alive; "
            "keep the tensor, or call get_future() before wait()"
        )


class _WeakView:
    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self._nbytes = storage.nbytes()
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def __call__(self) -> Tensor | None:
        storage = self.storage()
        if storage is None or storage.nbytes() < self._nbytes:  # FSDP frees by resizing.
            return None
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


def _rescue(view: _WeakView, copies: list[Tensor], _: object) -> None:
    """A weakref callback: copies a result whose tensor is being destroyed, while it still can."""
    storage = view.storage()
    # The two users are the dying tensor and the storage object.
    dying = storage is not None and compat.storage_use_count(storage) <= 2
    if dying and (tensor := view()) is not None:
        copies.append(tensor.clone())


DONE = _Done()
