"""The one-sided calls of ``symmem.ops`` when something is watching them."""

from typing import Any, cast

import torch
from torch import Tensor

from .._base import _C, compat, units
from .._runtime.context import context
from . import gradients, tracing
from .handle import Handle


def run(call: str, *arguments: Any) -> Any:
    """The arguments are those of the native call."""
    with tracing.untraced(call):
        result = context.call(getattr(_C.one_sided, call), *arguments)
    if context.observers:
        context.note_use(
            *(each for each in arguments if isinstance(each, Tensor)),
            *(each._native.id for each in arguments if isinstance(each, Handle)),
        )
    return result


def atomic(call: str, *arguments: Any) -> Tensor:
    return cast(Tensor, run(call, *arguments))


def put(call: str, src: Tensor, hdl: Handle, *arguments: Any) -> None:
    """For ``put`` and ``put_with_signal``."""
    if isinstance(src, Tensor):  # The native call refuses anything else.
        gradients.refuse_to_send(call, src)
    sent = _staging_for(src).copy_(src.detach()) if _must_stage(src, hdl) else src
    run(call, sent, hdl, *arguments)


def get(dst: Tensor, hdl: Handle, *arguments: Any) -> None:
    if _must_stage(dst, hdl):
        run("get", staged := _staging_for(dst), hdl, *arguments)
        dst.data.copy_(staged)
        _C.bump_version(dst)
    else:
        run("get", dst, hdl, *arguments)
    note_got(dst)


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
