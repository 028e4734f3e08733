"""A group's CUDA side: whether symmem's kernels serve it, and the NCCL backend for the rest."""

import functools
import threading
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from ..._base import _C, cuda
from ..._base.errors import BackendUnavailableError, OutOfMemoryError
from ..._base.settings import Settings
from ..._bootstrap import consensus
from ..._runtime.context import context
from .communicator import Communicator

_FIRST_CALL = "a group's first call on CUDA"


def _warn_of_nccl(reason: str) -> None:
    message = f'"cuda:symmem" sends all calls to NCCL, since {reason}'
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _nvshmem_runs() -> bool:
    """An earlier world's back end does not count: some ranks may have left it, and others not."""
    gpu = context.nvshmem.running
    return gpu is not None and gpu.is_of_this_world()


class GpuGroup:
    """A group's CUDA state. csrc/torch/backend/gpu_group.hpp uses its public members."""

    def __init__(
        self,
        communicator: Communicator,
        store: dist.Store,
        name: str,
        serves_cpu: bool,
        nccl_options: object,
    ) -> None:
        #: Whether torch sends the backend CPU tensors too.
        self.serves_cpu = serves_cpu
        self.device_type = cuda.TORCH_DEVICE_TYPE
        self._communicator = communicator
        self._store = dist.PrefixStore("nccl", store)
        self._name = name
        self._nccl_options = nccl_options
        self._lock = threading.Lock()
        self._nccl: object | None = None
        #: The native group whose route is known, and whether symmem's kernels serve it.
        self._route: tuple[_C.Group | None, bool] = (None, False)
        self._had_a_kernels_call = False
        #: NCCL's calls take no turn while the kernels do not serve the group. This is the GPU on
        #: which such a call may still be running, and whether a graph can replay one.
        self._nccl_is_ahead_on: int | None = None
        self._nccl_was_captured = False

    def split(self, part: Communicator, store: dist.Store, name: str) -> "GpuGroup":
        """Makes the CUDA side of a group that has been split from this one."""
        return GpuGroup(part, store, name, self.serves_cpu, self._nccl_options)

    def has_a_device(self) -> bool:
        """Whether the group has used a GPU. Ranks must agree, so a call that only NCCL serves,
        such as a send, does not count as a use.
        """
        return _nvshmem_runs() or self._had_a_kernels_call

    def before_cpu_barrier(self) -> None:
        """A barrier comes after the group's earlier calls, even if it does not go to their GPU."""
        if self._nccl_is_ahead_on is not None:
            cuda.synchronize(self._nccl_is_ahead_on)
            self._nccl_is_ahead_on = None

    def served(self, index: int) -> _C.Group | None:
        """Returns the native group if symmem's kernels serve it. All its ranks get one answer.

        The first call in a group of the whole world starts NVSHMEM, on the GPU with this index or
        else the current one. A subgroup cannot.
        """
        self._had_a_kernels_call = True
        communicator = self._communicator
        group = communicator.group()
        if self._route[0] is not group:
            is_the_world = communicator.size == dist.get_world_size()
            if not communicator.on_one_host or not (_nvshmem_runs() or is_the_world):
                return None
            communicator.flush()  # The rounds below must not run into queued collectives.
            started = _nvshmem_runs() or self._start_nvshmem(group, index)
            self._route = group, started and self._connect(group)
        return group if self._route[1] else None

    def _start_nvshmem(self, group: _C.Group, index: int) -> bool:
        """Starts NVSHMEM collectively. If that fails on one rank, all warn and return False."""

        def leave_earlier_world() -> None:
            context.leave_earlier_world()
            if gpu := context.nvshmem.running:
                gpu.check_world()

        timeout = self._communicator.native.timeout
        consensus.gather(group, _FIRST_CALL, leave_earlier_world, timeout)
        try:
            context.open_heap(torch.device(f"cuda:{index}" if index >= 0 else "cuda"), Settings())
        except (BackendUnavailableError, OutOfMemoryError) as error:
            _warn_of_nccl(f"NVSHMEM cannot start: {error}")
            return False
        return True

    def _connect(self, group: _C.Group) -> bool:
        """Collective. Says whether the kernels can serve the group from now on.

        Its ranks must have each other's memory mapped, and the kernels must be able to follow the
        calls that NCCL already has. They cannot follow a replay, or wait during a capture.
        """
        gpu, timeout = context.nvshmem.running, self._communicator.native.timeout
        assert gpu is not None
        if not _C.nvshmem.is_mapped(group, timeout):
            return False
        is_ahead = self._nccl_is_ahead_on is not None
        must_stay = self._nccl_was_captured or (is_ahead and cuda.is_capturing())
        if any(group.gather(_FIRST_CALL, b"NCCL" if must_stay else b"", timeout)):
            _warn_of_nccl(
                "a CUDA graph was captured between this group's first call to NCCL and its first "
                "collective with NVSHMEM running. Make one before the capture."
            )
            return False
        if is_ahead:
            gpu.session.drain(timeout)
            self._nccl_is_ahead_on = None
        return True

    def before_nccl(self, collective: bool, index: int) -> _C.Group | None:
        """Returns the native group in which an NCCL call takes its turn, if kernels serve it."""
        if collective and _nvshmem_runs():
            self.served(index)
        group, is_served = self._route
        if group and is_served and not group.closed:
            return group
        self._nccl_is_ahead_on = index
        self._nccl_was_captured |= cuda.is_capturing()
        return None

    @functools.cached_property
    def side_stream(self) -> object:
        """The stream for asynchronous calls, which only a group that the kernels serve may use."""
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
                    self._nccl_options,
                )
            return self._nccl

    def flush(self) -> None:
        self._communicator.flush()
        group, is_served = self._route
        if group and is_served and not group.closed and (gpu := context.nvshmem.running):
            gpu.session.drain(self._communicator.native.timeout)
            gpu.session.check_faults()

    def shutdown(self) -> None:
        """Waits for the GPU first: peers may read this rank's memory until its own kernels end."""
        try:
            self._communicator.drain()
            self.flush()
        finally:
            self._communicator.shutdown()
