"""All that differs between the two devices. The checks themselves never ask which they are on."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist

from ..._backends.nvshmem import libraries
from ..._base import _C, cuda, devices
from ..._runtime.context import context

Step = Callable[[torch.Tensor], object]


class Target(Protocol):
    #: The device of symmetric tensors.
    device: torch.device
    #: Whether symmetric memory reaches other hosts.
    spans_hosts: bool
    #: Whether freed memory goes back to the system before ``finalize``.
    heap_shrinks: bool
    #: A size that shows clearly in ``memory_in_use``.
    visible_bytes: int
    #: Who counts ``memory_in_use``, such as "the kernel", for messages.
    counter: str

    @property
    def plain_device(self) -> torch.device:
        """The device of ordinary tensors."""

    def describe(self) -> dict[str, str]:
        """The device, and the versions of what drives it."""

    def memory_in_use(self) -> int:
        """The bytes in use, by a count that is not symmem's. It may include other ranks' memory."""

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def check_faults(self) -> None:
        """Raises what a kernel has found, if one has stopped the device."""

    def record(self, step: Step, tensor: torch.Tensor) -> Callable[[], object]:
        """Records ``step(tensor)`` as a graph, and returns a function that replays it."""


class Cpu:
    device = plain_device = devices.CPU
    spans_hosts = False
    heap_shrinks = True
    visible_bytes = 4 << 20
    counter = "the kernel"

    def describe(self) -> dict[str, str]:
        return {"device": "cpu"}

    def memory_in_use(self) -> int:
        """Counts the heap files' pages. Unlike /proc/meminfo, other programs do not move that."""
        pages = {}
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:symmem-heap" in os.readlink(descriptor):
                    status = descriptor.stat()
                    pages[status.st_ino] = status.st_blocks
        return 512 * sum(pages.values())

    def synchronize(self) -> None:
        """Calls on the CPU are complete when they return."""

    def check_faults(self) -> None:
        """Calls on the CPU raise their own."""

    def record(self, step: Step, tensor: torch.Tensor) -> Callable[[], object]:
        from torch.fx.experimental.proxy_tensor import make_fx  # It takes seconds to import.

        graph = make_fx(step)(tensor)
        return lambda: graph(tensor)


class Cuda:
    spans_hosts = True
    heap_shrinks = False
    visible_bytes = 128 << 20
    counter = "the driver"

    def __init__(self, local_rank: int) -> None:
        devices.for_allocating("cuda")  # It says why, if there is no GPU.
        self.device = torch.device("cuda", local_rank % cuda.device_count())
        self._select()

    def _select(self) -> None:
        torch.cuda.set_device(self.device)

    @property
    def plain_device(self) -> torch.device:
        return self.device

    def describe(self) -> dict[str, str]:
        facts, driver = _C.nvshmem.DeviceFacts(self.device.index), _C.nvshmem.driver_version()
        described = {
            "device": f"{facts.name} (sm_{facts.capability})",
            "bus": facts.bus,
            "driver": f"{driver // 1000}.{driver % 1000 // 10}",
            "NVSHMEM": libraries.load_nvshmem().version,
        }
        if dist.is_nccl_available():
            described["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return described

    def memory_in_use(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        return total - free

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def check_faults(self) -> None:
        if gpu := context.nvshmem.running:
            gpu.session.check_faults()

    def record(self, step: Step, tensor: torch.Tensor) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which would spoil a capture in the global mode.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step(tensor)
        return graph.replay
