"""The methods that torch calls on a backend, under the names of every supported version.

Each takes torch's options last, whose types differ but whose fields are alike.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from ..._base.errors import InvalidArgumentError
from ..._runtime.context import context
from . import collectives
from .communicator import Communicator, registered
from .work import Work

T = TypeVar("T")

NAME = "symmem"

#: The name of each reduction, by the number of its ``RedOpType``.
_OPS = {
    kind.value: {"PRODUCT": "prod"}.get(name, name.lower())
    for name, kind in dist.ReduceOp.RedOpType.__members__.items()
}


class BackendMethods:
    _communicator: Communicator

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        # The call that matters most, so its usual case enters no helper.
        tensor = tensors[0] if len(tensors) == 1 and type(tensors[0]) is Tensor else _one(tensors)
        op = _OPS[opts.reduceOp.op.value]
        return self._communicator.start(opts, (tensor,), collectives.all_reduce, tensor, op)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        tensors = _each(tensors)
        return self._communicator.start(
            opts, tensors, collectives.coalesced, collectives.all_reduce, [tensors], [_op(opts)]
        )

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor = _one(tensors)
        return self._communicator.start(
            opts, [tensor], collectives.reduce, tensor, _op(opts), opts.rootRank
        )

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor = _one(tensors)
        return self._communicator.start(
            opts, [tensor], collectives.broadcast, tensor, opts.rootRank
        )

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        outs = _each(_only(outputs))
        return self._communicator.start(opts, outs, collectives.all_gather, outs, _one(inputs))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """``outputs`` has a list for each rank, with a tensor for each input."""
        by_rank = [_each(outs) for outs in outputs]
        count = max(map(len, by_rank), default=0)
        by_input = [[outs[at] for outs in by_rank if at < len(outs)] for at in range(count)]
        results = [out for outs in by_rank for out in outs]
        return self._communicator.start(
            opts,
            results,
            collectives.coalesced,
            collectives.all_gather,
            [by_input, _each(inputs)],
            [],
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        out = _plain(output)
        return self._communicator.start(
            opts, [out], collectives.all_gather_single, out, _plain(input)
        )

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        outs = _each(outputs)
        return self._communicator.start(
            opts,
            outs,
            collectives.coalesced,
            collectives.all_gather_single,
            [outs, _each(inputs)],
            [],
        )

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        outs = _each(_only(outputs)) if outputs else []
        return self._communicator.start(
            opts, outs, collectives.gather, outs, _one(inputs), opts.rootRank
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        out = _plain(output)
        return self._communicator.start(
            opts, [out], collectives.gather_single, out, _plain(input), opts.rootRank
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        out, tensors = _one(outputs), _each(_only(inputs)) if inputs else []
        return self._communicator.start(
            opts, [out], collectives.scatter, out, tensors, opts.rootRank
        )

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        out, tensors = _one(outputs), _each(_only(inputs))
        return self._communicator.start(
            opts, [out], collectives.reduce_scatter, out, tensors, _op(opts)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        out = _plain(output)
        return self._communicator.start(
            opts, [out], collectives.reduce_scatter_single, out, _plain(input), _op(opts)
        )

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        lists = [_each(outputs), _each(inputs)]
        return self._communicator.start(
            opts,
            lists[0],
            collectives.coalesced,
            collectives.reduce_scatter_single,
            lists,
            [_op(opts)],
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        outs = _each(outputs)
        return self._communicator.start(opts, outs, collectives.all_to_all, outs, _each(inputs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> Work:
        out = _plain(output)
        splits = [[int(rows) for rows in each] for each in (output_splits, input_splits)]
        return self._communicator.start(
            opts, [out], collectives.all_to_all_single, out, _plain(input), *splits
        )

    def barrier(self, opts: Any) -> Work:
        return self._communicator.start(opts, [], collectives.barrier)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._post(True, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._post(False, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._post(False, tensors, None, tag)

    def _post(self, sending: bool, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        communicator, tensor = self._communicator, _one(tensors)
        work = communicator.connection().messages.post(
            sending, tensor, peer, tag, communicator.timeout
        )
        if context.observers:
            context.note_use(tensor)
        return registered(work, [tensor])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it misses. C++ passes options for ``timeout``."""
        options = dist.BarrierOptions()
        options.asyncOp = False
        if timeout is not None:
            options.timeout = getattr(timeout, "timeout", timeout)
        self._communicator.start(options, [], collectives.barrier)

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta():
            raise InvalidArgumentError(f"timeout is {timeout}, but it must be positive")
        self._communicator.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._communicator.shutdown()

    def abort(self) -> None:
        self._communicator.abort()

    def _wait_for_pending_works(self) -> None:
        self._communicator.flush()

    def getBackendName(self) -> str:
        return NAME

    # Their names before torch 2.13, and in torch 2.14's deprecated forms.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single


def _op(options: Any) -> str:
    return _OPS[options.reduceOp.op.value]


def _plain(tensor: Tensor) -> Tensor:
    """A functional collective's result is a wrapper, which torch's dispatcher would have opened."""
    if type(tensor) is Tensor:
        return tensor
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if wait := getattr(tensor, "trigger_wait", None):
        return _plain(wait())
    if tensor.is_cpu and hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass a plain tensor")
    return tensor


def _each(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_plain(tensor) for tensor in tensors]


def _one(tensors: Sequence[Tensor]) -> Tensor:
    return _plain(_only(tensors))


def _only(listed: Sequence[T]) -> T:
    if len(listed) != 1:
        raise InvalidArgumentError(f"a call takes one tensor for each rank, not {len(listed)}")
    return listed[0]
