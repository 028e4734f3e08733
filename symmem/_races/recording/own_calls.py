"""What each of symmem's native calls touches and orders. They come through ``Context.call``.

Arguments have not been checked yet. Where one is bad, the call is simply made, to say so itself.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._api.handle import Handle
from ..._base import _C, compat
from ..._base.errors import SymmemError
from ..._runtime import streams
from ..._torch.bridge.kernels.one_sided import store_word
from ..events import ADDS, ATOMIC, POLLABLE, READ, RELEASES, WRITE
from . import atomics, nvshmem_operators
from .calls import LoggedCall, LoggedCollective
from .flows import DataFlow
from .recorder import Recorder, run_of
from .unseen import is_on_the_cpu

#: A function that makes the call, with the arguments that its model is also given.
_Run: TypeAlias = Callable[[], Any]
_PAD_WORD = 4


def _round_of(group: _C.Group) -> tuple[tuple[int, ...], int]:
    """Names a channel that stays in step even if some rank's call is refused before this."""
    return tuple(group.world_ranks), group.rounds


def _complete_puts(recorder: Recorder) -> None:
    """On a GPU, symmem's barriers, signals and atomics begin with a ``quiet``."""
    if recorder.has_transfers:
        recorder.log("quiet", None)


# Collectives.


def _collective(
    recorder: Recorder, run: _Run, call: str, group: _C.Group, arguments: Any, *_: object
) -> Any:
    spec, channel = _C.collectives.TABLE[call], _round_of(group)
    given = dict(zip(spec.parameters, arguments, strict=True))
    tensors = [given[name] for name in ("out", "tensor", "splits") if name in given]
    if not all(isinstance(each, Tensor) and is_on_the_cpu(each) for each in tensors):
        return run()
    if call == "barrier" and nvshmem_operators.is_emulated(recorder.thread.operator):
        return run()
    if "splits" in given:
        return _with_splits(recorder, run, spec, channel, *tensors)
    flow = DataFlow(spec, tensors[:1], tensors[1:], given.get("root", 0))
    with LoggedCollective(recorder, call, channel, channel[0], [flow]) as logged:
        run()
        logged.receives()


def _with_splits(recorder: Recorder, run: _Run, spec: Any, channel: Any, *tensors: Tensor) -> Any:
    """Only the rows that are sent are read, and only the call can say which rows arrive."""
    out, tensor, splits = tensors
    if splits.dtype != torch.int64 or not tensor.dim():
        return run()
    rows = min(sum(compat.TensorBase.tolist(splits.flatten())), len(tensor))
    sent = range(rows * (tensor.numel() // max(len(tensor), 1)))
    reads = [recorder.touch_of(READ, tensor, sent), recorder.touch_of(READ, splits)]
    flow = DataFlow(spec, [out])
    with LoggedCollective(recorder, spec.name, channel, channel[0], [flow], *reads) as logged:
        received = run()
        flow.rows = received.tolist()
        logged.receives()
    return received


def _unless_local(name: str, at: int) -> Callable[..., Any]:
    """Models a call that orders its group only if it takes a round, and is not on a GPU."""

    def model(recorder: Recorder, run: _Run, *arguments: Any) -> Any:
        channel = _round_of(arguments[at])
        result = run()
        heap = arguments[0] if isinstance(arguments[0], _C.Heap) else result
        on_the_cpu = heap is not None and heap.device == "cpu"
        if on_the_cpu and not recorder.is_strict and channel != _round_of(arguments[at]):
            with LoggedCall(recorder, name, channel, channel[0]) as call:
                call.follows(channel[0])
        return result

    return model


# Handles.


def _barrier(
    recorder: Recorder, run: _Run, handle: _C.Handle, channel: Any, _: object, *, pad: bool = True
) -> Any:
    if handle.device != "cpu" or not hasattr(channel, "__index__"):
        return run()
    buffers, number = _C.races.counterparts(handle), operator.index(channel)
    ranks, own = tuple(buffer[0] for buffer in buffers), buffers[handle.rank]
    first = own[3] + _PAD_WORD * number * len(ranks)
    mine, end = first + _PAD_WORD * handle.rank, first + _PAD_WORD * len(ranks)
    kind = ATOMIC | WRITE
    sent = [run_of(kind, each, mine, _PAD_WORD) for each in buffers if pad and each is not own]
    taken = [(first, mine - first), (mine + _PAD_WORD, end - mine - _PAD_WORD)] if pad else []
    if pad and streams.thread.stream is not None:
        # Two streams that share a channel may take each other's signals. The rank's own word,
        # which no peer uses, stands for the channel.
        recorder.log_access("barrier", run_of(WRITE, own, mine, _PAD_WORD))
    _complete_puts(recorder)
    with LoggedCall(recorder, "barrier", (ranks, buffers[0][1], number), ranks, sent) as call:
        run()
        call.follows(ranks, *(run_of(kind, own, *each) for each in taken))


def _pad_signal(
    recorder: Recorder, run: _Run, handle: _C.Handle, *arguments: Any, sending: bool
) -> Any:
    """Waits before it takes the ticket lock, which the peer needs in order to end the wait."""
    if handle.device != "cpu":
        return run()
    name = "put_signal" if sending else "wait_signal"
    _complete_puts(recorder)
    while True:
        word = _C.races.await_signal(handle, sending, *arguments)
        with atomics.logged(recorder, name, [[word]], _PAD_WORD, atomics.UPDATE):
            if atomics.bits_at(word, _PAD_WORD) == (not sending):
                return run()


# One-sided calls.


def _log_copy(
    recorder: Recorder, name: str, local: Tensor, hdl: Handle, peer: int, offset: int
) -> None:
    if hdl._native.device == "cpu":
        here, there = (WRITE, READ) if name == "get" else (READ, WRITE | POLLABLE)
        buffer = _C.races.counterparts(hdl._native)[peer]
        start = hdl.offset + operator.index(offset) * local.itemsize
        remote = run_of(there, buffer, start, local.nbytes)
        recorder.log_access(name, recorder.touch_of(here, local), remote)


def _get(recorder: Recorder, run: _Run, *arguments: Any) -> None:
    run()
    _log_copy(recorder, "get", *arguments)


def _put(recorder: Recorder, run: _Run, src: Any, hdl: Any, peer: Any, offset: Any) -> None:
    """What is put may be a flag for ``wait_until``."""
    logged: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    with contextlib.suppress(SymmemError, TypeError, AttributeError, IndexError):
        start, nbytes = hdl.offset + operator.index(offset) * src.itemsize, src.nbytes
        if hdl._native.device == "cpu" and 0 <= start < start + nbytes <= hdl._native.buffer_size:
            dest = hdl._native.buffers[peer] + start
            logged = atomics.putting(recorder, "put", dest, nbytes, RELEASES)
    with logged:
        run()
        _log_copy(recorder, "put", src, hdl, peer, offset)


def _updating(
    recorder: Recorder, name: str, effect: int, word: Any, peer: Any, where: object
) -> contextlib.AbstractContextManager[None]:
    try:
        address = _C.races.word_address(word, peer, where)
    except (SymmemError, TypeError):
        address = 0
    if not address:
        return contextlib.nullcontext()
    _complete_puts(recorder)
    return atomics.logged(recorder, name, [[address]], word.itemsize, effect)


def _effect_of(op: object) -> int:
    return atomics.SIGNAL_ADD if str(op).strip().lower() == "add" else atomics.SIGNAL_SET


def _signal(
    recorder: Recorder, run: _Run, flag: Any, value: Any, peer: Any, op: Any, group: Any
) -> None:
    with _updating(recorder, "signal", _effect_of(op), flag, peer, group):
        run()


def _put_with_signal(
    recorder: Recorder, run: _Run, src: Any, hdl: Any, peer: Any, flag: Any, *rest: Any
) -> Any:
    if not isinstance(hdl, Handle):
        return run()
    _, offset, op = rest
    with _updating(recorder, "put_with_signal", _effect_of(op), flag, peer, hdl._native):
        run()
        _log_copy(recorder, "put_with_signal", src, hdl, peer, offset)


def _wait_until(
    recorder: Recorder, run: _Run, flag: Tensor, cmp: str, value: int, _: object
) -> None:
    run()
    if is_on_the_cpu(flag):
        condition = cmp.strip(), operator.index(value), flag.dtype.is_signed
        atomics.log_wait(recorder, "wait_until", flag.data_ptr(), flag.itemsize, condition)


def _atomic(name: str, effect: int = 0) -> Callable[..., Any]:
    def model(recorder: Recorder, run: _Run, word: Any, *rest: Any) -> Any:
        with _updating(recorder, name, atomics.UPDATE | effect, word, *rest[-2:]):
            return run()

    return model


# The signal words of torch's own ops.


def _set_word(
    recorder: Recorder, run: _Run, handle: _C.Handle, offset: int, _: int, receiver: int
) -> None:
    word = handle.buffers[receiver] + offset
    _complete_puts(recorder)
    with atomics.logged(recorder, "signal", [[word]], 8, atomics.SIGNAL_SET):
        run()


def _await_word(
    recorder: Recorder, run: _Run, handle: _C.Handle, offset: int, value: int, _: int
) -> None:
    run()
    atomics.log_wait(recorder, "wait", handle.buffers[handle.rank] + offset, 8, ("==", value, True))


def _store_word(recorder: Recorder, run: _Run, word: Tensor, _: int) -> None:
    store = atomics.logged(recorder, "store", [[word.data_ptr()]], 4, atomics.SIGNAL_SET)
    with store, compat.without_torch_dispatch():
        run()


#: A function's model logs it. It takes the recorder, a ``_Run``, and the call's arguments.
MODELS: list[tuple[object, Callable[..., Any]]] = [
    (_C.collectives.run, _collective),
    (_C.rendezvous, _unless_local("rendezvous", 2)),
    (_C.Heap.collect, _unless_local("collect", 1)),
    (_C.one_sided.barrier, _barrier),
    (_C.one_sided.put_signal, functools.partial(_pad_signal, sending=True)),
    (_C.one_sided.wait_signal, functools.partial(_pad_signal, sending=False)),
    (_C.one_sided.put, _put),
    (_C.one_sided.get, _get),
    (_C.one_sided.signal, _signal),
    (_C.one_sided.put_with_signal, _put_with_signal),
    (_C.one_sided.wait_until, _wait_until),
    (_C.one_sided.atomic_fetch_add, _atomic("atomic_fetch_add", ADDS)),
    (_C.one_sided.atomic_swap, _atomic("atomic_swap")),
    (_C.one_sided.atomic_compare_swap, _atomic("atomic_compare_swap")),
    (_C.bridge.barrier_without_pad, functools.partial(_barrier, pad=False)),
    (_C.bridge.set_word, _set_word),
    (_C.bridge.await_word, _await_word),
    (store_word, _store_word),
]
