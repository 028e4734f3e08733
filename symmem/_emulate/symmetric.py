"""Symmetric memory on the emulated GPUs, through torch's module and through symmem's own API.

It is all in the CPU's heap. That is local, as torch's default back end is, unless the program
first chooses NVSHMEM or allocates with ``symmem.empty``: both are collective on a GPU.
"""

import contextlib
import dataclasses
import functools
import os
import sys
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._api import tensors
from .._api.handle import Handle
from .._base import _C, devices, imports
from .._base import compat as base
from .._base.errors import PeerTimeoutError, SymmemError
from .._base.settings import Settings
from .._runtime import multicast
from .._runtime import streams as checked
from .._runtime.context import context
from .._torch import bridge
from . import card, compat, deadlocks, memory, patches, placement, streams
from .card import CPU, HOST
from .patches import Function
from .placement import Label

_BACKENDS = ("CUDA", "NCCL", "NVSHMEM")
_POLL_MILLISECONDS = 50


@dataclasses.dataclass
class _State:
    multicast: bool = False
    #: The back end that the program has chosen for torch's module, and whether it has used it.
    backend: str = "CUDA"
    is_used: bool = False
    #: The device of the latest allocation at each address.
    devices: dict[int, int] = dataclasses.field(default_factory=dict)


_state = _State()


@functools.cache
def _install_bridge() -> None:
    """This waits for the first use, since it may have to compile."""
    bridge.install("cpu")


def _open_heap(*, collective: bool) -> None:
    if collective and context.heaps.of(CPU).options is None:
        context.heaps.open_cpu(Settings(strict=True))


def _prepare_for_torch() -> None:
    _install_bridge()
    _state.is_used = True
    _open_heap(collective=_state.backend == "NVSHMEM")


def _placed(tensor: Tensor, index: int) -> Tensor:
    """As on a GPU, ``torch.cuda.memory_allocated`` leaves symmetric memory out."""
    if index != HOST:
        placement.put_label(placement.storage_of(tensor), Label(index), counted=False)
    return tensor


def _allocated(tensor: Tensor, index: int) -> Tensor:
    streams.note_symmetric_memory(index)
    _state.devices[tensors.storage_address(tensor)] = index
    return _placed(tensor, index)


def _index_of(handle: Any) -> int:
    return _state.devices.get(handle.buffer_ptrs[handle.rank], card.current())


def on_the_host() -> AbstractContextManager[None]:
    """Makes calls the host's for the race check, so that they order none of the streams' work.

    In a program whose symmetric memory is all on the CPU, the default stream is the only actor.
    """
    return checked.on(None) if streams.has_symmetric_memory() else contextlib.nullcontext()


def before_operator(name: str, index: int) -> None:
    """Prepares for an operator of ``torch.ops.symm_mem``."""
    _install_bridge()
    if index != HOST and name.startswith("multimem_") and not _state.multicast:
        raise RuntimeError(
            f"{name}: multicast support is required. Pass --multicast to symmem emulate"
        )


# torch's module.


def _empty_strided_p2p(
    usual: Function, size: Any, stride: Any, dtype: Any, device: Any, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if (index := card.index_of(device)) is None:
        return usual(size, stride, dtype, device, *args, **kwargs)
    _prepare_for_torch()
    return _allocated(usual(size, stride, dtype, CPU, *args, **kwargs), index)


def _with_bridge(usual: Function, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    _install_bridge()
    return usual(*args, **kwargs)


def _set_backend(_: Function, name: str) -> None:
    if name not in _BACKENDS:
        raise RuntimeError(f"SymmetricMemory does not find allocation backend {name}")
    if _state.is_used and name != _state.backend:
        raise RuntimeError("Backend can not be changed after use.")
    _state.backend = name


def _get_backend(usual: Function, device: torch.device) -> Any:
    return _state.backend if device.type == "cuda" else usual(device)


def _get_mempool_allocator(_: Function, device: torch.device) -> memory.SymmetricAllocator:
    index = card.gpu(device)
    _prepare_for_torch()
    streams.note_symmetric_memory(index)
    return memory.SymmetricAllocator()


def _has_multicast_support(_: Function, device_type: Any, device_idx: int) -> bool:
    return _state.multicast and device_type == torch.autograd.DeviceType.CUDA


def _waiting(usual: Function, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with streams.explaining_timeouts():
        return usual(*args, **kwargs)


def _native(handle: Any) -> _C.Handle:
    if isinstance(handle, Handle):
        return handle._native
    own = handle.buffer_ptrs[handle.rank]
    native = _C.bridge.handle_behind(own, handle.buffer_ptrs_dev, handle.offset)
    assert native is not None
    return native


def _wait_signal(
    usual: Function, handle: Any, src_rank: int, channel: int = 0, timeout_ms: int = 0
) -> None:
    """Waits in short steps until the signal is there, so that a deadlock can be noticed."""
    __tracebackhide__ = True

    def poll() -> bool:
        try:
            _C.races.await_signal(_native(handle), False, src_rank, channel, _POLL_MILLISECONDS)
        except (SymmemError, TypeError) as error:  # The usual call raises any other in its own way.
            return not isinstance(error, PeerTimeoutError)
        return True

    if timeout_ms == 0:
        what = (
            f"wait_signal(channel {channel}) at {_C.find_site()} had no signal from rank {src_rank}"
        )
        deadlocks.wait_until(poll, lambda: what, is_shared=True)
    _waiting(usual, handle, src_rank, channel, timeout_ms)


def _patch_handle(kind: Any) -> None:
    """torch's handle and symmem's have these members in common."""
    real_device = kind.device.__get__

    def device(handle: Any) -> Any:
        is_real = patches.caller_is_symmem() or not getattr(handle, "is_valid", True)
        return real_device(handle) if is_real else card.device_at(_index_of(handle))

    def multicast_ptr(handle: Any) -> int:
        return 0 if _index_of(handle) == HOST else multicast.address_of(_native(handle))

    kind.device = property(device)
    if _state.multicast:
        kind.multicast_ptr = property(multicast_ptr)
    for name in ("barrier", "put_signal"):
        patches.wrap(kind, name, _waiting)
    patches.wrap(kind, "wait_signal", _wait_signal)


def _choose_portable_paths() -> None:
    """Two of torch's functions have a path through compiled code, and one with the same result."""
    members = vars(sys.modules[compat.SYMMETRIC_MEMORY])
    # The native product is one kernel, which waits for copies that are queued after it.
    compat.replace("gathers_natively", lambda *_: False)
    if get := members.get("get"):  # It is new in torch 2.14, and a plain copy on this back end.
        scope = members | {"get_backend": lambda device: "CUDA"}
        members["get"] = FunctionType(get.__code__, scope, argdefs=get.__defaults__)


def _install_torchs() -> None:
    _state.backend = os.environ.get("TORCH_SYMMMEM", _state.backend)
    compat.replace("nvshmem_is_available", lambda: True)
    kind = base.SymmetricMemory
    patches.wrap(kind, "empty_strided_p2p", _empty_strided_p2p, for_symmem=True)
    patches.wrap(kind, "rendezvous", _with_bridge)
    patches.wrap(kind, "set_backend", _set_backend)
    patches.wrap(kind, "get_backend", _get_backend)
    patches.wrap(kind, "get_mempool_allocator", _get_mempool_allocator)
    patches.wrap(kind, "has_multicast_support", _has_multicast_support)
    _patch_handle(kind)
    imports.after_import(compat.SYMMETRIC_MEMORY, _choose_portable_paths)


# symmem's own API.


def _parse(usual: Function, device: object) -> torch.device:
    card.index_of(usual(device))  # This raises for a GPU that does not exist.
    return CPU


def _index_named(device: Any) -> int:
    """Returns ``HOST`` for a bad argument, which symmem's own checks then refuse on all ranks."""
    try:
        index = card.index_of(torch.get_default_device() if device is None else device)
    except (RuntimeError, TypeError):
        return HOST
    return HOST if index is None else index


def _allocate(usual: Function, sizes: Any, dtype: Any, device: Any, fill: Any = None) -> Tensor:
    __tracebackhide__ = True
    index = _index_named(device)
    _open_heap(collective=index != HOST)
    return _allocated(usual(sizes, dtype, device, fill), index)


def _view(usual: Function, handle: Handle, *args: Any, **kwargs: Any) -> Tensor:
    __tracebackhide__ = True
    return _placed(usual(handle, *args, **kwargs), _index_of(handle))


def _init(usual: Function, device: Any = None, **settings: Any) -> None:
    on_gpu = _index_named(device) != HOST
    usual(device, **settings | ({"strict": True, "early_checks": None} if on_gpu else {}))


def _backend_of(usual: Function, device: Any) -> Any:
    return "NVSHMEM" if _index_named(device) != HOST else usual(device)


def _by_the_host(usual: Function, *args: Any) -> Any:
    __tracebackhide__ = True
    with on_the_host():
        return usual(*args)


def _install_symmems() -> None:
    import symmem

    patches.wrap(devices, "parse", _parse, for_symmem=True)
    for name in ("rendezvous", "collect"):
        patches.wrap(type(context), name, _by_the_host, for_symmem=True)
    patches.wrap(tensors, "allocate", _allocate, for_symmem=True)
    patches.AS_THE_PROGRAM.update({tensors.empty_like.__code__, tensors.free.__code__})
    for name in ("get_buffer", "get_remote_tensor", "get_signal_pad"):
        patches.wrap(Handle, name, _view, for_symmem=True)
    _patch_handle(Handle)
    patches.wrap(symmem.ops, "wait_until", _waiting)
    patches.wrap(symmem, "init", _init)
    patches.wrap(symmem, "get_backend", _backend_of)
    patches.wrap(symmem, "is_nvshmem_available", lambda _: True)


def install(multicast: bool) -> None:
    _state.multicast = multicast
    _install_torchs()
    _install_symmems()
