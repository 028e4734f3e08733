"""The one-sided calls of ``symmem.ops``, with what they do in Python when they are watched."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import _C, compat, units
from . import gradients, watching
from .handle import Handle

_native = _C.one_sided


def _put(native: Callable[..., None], src: Tensor, hdl: Handle, *arguments: Any) -> None:
    if isinstance(src, Tensor):  # The native call refuses anything else.
        gradients.refuse_to_send(native.__name__, src)
    sent = _staging_for(src).copy_(src.detach()) if _must_stage(src, hdl) else src
    watching.run(native, sent, hdl, *arguments, hdl=hdl)


def _get(dst: Tensor, hdl: Handle, *arguments: Any) -> None:
    filled = _staging_for(dst) if _must_stage(dst, hdl) else dst
    watching.run(_native.get, filled, hdl, *arguments, hdl=hdl)
    if filled is not dst:
        dst.data.copy_(filled)
        _C.bump_version(dst)
    note_got(dst)


put = _C.unless_watched(_native.put, functools.partial(_put, _native.put))
put_with_signal = _C.unless_watched(
    _native.put_with_signal, functools.partial(_put, _native.put_with_signal)
)
get = _C.unless_watched(_native.get, _get)
signal = watching.watchable(_native.signal)
wait_until = watching.watchable(_native.wait_until)
atomic_fetch_add = watching.watchable(_native.atomic_fetch_add)
atomic_swap = watching.watchable(_native.atomic_swap)
atomic_compare_swap = watching.watchable(_native.atomic_compare_swap)


def note_got(dst: Tensor) -> None:
    gradients.refuse_tangents("symmem.ops.get", dst)
    gradients.refuse_through(dst, [], "get")


def _must_stage(tensor: object, hdl: object) -> bool:
    """Only torch can copy between the CPU's symmetric memory and an accelerator, or a wrapper."""
    if not (isinstance(tensor, Tensor) and isinstance(hdl, Handle)) or hdl.device.type != "cpu":
        return False
    return compat.dispatches_itself(type(tensor)) or not (tensor.is_cpu or tensor.is_meta)


def _staging_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def seconds(timeout: object) -> float:
    # A plain number would take longer to parse than a short wait lasts.
    if (type(timeout) is float or type(timeout) is int) and 0 < timeout < 1e6:
        return float(timeout)
    return units.parse_seconds(timeout, "timeout")
