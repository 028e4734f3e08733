"""Loads the compiled bridge, and has torch choose it."""

import ctypes
import functools
import threading

import torch

from ..._api.lifecycle import get_backend
from ..._base import _C, compat, cuda, devices
from ..._base.devices import DeviceLike
from ..._base.errors import BackendUnavailableError
from .. import build
from . import compiled_buffers, hooks, methods, no_gpu, refused_ops

BACKEND = "SYMMEM"
_TORCH_BACKENDS = ("CUDA", "NCCL", "NVSHMEM")

_lock = threading.Lock()


def install(device: DeviceLike) -> None:
    kind = devices.or_default(device).type
    with _lock:
        if compat.symmetric_backend(torch.device(kind)) == BACKEND:
            return
        if get_backend(kind) is None:
            raise BackendUnavailableError(
                f'cannot install on "{kind}": no back end can run here; `symmem doctor` says why. '
                + cuda.EMULATE
            )
        choose(kind)


def choose(kind: str) -> None:
    bridge = load()
    bridge.symmem_bridge_register(kind.encode())
    set_backend = compat.SymmetricMemory.set_backend
    try:
        set_backend(BACKEND)
    except RuntimeError:
        raise BackendUnavailableError(
            f'torch has already used symmetric memory, so its allocator for "{kind}" stays '
            f'"{compat.symmetric_backend(torch.device(kind))}"; call symmem.install() for every '
            "device before the first use of torch.distributed._symmetric_memory"
        ) from None
    compiled_buffers.serve(kind)
    methods.replace()
    if kind == "cpu":
        from . import kernels

        kernels.register()
        if not torch.cuda.device_count():
            no_gpu.point_to_emulation()
    else:
        refused_ops.register()
    # Unedited code names its GPU backend. That must neither displace symmem nor fail for want of a
    # GPU; but where torch's own backends serve a GPU, it is still theirs.
    if kind == "cuda" or torch.cuda.device_count() == 0:
        for name in _TORCH_BACKENDS:
            bridge.symmem_bridge_absorb(name.encode())


@functools.cache
def path() -> str:
    return str(build.library(build.BRIDGE))


@functools.cache
def load() -> ctypes.PyDLL:
    """Loads the library and attaches it to ``symmem._C``, which changes nothing in torch yet."""
    try:
        bridge = ctypes.PyDLL(path())
    except OSError as error:
        raise build.cannot_load(build.BRIDGE, error) from None
    bridge.symmem_bridge_attach.restype = ctypes.c_bool
    if not bridge.symmem_bridge_attach(ctypes.c_void_p(_C.bridge.table(hooks))):
        raise BackendUnavailableError("symmem._C is older or newer than its sources; reinstall")
    return bridge
