"""The ops that one rank makes alone. As in NVSHMEM, a ``peer`` is a rank of the world."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .... import ops
from ...._api.handle import Handle, rendezvous
from ...._api.one_sided import note_got
from ...._api.tensors import locate
from ...._base import _C, compat
from ...._base.errors import InvalidArgumentError
from ...._runtime.context import context
from .op_call import OpCall

_PAD_ALIGNMENT = 256

#: The warnings module notes here which warnings it has shown.
_warned: dict[Any, Any] = {}


def _warn_if_offset(op: str, tensor: Tensor) -> None:
    if tensor.storage_offset():
        file, _, line = (_C.find_site() or "symmem:0").rpartition(":")
        warnings.warn_explicit(
            f"{op} was given a view that starts inside its storage. symmem uses the same view on "
            "the peer, but torch's GPU kernel uses the start of the peer's storage.",
            RuntimeWarning,
            file,
            int(line),
            registry=_warned,
        )


def _allocation_of(op: str, tensor: Tensor) -> _C.Snapshot:
    allocation = locate(tensor)
    if allocation is None:
        raise InvalidArgumentError(f"{op}: tensor must be allocated with symm_mem.empty()")
    if not tensor.is_contiguous():
        raise InvalidArgumentError(f"{op}: tensor must be contiguous")
    return allocation


def get_remote_tensors(x: Tensor, group_name: str) -> list[Tensor]:
    _warn_if_offset("get_remote_tensors", x)
    (handle,) = OpCall("get_remote_tensors", group_name).join(x=x)
    whole = [handle.buffer_size // x.itemsize]
    return [
        handle.get_buffer(rank, whole, x.dtype).as_strided(
            x.shape, x.stride(), handle.offset // x.itemsize
        )
        for rank in range(handle.world_size)
    ]


def nvshmem_put(tensor: Tensor, peer: int) -> None:
    _allocation_of("nvshmem_put", tensor)
    _warn_if_offset("nvshmem_put", tensor)
    ops.put(tensor, rendezvous(tensor), peer)


def nvshmem_get(tensor: Tensor, peer: int) -> None:
    _allocation_of("nvshmem_get", tensor)
    _warn_if_offset("nvshmem_get", tensor)
    ops.get(tensor, rendezvous(tensor), peer)


def get(usual: Callable[..., None], dst: Tensor, hdl: Any, peer: int, offset: int = 0) -> None:
    """Wraps ``symm_mem.get``, which checks the arguments but can only copy for torch's backends."""
    try:
        return usual(dst, hdl, peer, offset)
    except ValueError as error:
        if not (dst.is_cpu and "unsupported backend" in str(error)):
            raise
    _C.bridge.check_bounds(dst, "dst")
    source = hdl.get_buffer(peer, dst.shape, dst.dtype, hdl.offset // dst.itemsize + offset)
    overlapping = abs(dst.data_ptr() - source.data_ptr()) < dst.nbytes
    dst.detach().copy_(source.clone() if overlapping else source)
    note_got(dst)


def _route(op: str, allocation: _C.Snapshot, peer: int) -> tuple[_C.Handle, int]:
    """Finds a handle that reaches ``peer``. Signal ops name no group, so any rendezvous serves."""
    context.groups.forget_destroyed()
    route = _C.bridge.route(allocation.address, peer)
    if route is None:
        raise InvalidArgumentError(
            f"{op}: peer is {peer}, but the tensor allocated at {allocation.site} has had no "
            "rendezvous in a live group that includes that rank of the world"
        )
    return route


def _signal_word(op: str, sigpad: Tensor, peer: int) -> tuple[_C.Handle, int, int]:
    """Returns the handle, the word's offset in its allocation, and the peer's rank in its group."""
    address = sigpad.data_ptr()
    # Only data can be located. A pad starts at the first aligned address after its data.
    longest_pad = max(compat.SymmetricMemory.signal_pad_size, _C.signal_pad_size())
    aligned = address - address % _PAD_ALIGNMENT
    probes = range(aligned, max(aligned - longest_pad - 2 * _PAD_ALIGNMENT, 0), -_PAD_ALIGNMENT)
    allocation = next(filter(None, map(_C.locate, probes)), None)
    if allocation is None:
        raise InvalidArgumentError(f"{op}: sigpad must be this rank's signal pad, or symmetric")
    handle, rank = _route(op, allocation, peer)
    _C.bridge.check_word(handle, address - allocation.address)
    return handle, address - allocation.address, rank


def nvshmem_put_with_signal(tensor: Tensor, sigpad: Tensor, signal: int, peer: int) -> None:
    op = "nvshmem_put_with_signal"
    allocation = _allocation_of(op, tensor)
    data, receiver = _route(op, allocation, peer)
    pad, offset, signalled = _signal_word(op, sigpad, peer)
    if tensor.numel():
        start = (tensor.data_ptr() - allocation.address) // tensor.itemsize
        ops.put(tensor, Handle(data), receiver, start)
    context.call(_C.bridge.set_word, pad, offset, signal, signalled)


def nvshmem_wait_for_signal(sigpad: Tensor, signal: int, peer: int) -> None:
    pad, offset, sender = _signal_word("nvshmem_wait_for_signal", sigpad, peer)
    context.call(_C.bridge.await_word, pad, offset, signal, sender)


def _words(op: str, input: Tensor, offset: int, val: int, count: int) -> Tensor:
    """Checks the arguments, and returns the part of ``input`` that is to be filled."""
    if input.dim() != 1 or not input.is_contiguous() or input.dtype != torch.uint32:
        problem = "input must be a flat, contiguous uint32 tensor"
    elif offset < 0:
        problem = f"offset must be greater than or equal to 0, not {offset}"
    elif count <= 0:
        problem = f"count must be a positive integer, not {count}"
    elif not 0 <= val < 1 << 32:
        problem = f"val must be in the range of [0, 4294967295] (uint32_t), not {val}"
    elif offset + count > len(input):
        problem = (
            f"offset + count ({offset + count}) exceeded the numel of the input ({len(input)})"
        )
    else:
        return input[offset : offset + count]
    raise InvalidArgumentError(f"{op}: {problem}")


def memset32_(input: Tensor, offset: int, val: int, count: int) -> Tensor:
    _words("memset32_", input, offset, val, count).fill_(val)
    return input


def store_word(word: Tensor, value: int) -> None:
    _C.bridge.fence()  # A peer that sees the value sees what was written before it.
    word.fill_(value)


def stream_write_value32_(input: Tensor, offset: int, val: int) -> Tensor:
    context.call(store_word, _words("stream_write_value32_", input, offset, val, 1), val)
    return input


KERNELS = (
    get_remote_tensors,
    memset32_,
    nvshmem_get,
    nvshmem_put,
    nvshmem_put_with_signal,
    nvshmem_wait_for_signal,
    stream_write_value32_,
)
