"""Collectives, one-sided copies, signals and atomics, under any process-group backend.

They take contiguous tensors and views. They are complete on return on the CPU, and ordered on the
current stream on CUDA. ``root`` and ``peer`` are ranks in the group.

A collective needs no rendezvous, and makes none. Of ``out`` and ``tensor``, at least one is
symmetric. A reduction is ``"sum"``, ``"avg"``, ``"prod"``, ``"min"`` or ``"max"``. Collectives give
all ranks the same bits, and never touch a signal pad.

Backward of ``reduce_scatter``, ``all_to_all`` and ``all_to_all_v`` is the reverse communication.
The collectives that give all ranks one result must be told what the ranks do with it:
``grad="sum"`` if each has a loss of its own, and ``grad="replicated"`` if all compute the same one.
Otherwise a gradient that reaches a call raises, as it does for ``"prod"``, ``"min"`` and ``"max"``.

A ``word`` is a one-element view of a symmetric tensor of 32- or 64-bit integers, which has had its
rendezvous in the group. A ``flag`` is a 64-bit word. A call acts on its counterpart on ``peer``,
which may be this rank. What the caller wrote before is visible to whoever sees the call's effect.
"""

from datetime import timedelta as _timedelta

import torch as _torch

from ._api import collectives as _collectives
from ._api import one_sided as _one_sided
from ._api import tracing as _tracing
from ._api.gradients import Grad as _Grad
from ._api.handle import Handle as _Handle
from ._base import compat as _compat
from ._runtime.groups import GroupLike as _GroupLike

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "atomic_compare_swap",
    "atomic_fetch_add",
    "atomic_swap",
    "broadcast",
    "get",
    "put",
    "put_with_signal",
    "reduce_scatter",
    "signal",
    "wait_until",
]


def all_reduce(
    tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None, *, grad: _Grad = None
) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, in place."""
    _collectives.run("all_reduce", group, grad, tensor, op)
    return tensor


def broadcast(
    tensor: _torch.Tensor, root: int, group: _GroupLike = None, *, grad: _Grad = None
) -> _torch.Tensor:
    """Copies the root's ``tensor`` into every rank's."""
    _collectives.run("broadcast", group, grad, tensor, root)
    return tensor


def all_gather(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None, *, grad: _Grad = None
) -> _torch.Tensor:
    """Fills ``out`` with every rank's ``tensor``, in rank order."""
    _collectives.run("all_gather", group, grad, out, tensor)
    return out


def reduce_scatter(
    out: _torch.Tensor, tensor: _torch.Tensor, op: str = "sum", group: _GroupLike = None
) -> _torch.Tensor:
    """Reduces ``tensor`` over all ranks, and gives rank r the r-th of its equal pieces."""
    _collectives.run("reduce_scatter", group, None, out, tensor, op)
    return out


def all_to_all(
    out: _torch.Tensor, tensor: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Sends the r-th of ``tensor``'s equal pieces to rank r; ``out`` gets one from each rank."""
    _collectives.run("all_to_all", group, None, out, tensor)
    return out


def all_to_all_v(
    out: _torch.Tensor, tensor: _torch.Tensor, splits: _torch.Tensor, group: _GroupLike = None
) -> _torch.Tensor:
    """Sends ``splits[r]`` rows of ``tensor`` to rank r, and returns the rows received from each.

    ``splits`` and the result are int64 tensors on the same device. Rows are taken from the start of
    ``tensor`` and fill ``out`` from its start, both in rank order; either may have rows to spare,
    which are left alone. If a rank's ``out`` is too small, nothing is written and all ranks raise:
    on CUDA, where the counts never visit the host, the device stops and a later call raises.
    """
    received: _torch.Tensor = _collectives.run("all_to_all_v", group, None, out, tensor, splits)
    return received


def put(src: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Copies ``src`` into ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``.

    The peer is not told: follow it with a signal or a barrier.
    """
    _one_sided.put(src, hdl, peer, offset)


def get(dst: _torch.Tensor, hdl: _Handle, peer: int, offset: int = 0) -> None:
    """Fills ``dst`` from ``peer``'s counterpart, ``offset`` elements after ``hdl.offset``."""
    _one_sided.get(dst, hdl, peer, offset)


def signal(
    flag: _torch.Tensor, value: int, peer: int, op: str = "set", group: _GroupLike = None
) -> None:
    """Sets ``peer``'s flag to ``value``, or with ``op="add"`` adds to it. Never waits."""
    _one_sided.signal(flag, value, peer, op, group)


def put_with_signal(
    src: _torch.Tensor,
    hdl: _Handle,
    peer: int,
    flag: _torch.Tensor,
    value: int,
    *,
    offset: int = 0,
    op: str = "set",
) -> None:
    """``put``, then ``signal`` in the handle's group. The data arrives first."""
    _one_sided.put_with_signal(src, hdl, peer, flag, value, offset, op)


def wait_until(
    flag: _torch.Tensor, cmp: str, value: int, timeout: float | str | _timedelta | None = None
) -> None:
    """Waits until this rank's own flag compares so with ``value``, as in ``flag >= value``.

    ``cmp`` is ``"=="``, ``"!="``, ``"<"``, ``"<="``, ``">"`` or ``">="``. ``timeout`` is in
    seconds, and by default the configured one. On the CPU a timeout spoils nothing. On CUDA it
    stops the device, and a later call raises it.
    """
    seconds = None if timeout is None else _one_sided.seconds(timeout)
    _one_sided.wait_until(flag, cmp, value, seconds)


def atomic_fetch_add(
    word: _torch.Tensor, value: int, peer: int, group: _GroupLike = None
) -> _torch.Tensor:
    """Adds ``value`` to ``peer``'s word, which wraps around, and returns the old value."""
    return _one_sided.atomic_fetch_add(word, value, peer, group)


def atomic_swap(
    word: _torch.Tensor, value: int, peer: int, group: _GroupLike = None
) -> _torch.Tensor:
    """Sets ``peer``'s word to ``value``, and returns the old value."""
    return _one_sided.atomic_swap(word, value, peer, group)


def atomic_compare_swap(
    word: _torch.Tensor, expected: int, value: int, peer: int, group: _GroupLike = None
) -> _torch.Tensor:
    """Sets ``peer``'s word to ``value`` if it is ``expected``, and returns the old value."""
    return _one_sided.atomic_compare_swap(word, expected, value, peer, group)


# After a graph break, Dynamo would otherwise trace them anew as functions of their own.
_compat.hide_from_compiler(
    all_gather, all_reduce, all_to_all, all_to_all_v, broadcast, reduce_scatter
)
_compat.keep_out_of_graphs(
    _tracing.ORDERS_ACCESSES,
    *(put, get, signal, put_with_signal, wait_until),
    *(atomic_fetch_add, atomic_swap, atomic_compare_swap),
)
