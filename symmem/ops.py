"""Collectives and one-sided copies over symmetric memory, under any process-group backend.

They take contiguous tensors and views. A collective needs no rendezvous, and makes none. Of ``out``
and ``tensor``, at least one is symmetric.

``root`` and ``peer`` are ranks in the group. ``op`` is ``"sum"``,
``"avg"``, ``"prod"``, ``"min"`` or ``"max"``. Collectives give all ranks the same bits, return the
tensor that they wrote, and never touch its signal pad. They are complete on return on the CPU, and
ordered on the current stream on CUDA.
"""

import torch as _torch
from torch.compiler import is_dynamo_compiling as _is_compiling

from ._api import collectives as _watched
from ._api import tracing as _tracing
from ._api import transfers as _transfers
from ._api.handle import Handle as _Handle
from ._base import _C
from ._base import compat as _compat
from ._runtime.context import context as _context
from ._runtime.groups import GroupLike as _GroupLike

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "get", "put", "reduce_scatter"]


_native = _C.collectives


def all_reduce(tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, in place."""
    if _is_compiling() or not _native.all_reduce_if_plain(tensor, op, group):
        _watched.run("all_reduce", (tensor,), (op,), group)
    elif _context.observers:
        _context.note_use(tensor)
    return tensor


def broadcast(tensor: _torch.Tensor, root: int, group: _GroupLike = None) -> _torch.Tensor:
    """Copies the root's ``tensor`` into every rank's."""
    if _is_compiling() or not _native.broadcast_if_plain(tensor, root, group):
        _watched.run("broadcast", (tensor,), (root,), group)
    elif _context.observers:
        _context.note_use(tensor)
    return tensor


def all_gather(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Fills ``out`` with every rank's ``tensor``, in rank order."""
    if _is_compiling() or not _native.all_gather_if_plain(out, tensor, group):
        _watched.run("all_gather", (out, tensor), (), group)
    elif _context.observers:
        _context.note_use(out, tensor)
    return out


def reduce_scatter(
    out: _torch.Tensor, tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None
) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, and gives rank r the r-th of its equal pieces."""
    if _is_compiling() or not _native.reduce_scatter_if_plain(out, tensor, op, group):
        _watched.run("reduce_scatter", (out, tensor), (op,), group)
    elif _context.observers:
        _context.note_use(out, tensor)
    return out


def all_to_all(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Sends the r-th of ``tensor``'s equal pieces to rank r; ``out`` gets one from each rank."""
    if _is_compiling() or not _native.all_to_all_if_plain(out, tensor, group):
        _watched.run("all_to_all", (out, tensor), (), group)
    elif _context.observers:
        _context.note_use(out, tensor)
    return out


def put(src: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Copies ``src`` into ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``.

    The peer is not told: follow it with a signal or a barrier.
    """
    _transfers.put(src, hdl, peer, offset)


def get(dst: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Fills ``dst`` from ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``."""
    _transfers.get(dst, hdl, peer, offset)


# After a graph break, Dynamo would otherwise trace them anew as functions of their own.
_compat.hide_from_compiler(all_gather, all_reduce, all_to_all, broadcast, reduce_scatter)
_compat.keep_out_of_graphs(_tracing.ORDERS_ACCESSES, put, get)
