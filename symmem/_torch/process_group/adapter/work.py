"""The adapter's Work. It keeps the rules of csrc/torch/backend/work.hpp."""

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ...._base import _C
from ...._base.errors import PeerTimeoutError
from .promise import Progress, Promise
from .result import Result


class Work(dist.Work):
    """Until ``wait`` returns it holds the ordinary outputs, and its request pins the others.

    Without a request, it stands for a call that has succeeded.
    """

    def __init__(self, request: _C.engine.Work | None, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._request = request
        # Those of a call that was refused may have no memory.
        self._results = [Result(tensor) for tensor in outputs if tensor.is_cpu]
        self._held = [
            tensor
            for tensor, result in zip(outputs, self._results, strict=False)
            if not result.symmetric
        ]
        self._promises: list[Progress] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If ``timeout`` passes, the call goes on, and can be waited for again."""
        if request := self._request:
            seconds = timeout.total_seconds() if timeout and timeout.days >= 0 else None
            request.wait(seconds)
            for promise in self._promises:
                if not promise.wait(seconds and min(seconds, threading.TIMEOUT_MAX)):
                    raise PeerTimeoutError(
                        "the callbacks of the call's future outlasted the timeout"
                    )
            request.release()
        self._held = []
        # No variable may hold the error, whose traceback holds this frame.
        if not self.is_success():
            raise self.exception()  # type: ignore[misc]
        return True

    def result(self) -> list[Tensor]:
        if request := self._request:
            request.wait(None)
        found = [each.recall(request) for each in self._results if self.is_success()]
        self.wait()
        return found

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        if not (request := self._request):
            future.set_result([each.recall(None) for each in self._results])
            return future
        done = request.ended and not request.error()
        found = [each.recall(request) if done else each.find() for each in self._results]
        promise = Promise(request, self._results, found, future)
        if request.on_end(promise.keep):
            self._promises.append(promise.progress)
        else:
            promise.keep()
        return future

    def is_completed(self) -> bool:
        return not self._request or self._request.ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._request.error() if self._request else None

    def source_rank(self) -> int:
        return self._request.source if self._request else -1

    _source_rank = source_rank
