"""The symmetric buffers of Inductor's code.

Inductor's own line for one names a CUDA device, and an ``alloc_id`` from Python's seeded random
numbers that torch never frees. After ``install`` it calls an operator of ours instead.
"""

import functools
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._api import tensors
from ..._base import _C, compat
from ..._runtime.context import Service, context
from .. import operators

#: The types of device that symmem has been installed on.
_installed: set[str] = set()


class _InductorBuffers(Service):
    """Each line of compiled code keeps its largest buffer, so that it needs only one rendezvous."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._kept: dict[tuple[object, ...], tuple[Tensor, int]] = {}

    def take(self, line: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = line, dtype, device
        with self._lock:
            if key not in self._kept or self._kept[key][0].numel() < count:
                before = _C.set_persistent(True)
                try:
                    made = tensors.allocate([count], dtype, device)
                finally:
                    _C.set_persistent(before)
                self._kept[key] = made, _users(made)
            kept, idle = self._kept[key]
            if _users(kept) == idle:
                return kept.detach()
        return tensors.allocate([count], dtype, device)  # An earlier result still has the kept one.

    def drop_buffers(self) -> None:
        with self._lock:
            self._kept.clear()
        compat.drop_symmetric_workspaces()


def _users(tensor: Tensor) -> int:
    return compat.storage_use_count(tensor.untyped_storage())


def _buffer(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device, line: str
) -> Tensor:
    last = sum((each - 1) * step for each, step in zip(size, stride, strict=True))
    flat = context.service(_InductorBuffers).take(line, last + 1 if all(size) else 0, dtype, device)
    return flat.as_strided(size, stride)


def _write_line(usual: Any, allocation: Any, code: Any) -> None:
    node = allocation.node
    device = node.get_device()
    if device.type not in _installed:
        usual(allocation, code)
        return
    size, stride = map(allocation.wrapper.codegen_shape_tuple, (node.get_size(), node.get_stride()))
    code.writeline(
        f"{node.get_name()} = torch.ops.symmem.compiled_buffer.default({size}, {stride}, "
        f"{node.get_dtype()}, torch.device({device.type!r}), {secrets.token_hex(8)!r})"
    )


def serve(device_type: str) -> None:
    context.service(_InductorBuffers)
    if not _installed:
        operators.define(
            "compiled_buffer",
            "int[] size, int[] stride, ScalarType dtype, Device device, str line",
            _buffer,
            lambda line, **layout: torch.empty_strided(**layout),
        )
        replace = functools.partial(compat.replace_comm_buffer_line, _write_line)
        compat.once_loaded("inductor_codegen", "make_fx", replace)
    _installed.add(device_type)
    # Code that was compiled with and without symmem must not share an entry in torch's caches.
    # The number changes when the same graph must compile to other code.
    torch.compiler.config.cache_key_tag += f"+symmem2-{device_type}"
