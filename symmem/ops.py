"""Collectives and one-sided copies over symmetric memory, under any process-group backend.

They take contiguous tensors and views, and rendezvous when they need to. Of ``out`` and ``tensor``,
at least one is symmetric. ``root`` and ``peer`` are ranks in the group. ``op`` is ``"sum"``,
``"avg"``, ``"prod"``, ``"min"`` or ``"max"``. Collectives give all ranks the same bits, return the
tensor that they wrote, and never touch its signal pad. They are complete on return on the CPU, and
ordered on the current stream on CUDA.
"""

import importlib as _importlib
from typing import Any as _Any

import torch as _torch

from . import _arguments, _uses
from ._C import collectives as _native
from ._errors import InvalidArgumentError as _InvalidArgumentError
from ._groups import GroupLike as _GroupLike
from ._groups import resolve as _resolve
from ._handle import Handle as _Handle

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "get", "put", "reduce_scatter"]


def _cuda() -> _Any:
    """symmem._cuda.ops, whose functions take the same arguments as these, already checked."""
    return _importlib.import_module("symmem._cuda.ops")


def all_reduce(tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, in place."""
    if not _native.all_reduce(_resolve(group), tensor, op, None):
        _cuda().all_reduce(tensor, op.strip().lower(), group)
    if _uses.hooks:
        _uses.note(tensor)
    return tensor


def broadcast(tensor: _torch.Tensor, root: int, group: _GroupLike = None) -> _torch.Tensor:
    """Copies the root's ``tensor`` into every rank's."""
    if not _native.broadcast(_resolve(group), tensor, root, None):
        _cuda().broadcast(tensor, int(root), group)
    if _uses.hooks:
        _uses.note(tensor)
    return tensor


def all_gather(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Fills ``out`` with every rank's ``tensor``, in rank order."""
    if not _native.all_gather(_resolve(group), out, tensor, None):
        _cuda().all_gather(out, tensor, group)
    if _uses.hooks:
        _uses.note(out, tensor)
    return out


def reduce_scatter(
    out: _torch.Tensor, tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None
) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, and gives rank r the r-th of its equal pieces."""
    if not _native.reduce_scatter(_resolve(group), out, tensor, op, None):
        _cuda().reduce_scatter(out, tensor, op.strip().lower(), group)
    if _uses.hooks:
        _uses.note(out, tensor)
    return out


def all_to_all(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Sends the r-th of ``tensor``'s equal pieces to rank r; ``out`` gets one from each rank."""
    if not _native.all_to_all(_resolve(group), out, tensor, None):
        _cuda().all_to_all(out, tensor, group)
    if _uses.hooks:
        _uses.note(out, tensor)
    return out


def put(src: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Copies ``src`` into ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``.

    The peer is not told: follow it with a signal or a barrier.
    """
    peer, start = _target(src, "src", hdl, peer, offset)
    if hdl.device.type == "cuda":
        _cuda().put(src, hdl, peer, start)  # In bytes from the allocation's start.
    else:
        _copy(hdl.get_buffer(peer, [src.nbytes], _torch.uint8, start), _bytes(src))
    if _uses.hooks:
        _uses.note(src, hdl._native.id)


def get(dst: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Fills ``dst`` from ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``."""
    peer, start = _target(dst, "dst", hdl, peer, offset)
    if hdl.device.type == "cuda":
        _cuda().get(dst, hdl, peer, start)  # In bytes from the allocation's start.
    else:
        _copy(_bytes(dst), hdl.get_buffer(peer, [dst.nbytes], _torch.uint8, start))
    if _uses.hooks:
        _uses.note(dst, hdl._native.id)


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


def _bytes(tensor: _torch.Tensor) -> _torch.Tensor:
    return tensor.data.as_strided([tensor.numel()], [1]).view(_torch.uint8)


def _copy(to: _torch.Tensor, source: _torch.Tensor) -> None:
    # torch cannot see that two storages share memory, as they do when the peer is this rank.
    overlapping = abs(to.data_ptr() - source.data_ptr()) < to.nbytes
    to.copy_(source.clone() if overlapping else source)
