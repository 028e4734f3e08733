"""The methods that torch calls on a backend, under the names of every supported version.

Each takes torch's options last, whose types differ but whose fields are alike.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...._base import _C, compat
from ...._base.errors import BackendUnavailableError, InvalidArgumentError
from ...._runtime.context import context
from ..communicator import NAME, Communicator
from .work import Work

_Kind = _C.engine.Kind
_Tensors = Sequence[Tensor]

#: The name of each reduction, by the number of its ``RedOpType``.
_OPS = {
    kind.value: {"PRODUCT": "prod"}.get(name, name.lower())
    for name, kind in dist.ReduceOp.RedOpType.__members__.items()
}


class BackendMethods:
    _communicator: Communicator

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return device.type == "cpu" and self._communicator.can_allocate(-1)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._communicator.buffers.allocate(size, dtype, device)

    def allreduce(self, tensors: _Tensors, opts: Any) -> Work:
        if len(tensors) == 1 and (tensor := _plain(tensors[0])).is_sparse:
            _refuse_tracing()
            summing, timeout = _OPS[opts.reduceOp.op.value] == "sum", opts.timeout.total_seconds()
            work = Work(self._communicator.all_reduce_sparse(tensor, summing, timeout), [tensor])
            if not opts.asyncOp:
                work.wait()
            return work
        return self._start(_Kind.ALL_REDUCE, [tensors], [()], opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.ALL_REDUCE, _singly(tensors), [()] * len(tensors), opts)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.REDUCE, [tensors], [()], opts)

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.BROADCAST, [tensors], [()], opts)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.ALL_GATHER_LIST, outputs, [inputs], opts)

    def allgather_coalesced(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        """``outputs`` has a list for each rank, with a tensor for each input."""
        count = max(map(len, outputs), default=0)
        by_input = [[outs[at] for outs in outputs if at < len(outs)] for at in range(count)]
        results = [_plain(out) for outs in outputs for out in outs]
        return self._start(_Kind.ALL_GATHER_LIST, by_input, _singly(inputs), opts, results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._start(_Kind.ALL_GATHER, [[output]], [[input]], opts)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.ALL_GATHER, _singly(outputs), _singly(inputs), opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.GATHER_LIST, outputs or [()], [inputs], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        outputs = [output] if opts.rootRank == self._communicator.rank else []
        return self._start(_Kind.GATHER, [outputs], [[input]], opts)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        return self._start(_Kind.SCATTER_LIST, [outputs], inputs or [()], opts)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        return self._start(_Kind.REDUCE_SCATTER_LIST, [outputs], inputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._start(_Kind.REDUCE_SCATTER, [[output]], [[input]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work:
        return self._start(_Kind.REDUCE_SCATTER, _singly(outputs), _singly(inputs), opts)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        return self._start(_Kind.ALL_TO_ALL_LIST, [outputs], [inputs], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> Work:
        return self._start(
            _Kind.ALL_TO_ALL_ROWS,
            [[output]],
            [[input]],
            opts,
            output_splits=[int(rows) for rows in output_splits],
            input_splits=[int(rows) for rows in input_splits],
        )

    def barrier(self, opts: Any) -> Work:
        return self._start(_Kind.BARRIER, [()], [()], opts)

    def send(self, tensors: _Tensors, dstRank: int, tag: int) -> Work:
        return self._post(True, tensors, dstRank, tag)

    def recv(self, tensors: _Tensors, srcRank: int, tag: int) -> Work:
        return self._post(False, tensors, srcRank, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        return self._post(False, tensors, None, tag)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it misses. C++ passes options for ``timeout``."""
        options = dist.BarrierOptions()
        options.asyncOp = False
        if timeout is not None:
            options.timeout = getattr(timeout, "timeout", timeout)
        self._start(_Kind.BARRIER, [()], [()], options)

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(timeout.total_seconds())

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

    def _start(
        self,
        kind: _Kind,
        outputs: Sequence[_Tensors],
        inputs: Sequence[_Tensors],
        options: Any,
        results: _Tensors | None = None,
        **terms: Any,
    ) -> Work:
        """``outputs`` and ``inputs`` have a list for each operation."""
        _refuse_tracing()
        outputs, inputs = ([[*map(_plain, each)] for each in side] for side in (outputs, inputs))
        return context.call(start, self, kind, outputs, inputs, options, results, terms)

    def _post(self, sending: bool, tensors: _Tensors, peer: int | None, tag: int) -> Work:
        _refuse_tracing()
        if len(tensors) != 1:
            raise InvalidArgumentError(f"a message is one tensor, not {len(tensors)}")
        return context.call(post, self, sending, _plain(tensors[0]), peer, tag)


def start(
    backend: BackendMethods,
    kind: _Kind,
    outputs: Sequence[_Tensors],
    inputs: Sequence[_Tensors],
    options: Any,
    results: _Tensors | None,
    terms: dict[str, Any],
) -> Work:
    if len(outputs) != len(inputs):
        terms["problem"] = f"there are {len(outputs)} outputs for {len(inputs)} inputs"
    elif reduction := getattr(options, "reduceOp", None):
        terms |= _reduction(reduction, [out for outs in outputs for out in outs])
    native = backend._communicator.native
    timeout = max(options.timeout.total_seconds(), 0) or native.timeout
    root = getattr(options, "rootRank", 0)
    started = native.start(kind, outputs, inputs, options.asyncOp, timeout, root=root, **terms)
    if context.observers:
        context.note_use(*(tensor for each in (*outputs, *inputs) for tensor in each))
    return _registered(started, results or [out for outs in outputs for out in outs])


def post(
    backend: BackendMethods, sending: bool, tensor: Tensor, peer: int | None, tag: int
) -> Work:
    started = backend._communicator.native.post(tensor, sending, peer, tag)
    if context.observers:
        context.note_use(tensor)
    return _registered(started, [tensor], written=not sending)


def _reduction(reduction: dist.ReduceOp, outputs: _Tensors) -> dict[str, object]:
    if (op := _OPS[reduction.op.value]) != "premul_sum":  # type: ignore[attr-defined]
        return {"op": op}
    factor = reduction.__getstate__()[1]  # type: ignore[index]
    dtypes = {out.dtype for out in outputs}
    if factor is None or len(dtypes) != 1:
        return {"problem": "PREMUL_SUM takes a factor, and tensors of one dtype"}
    element = torch.tensor([float(factor)], dtype=torch.float64, device="cpu").to(dtypes.pop())
    return {"factor": bytes(element.view(torch.uint8).tolist())}


def _registered(started: _C.engine.Work | None, tensors: _Tensors, *, written: bool = True) -> Work:
    """Lets ``wait_tensor`` find a call, where torch's own process group would."""
    work = Work(started, tensors if written else ())
    if started and compat.works_are_registered():
        for tensor in tensors:
            compat.register_work(tensor, work)
    return work


def _refuse_tracing() -> None:
    if compat.count_dispatch_modes() and compat.is_making_graph():
        raise BackendUnavailableError(
            f"a traced graph would lack this call, since the {NAME} backend is running through its "
            "Python adapter; run `symmem build-bridge`, or use the functional collectives"
        )


def _singly(tensors: _Tensors) -> list[_Tensors]:
    return [[tensor] for tensor in tensors]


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
