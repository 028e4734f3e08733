"""Completes the future of a request."""

import copy
import os
import threading
from typing import NoReturn

from torch import Tensor
from torch.futures import Future

from ...._base import _C, compat
from .result import Result

_this_thread = threading.local()


class Progress:
    """How far a Promise has got, for ``Work.wait``. It holds nothing else."""

    def __init__(self) -> None:
        self.taken = threading.Event()
        self.kept = threading.Event()
        self._process = os.getpid()

    def wait(self, seconds: float | None) -> bool:
        """Until the callbacks have run; inside a callback, until the results have been taken."""
        stage = self.taken if getattr(_this_thread, "in_callback", False) else self.kept
        return self._process != os.getpid() or stage.wait(seconds)


class Promise:
    def __init__(
        self,
        request: _C.engine.Work,
        results: list[Result],
        found: list[Tensor | None],
        future: Future[list[Tensor]],
    ) -> None:
        self.progress = Progress()
        self._owed = [(request, results, found, future)]

    def keep(self) -> None:
        """Once the request has ended: completes the future, and runs its callbacks."""
        outer, _this_thread.in_callback = getattr(_this_thread, "in_callback", False), True
        try:
            self._complete(*self._owed.pop())
        finally:
            _this_thread.in_callback = outer
            self.progress.taken.set()
            self.progress.kept.set()

    def _complete(
        self,
        request: _C.engine.Work,
        results: list[Result],
        found: list[Tensor | None],
        future: Future[list[Tensor]],
    ) -> None:
        error, value = request.error(), []
        try:
            for result, tensor in zip([] if error else results, found, strict=False):
                value.append(result.recall(request) if tensor is None else tensor)
        except RuntimeError as raised:
            error = copy.copy(raised)
        self.progress.taken.set()
        if error:
            compat.set_unwrap_function(future, _Failure.throw)
            future.set_result(_Failure(error))  # type: ignore[arg-type]
        else:
            future.set_result(value)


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
