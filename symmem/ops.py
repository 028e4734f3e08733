"""Collectives and one-sided copies over symmetric memory, under any process-group backend.

They take contiguous tensors and views. A collective needs no rendezvous, and makes none. Of ``out``
and ``tensor``, at least one is symmetric.

``root`` and ``peer`` are ranks in the group. ``op`` is ``"sum"``,
``"avg"``, ``"prod"``, ``"min"`` or ``"max"``. Collectives give all ranks the same bits, return the
tensor that they wrote, and never touch its signal pad. They are complete on return on the CPU, and
ordered on the current stream on CUDA.
"""

import torch as _torch

from ._api.handle import Handle as _Handle
from ._base import _C
from ._base import arguments as _arguments
from ._base.errors import InvalidArgumentError as _InvalidArgumentError
from ._base.raw import as_bytes as _as_bytes
from ._runtime.context import context as _context
from ._runtime.groups import GroupLike as _GroupLike

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "get", "put", "reduce_scatter"]


_native = _C.collectives


def all_reduce(tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, in place."""
    _native.all_reduce(_context.groups.resolve(group), tensor, op, None)
    if _context.observers:
        _context.note_use(tensor)
    return tensor


def broadcast(tensor: _torch.Tensor, root: int, group: _GroupLike = None) -> _torch.Tensor:
    """Copies the root's ``tensor`` into every rank's."""
    _native.broadcast(_context.groups.resolve(group), tensor, root, None)
    if _context.observers:
        _context.note_use(tensor)
    return tensor


def all_gather(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Fills ``out`` with every rank's ``tensor``, in rank order."""
    _native.all_gather(_context.groups.resolve(group), out, tensor, None)
    if _context.observers:
        _context.note_use(out, tensor)
    return out


def reduce_scatter(
    out: _torch.Tensor, tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None
) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, and gives rank r the r-th of its equal pieces."""
    _native.reduce_scatter(_context.groups.resolve(group), out, tensor, op, None)
    if _context.observers:
        _context.note_use(out, tensor)
    return out


def all_to_all(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Sends the r-th of ``tensor``'s equal pieces to rank r; ``out`` gets one from each rank."""
    _native.all_to_all(_context.groups.resolve(group), out, tensor, None)
    if _context.observers:
        _context.note_use(out, tensor)
    return out


def put(src: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Copies ``src`` into ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``.

    The peer is not told: follow it with a signal or a barrier.
    """
    peer, start = _target(src, "src", hdl, peer, offset)
    if hdl.device.type == "cuda":
        _C.nvshmem.transfer(src, hdl._native, peer, start, True)
    else:
        _copy(hdl.get_buffer(peer, [src.nbytes], _torch.uint8, start), _as_bytes(src))
    if _context.observers:
        _context.note_use(src, hdl._native.id)


def get(dst: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Fills ``dst`` from ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``."""
    peer, start = _target(dst, "dst", hdl, peer, offset)
    if hdl.device.type == "cuda":
        _C.nvshmem.transfer(dst, hdl._native, peer, start, False)
    else:
        _copy(_as_bytes(dst), hdl.get_buffer(peer, [dst.nbytes], _torch.uint8, start))
    if _context.observers:
        _context.note_use(dst, hdl._native.id)


def _target(
    tensor: _torch.Tensor, name: str, hdl: _Handle, peer: int, offset: int
) -> tuple[int, int]:
    _arguments.tensor(tensor, name)
    if not isinstance(hdl, _Handle):
        raise TypeError(f"hdl must be a symmem.Handle, not {type(hdl).__name__}")
    peer = hdl._native.to_rank(peer, "peer")
    plain = tensor.layout is _torch.strided and not (tensor.is_meta or tensor.is_quantized)
    if not plain or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise _InvalidArgumentError(f"{name} must be a dense, contiguous tensor")
    start = hdl.offset + _arguments.extent(offset, "offset") * tensor.itemsize
    if start + tensor.nbytes > hdl.buffer_size:
        raise _InvalidArgumentError(
            f"{name} and offset reach bytes {start} to {start + tensor.nbytes}, "
            f"but the buffer has {hdl.buffer_size}"
        )
    return peer, start


def _copy(to: _torch.Tensor, source: _torch.Tensor) -> None:
    # torch cannot see that two storages share memory, as they do when the peer is this rank.
    overlapping = abs(to.data_ptr() - source.data_ptr()) < to.nbytes
    to.copy_(source.clone() if overlapping else source)
