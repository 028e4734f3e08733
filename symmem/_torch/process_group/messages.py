"""Sends and receives: over shared memory on one host, and over Gloo on several."""

import abc
import itertools
import threading
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C, compat
from ..._base.errors import InvalidArgumentError, PeerTimeoutError, SymmemError
from . import threads
from .gloo import FOREVER, Gloo, as_bytes
from .transport import unusable
from .work import Work


@dataclass(slots=True)
class _Message:
    work: Work
    #: The memory that travels.
    buffer: Tensor
    #: The tensor that a receive is for, if that is not contiguous.
    target: Tensor | None


class Messages(abc.ABC):
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._requests = itertools.count(1)
        self._pending: dict[int, _Message] = {}

    def post(self, sending: bool, tensor: Tensor, peer: int | None, tag: int, limit: float) -> Work:
        """``limit`` is how long a wait may last before the message is given up."""
        if problem := unusable(tensor):
            raise InvalidArgumentError(problem)
        if peer is not None and not 0 <= peer < self._size:
            raise InvalidArgumentError(
                f"the peer is {peer}, but the ranks are 0 to {self._size - 1}"
            )
        if not 0 <= tag < 2**31:
            raise InvalidArgumentError(f"tag is {tag}; expected 0 to {2**31 - 1}")
        request = next(self._requests)
        whom = "any rank" if peer is None else f"rank {peer}"
        verb, way = ("send", "to") if sending else ("recv", "from")
        name = f"{verb}({tensor.nbytes} bytes, {way} {whom}, tag {tag})"
        work = Work(name, () if sending else (tensor,), partial(self._help, request, limit))
        plain = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
        # An alias, so that the memory stays whatever becomes of the tensor object.
        buffer = tensor.detach() if plain else _copy_of(tensor)
        self._pending[request] = _Message(work, buffer, None if plain or sending else tensor)
        try:
            self._start(request, sending, buffer, peer, tag)
        except (SymmemError, TypeError):
            del self._pending[request]
            raise
        return work

    def _help(self, request: int, limit: float, work: Work, timeout: float | None) -> None:
        try:
            if self._wait(request, timeout or limit):
                return
        except BaseException:
            self._withdraw(request, PeerTimeoutError("a wait for a message was interrupted"))
            raise
        if timeout:
            raise work.late(timeout)
        self._withdraw(request, PeerTimeoutError(f"the peer did not answer within {limit:g} s"))

    def _finish(self, request: int, peer: int, error: Exception | None) -> None:
        message = self._pending.pop(request)
        work = message.work
        if error:
            error = type(error)(f"{work.name} failed on rank {self._rank}: {error}")
        elif message.target is not None:
            try:
                with torch.inference_mode():
                    message.target.copy_(message.buffer)
            except RuntimeError as refusal:  # Its elements overlap.
                error = InvalidArgumentError(f"{work.name} cannot write to its tensor: {refusal}")
        del message
        work.finish(error, peer)

    @abc.abstractmethod
    def _start(
        self, request: int, sending: bool, buffer: Tensor, peer: int | None, tag: int
    ) -> None:
        """Sees to it that ``_finish`` is called."""

    @abc.abstractmethod
    def _wait(self, request: int, timeout: float) -> bool:
        """Says whether the message ended in time."""

    @abc.abstractmethod
    def _withdraw(self, request: int, why: SymmemError) -> None: ...

    @abc.abstractmethod
    def close(self, why: SymmemError) -> None:
        """Fails what is pending."""


class SharedMessages(Messages):
    def __init__(self, rank: int, size: int, engine: _C.p2p.Engine) -> None:
        super().__init__(rank, size)
        self._engine = engine
        self._serving = False
        self._served = threading.Event()

    def _start(
        self, request: int, sending: bool, buffer: Tensor, peer: int | None, tag: int
    ) -> None:
        if sending and peer is not None:
            self._engine.send(request, peer, tag, buffer.data_ptr(), buffer.nbytes)
        else:
            self._engine.receive(request, peer, tag, buffer.data_ptr(), buffer.nbytes)
        self._collect()
        if not self._serving and self._pending:
            self._serving = True
            threads.start(self._serve)

    def _serve(self) -> None:
        while self._engine.serve():
            self._collect()
        self._served.set()

    def _collect(self) -> None:
        for outcome in self._engine.take_completions():
            self._finish(*outcome)

    def _wait(self, request: int, timeout: float) -> bool:
        ended = self._engine.wait(request, timeout)
        self._collect()
        return ended

    def _withdraw(self, request: int, why: SymmemError) -> None:
        self._engine.withdraw(request, why)
        self._collect()

    def close(self, why: SymmemError) -> None:
        self._engine.close(why)
        self._collect()
        if self._serving:
            self._served.wait(1)  # The file stays mapped until that thread has let go.


class GlooMessages(Messages):
    """Only a blocking wait finds out that Gloo has finished a message, so each has a thread."""

    def __init__(self, gloo: Gloo) -> None:
        super().__init__(gloo.rank, gloo.size)
        self._gloo = gloo
        self._ended: dict[int, threading.Event] = {}

    def _start(
        self, request: int, sending: bool, buffer: Tensor, peer: int | None, tag: int
    ) -> None:
        if peer == self._rank:
            raise InvalidArgumentError("a rank cannot be its own peer in a group on several hosts")

        def start(backend: dist.ProcessGroup) -> dist.Work:
            if peer is None:
                return backend.recv_anysource([as_bytes(buffer)], tag)
            return (backend.send if sending else backend.recv)([as_bytes(buffer)], peer, tag)

        posted = [self._gloo.post(start)]
        self._ended[request] = threading.Event()
        threads.start(partial(self._watch, request, posted, peer))

    def _watch(self, request: int, posted: list[dist.Work], peer: int | None) -> None:
        source, error = -1, None
        try:
            posted[0].wait(FOREVER)
            source = compat.source_rank(posted[0]) if peer is None else peer
        except RuntimeError as raised:
            error = self._gloo.failure(raised)
        posted.clear()  # Gloo's Work holds the tensor.
        self._finish(request, source, error)
        self._ended.pop(request).set()

    def _wait(self, request: int, timeout: float) -> bool:
        ended = self._ended.get(request)
        return ended is None or ended.wait(min(timeout, threading.TIMEOUT_MAX))

    def _withdraw(self, request: int, why: SymmemError) -> None:
        self._gloo.close(why, sever=True)

    def close(self, why: SymmemError) -> None:
        self._gloo.close(why, sever=bool(self._pending))


@torch.inference_mode()
def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)
