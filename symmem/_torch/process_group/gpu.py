"""A group's CUDA side: whether symmem's kernels serve it, and the NCCL backend for the rest."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..._base import _C, cuda
from ..._base.settings import Settings
from ..._runtime.context import context
from .communicator import Communicator


@dataclass(frozen=True)
class Recipe:
    """What a group has in common with those that are split from it."""

    cpu_backend_over: Callable[[Communicator], object]
    #: Whether torch sends it CPU tensors too.
    serves_cpu: bool
    nccl_options: object


class GpuGroup:
    """csrc/torch/gpu_backend/backend.hpp uses its public members."""

    def __init__(
        self,
        communicator: Communicator,
        store: dist.Store,
        name: str,
        recipe: Recipe,
    ) -> None:
        #: The backend for CPU tensors.
        self.cpu = recipe.cpu_backend_over(communicator)
        self.serves_cpu = recipe.serves_cpu
        self.device_type = cuda.TORCH_DEVICE_TYPE
        self._communicator = communicator
        self._store = dist.PrefixStore("nccl", store)
        self._name = name
        self._recipe = recipe
        self._lock = threading.Lock()
        self._nccl: object | None = None
        #: The native group whose route is known, and whether that is mapped.
        self._route: tuple[_C.Group | None, bool] = (None, False)

    def split(
        self, store: dist.Store, ranks: list[int], timeout: float, name: str
    ) -> "GpuGroup | None":
        part = self._communicator.split(store, ranks, timeout)
        return None if part is None else GpuGroup(part, store, name, self._recipe)

    @property
    def has_a_device(self) -> bool:
        return context.nvshmem.running is not None or self._nccl is not None

    def served(self, index: int) -> _C.Group | None:
        """The native group, if the kernels serve it. All its ranks get the same answer.

        The first call in a group of the whole world starts NVSHMEM, on the GPU with this index or
        else the current one. A subgroup cannot.
        """
        communicator = self._communicator
        group = communicator.group()
        if self._route[0] is not group:
            if not communicator.on_one_host:
                return None
            context.leave_earlier_world()
            if context.nvshmem.running is None:
                if communicator.size != dist.get_world_size():
                    return None
                context.open_heap(
                    torch.device(f"cuda:{index}" if index >= 0 else "cuda"), Settings()
                )
            communicator.flush()  # Its rounds must not run into those of queued collectives.
            self._route = group, _C.nvshmem.is_mapped(group, communicator.native.timeout)
        return group if self._route[1] else None

    @functools.cached_property
    def side_stream(self) -> object:
        """For asynchronous calls. Only a group that is served may ask."""
        assert context.nvshmem.running is not None
        return cuda.new_stream(context.nvshmem.running.index)

    def nccl(self) -> object:
        communicator = self._communicator
        with self._lock:
            if self._nccl is None:
                self._nccl = cuda.new_nccl_backend(
                    self._store,
                    communicator.rank,
                    communicator.world_ranks,
                    self._name,
                    timedelta(seconds=communicator.native.timeout),
                    self._recipe.nccl_options,
                )
            return self._nccl

    def flush(self) -> None:
        self._communicator.flush()
        group, mapped = self._route
        if group and mapped and not group.closed and (gpu := context.nvshmem.running):
            gpu.session.drain(self._communicator.native.timeout)
            gpu.session.check_faults()

    def shutdown(self) -> None:
        """Peers' kernels may be reading this rank's memory until its own have ended."""
        try:
            self._communicator.drain()
            self.flush()
        finally:
            self._communicator.shutdown()
