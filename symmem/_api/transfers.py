"""``put`` and ``get``."""

import torch

from .._base import _C, arguments
from .._base.errors import InvalidArgumentError
from .._base.raw import as_bytes
from .._runtime.context import context
from . import gradients, tracing
from .handle import Handle


def put(src: torch.Tensor, hdl: Handle, peer: int, offset: int) -> None:
    if _C.is_plain(src):
        return _transfer(src, hdl, peer, offset, sending=True)
    with tracing.untraced("put"):
        _transfer(src, hdl, peer, offset, sending=True)
    if torch.is_grad_enabled() and src.requires_grad:
        gradients.warn_of_constant("put", _C.find_site() or "")


def get(dst: torch.Tensor, hdl: Handle, peer: int, offset: int) -> None:
    if _C.is_plain(dst):
        return _transfer(dst, hdl, peer, offset, sending=False)
    with tracing.untraced("get"):
        _transfer(dst, hdl, peer, offset, sending=False)
    note_got(dst)


def note_got(dst: torch.Tensor) -> None:
    gradients.refuse_tangents("get", dst)
    if torch.is_grad_enabled():
        gradients.note_overwritten(dst, gradients.Rule.CONSTANT, "get", _C.find_site() or "")


def _transfer(tensor: torch.Tensor, hdl: Handle, peer: int, offset: int, *, sending: bool) -> None:
    peer, start = _target(tensor, "src" if sending else "dst", hdl, peer, offset)
    if hdl.device.type == "cuda":
        _C.nvshmem.transfer(tensor, hdl._native, peer, start, sending)
    else:
        local, remote = as_bytes(tensor), hdl.get_buffer(peer, [tensor.nbytes], torch.uint8, start)
        _copy(*((remote, local) if sending else (local, remote)))
    if not sending:
        _C.bump_version(tensor)
    if context.observers:
        context.note_use(tensor, hdl._native.id)


def _target(
    tensor: torch.Tensor, name: str, hdl: Handle, peer: int, offset: int
) -> tuple[int, int]:
    arguments.tensor(tensor, name)
    if not isinstance(hdl, Handle):
        raise TypeError(f"hdl must be a symmem.Handle, not {type(hdl).__name__}")
    peer = hdl._native.to_rank(peer, "peer")
    plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    if not plain or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError(f"{name} must be a dense, contiguous tensor")
    start = hdl.offset + arguments.extent(offset, "offset") * tensor.itemsize
    if start + tensor.nbytes > hdl.buffer_size:
        raise InvalidArgumentError(
            f"{name} and offset reach bytes {start} to {start + tensor.nbytes}, "
            f"but the buffer has {hdl.buffer_size}"
        )
    return peer, start


def _copy(to: torch.Tensor, source: torch.Tensor) -> None:
    # torch cannot see that two storages share memory, as they do when the peer is this rank.
    overlapping = abs(to.data_ptr() - source.data_ptr()) < to.nbytes
    to.copy_(source.clone() if overlapping else source)
