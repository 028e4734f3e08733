"""The emulated GPUs: how many there are, which is current, and what they say of themselves."""

import contextlib
import dataclasses
import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .._base import cuda, machine
from . import compat, patches

#: The index that stands for the CPU, as in ``Tensor.get_device``.
HOST = -1
_NVLINKS = 18
_MEMORY_OF_AN_H100 = 81_079 << 20

Device = torch.device
CPU = Device("cpu")

#: One device for each GPU.
GPUS: list[torch.device] = []
#: These are called on a thread whose current GPU has been set.
on_change: list[Callable[[], None]] = []


@dataclasses.dataclass(frozen=True)
class Properties:
    """An H100 SXM, with the fields of ``torch.cuda.get_device_properties``."""

    uuid: uuid.UUID
    pci_bus_id: int
    total_memory: int
    name: str = "NVIDIA H100 80GB HBM3"
    gcnArchName: str = "NVIDIA H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65_536
    warp_size: int = 32
    shared_memory_per_block: int = 49_152
    shared_memory_per_block_optin: int = 232_448
    shared_memory_per_multiprocessor: int = 233_472
    L2_cache_size: int = 50 << 20
    clock_rate: int = 1_980_000
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


class _Thread(threading.local):
    current = 0


_thread = _Thread()


def current() -> int:
    return _thread.current


def index_of(device: Any) -> int | None:
    """Reads a ``device`` argument. The result is ``None`` for another type, such as ``meta``."""
    device = _make_device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else None
    index = current() if device.index is None else device.index
    if index >= len(GPUS):
        raise RuntimeError(
            f"CUDA error: invalid device ordinal. symmem emulate has {len(GPUS)} GPUs, so there is "
            f"no cuda:{index}; pass --gpus for more"
        )
    return index


def gpu(device: Any = None) -> int:
    """Reads the ``device`` argument of a function in ``torch.cuda``."""
    if isinstance(device, torch.cuda.device):
        device = device.idx
    index = current() if device is None or device == HOST else index_of(device)
    if index is None or index == HOST:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def device_at(index: int) -> torch.device:
    return CPU if index == HOST else GPUS[index]


def properties(device: Any = None) -> Properties:
    index = gpu(device)
    return Properties(uuid.UUID(int=index + 1), pci_bus_id=index + 1, total_memory=_memory())


@functools.cache
def _memory() -> int:
    """The GPUs share the machine's memory, and programs size their work by what they are told."""
    return min(_MEMORY_OF_AN_H100, machine.usable_memory() // len(GPUS))


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    """A bare index means the accelerator, which a build for the CPU does not have."""
    is_index = len(args) == 1 and type(args[0]) is int
    return Device("cuda", *args) if is_index else Device(*args, **kwargs)


def exchange(index: int) -> int:
    """Makes a GPU current, and returns the one that was. A negative index changes nothing."""
    if index < 0:
        return HOST
    before, _thread.current = current(), gpu(index)
    for callback in on_change:
        callback()
    return before


def _set_device(device: Any) -> None:
    exchange(device if isinstance(device, int) else gpu(device))


@contextlib.contextmanager
def _device_index(index: int | None, /) -> Iterator[None]:
    before = exchange(HOST if index is None else index)
    try:
        yield
    finally:
        exchange(before)


def _links(usual: patches.Function, device_type: Any, connection_type: str) -> Any:
    """Counts the NVLinks between each pair of GPUs, which all go through one switch."""
    if (device_type, connection_type) != (torch.autograd.DeviceType.CUDA, "nvlink"):
        return usual(device_type, connection_type)
    matrix = [[0 if one == other else _NVLINKS for other in GPUS] for one in GPUS]
    return SimpleNamespace(device_type=device_type, connection_type=connection_type, matrix=matrix)


def _hide_real_gpus() -> None:
    """CUDA reads this variable once, when it starts. The program's own value stays as it was."""
    variable = "CUDA_VISIBLE_DEVICES"
    os.putenv(variable, "")
    compat.find("real_gpu_count")()
    if variable in os.environ:
        os.putenv(variable, os.environ[variable])
    else:
        os.unsetenv(variable)


def install(gpus: int) -> None:
    GPUS[:] = [Device("cuda", index) for index in range(gpus)]
    if torch.backends.cuda.is_built():
        _hide_real_gpus()
    else:
        torch.version.cuda = "13.0"
    cuda.problem = lambda: "the GPUs are those of symmem emulate, which are the CPU"
    vars(torch)["device"] = patches.stand_in(Device, _make_device)
    compat.replace("cuda_is_started", True)
    compat.replace("cuda_is_in_bad_fork", lambda: False)
    compat.replace("exchange_device", exchange)
    compat.replace("maybe_exchange_device", patches.twin(exchange))
    compat.replace("accelerator", lambda check=None: Device("cuda"))
    patches.wrap(*compat.place_of("detect_links"), _links)
    patches.export(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: gpus,
        current_device=current,
        set_device=_set_device,
        get_device_properties=properties,
        get_arch_list=lambda: ["sm_90"],
        can_device_access_peer=lambda device, peer_device: gpu(device) != gpu(peer_device),
    )
    patches.export(
        torch.accelerator,
        current_accelerator=lambda check_available=False: Device("cuda"),
        current_device_index=current,
        current_device_idx=current,
        set_device_index=_set_device,
        set_device_idx=_set_device,
        device_index=_device_index,
    )
    # Recurrent layers would otherwise lay their weights out for cuDNN.
    patches.export(torch.backends.cudnn, is_acceptable=lambda tensor: False)
