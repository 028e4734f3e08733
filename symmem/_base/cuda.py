"""Everything that symmem asks torch about CUDA."""

import functools
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import compat
from .errors import BackendUnavailableError

#: DLPack's number for the kind of device on which the CUDA heap's tensors appear.
DLPACK_DEVICE_TYPE = 2
#: The type of device whose tensors a process group treats as CUDA's.
TORCH_DEVICE_TYPE = "cuda"
#: This ends each error that comes from asking for a GPU where there is none.
EMULATE = "To run code for GPUs without one, use `symmem emulate -- COMMAND`"


def cuda_major() -> int | None:
    """Returns the major version of the CUDA that torch was built for, if any."""
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def problem() -> str | None:
    """Says why torch cannot use a GPU in this process, or ``None`` if it can."""
    if cuda_major() is None:
        return f"torch {torch.__version__} was built without CUDA"
    if compat.cuda_is_in_bad_fork():
        return "CUDA cannot be used in a process that was forked after it had started"
    if not torch.cuda.is_available():
        return "torch finds no GPU: there is no NVIDIA driver, or no device is visible"
    return None


def device_count() -> int:
    return torch.cuda.device_count()


def current_device() -> int:
    """This also starts torch's own CUDA state, which its tensors need."""
    return torch.cuda.current_device()


def hold_context(index: int) -> None:
    """Makes torch open the device, so that its context outlasts symmem's use of it."""
    try:
        torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        raise BackendUnavailableError(f"torch cannot open cuda:{index}: {error}") from None


def current_stream(index: int) -> int:
    return compat.cuda_raw_stream(index)


def is_capturing() -> bool:
    """Whether the current stream is being captured. This works before NVSHMEM has started."""
    return torch.cuda.is_current_stream_capturing()


def synchronize(index: int) -> None:
    """Waits for all of a GPU's streams. A negative index means the current GPU."""
    torch.cuda.synchronize(index if index >= 0 else None)


def is_on(tensor: torch.Tensor, index: int) -> bool:
    return tensor.is_cuda and tensor.get_device() == index


def new_stream(index: int) -> object:
    """Makes a stream of high priority, since peers' kernels spin until this rank's begin."""
    return torch.cuda.Stream(index, priority=-1)


def new_nccl_backend(
    store: dist.Store,
    rank: int,
    world_ranks: list[int],
    name: str,
    timeout: timedelta,
    options: object,
) -> object:
    """This is local, since NCCL connects at its first call. ``options`` is ``pg_options``."""
    if not dist.is_nccl_available():
        raise BackendUnavailableError(
            f"this call is for NCCL, which torch {torch.__version__} lacks"
        )
    backend = compat.NcclBackend
    chosen = options if isinstance(options, backend.Options) else backend.Options()
    compat.set_backend_timeout(chosen, timeout)
    chosen.global_ranks_in_group = world_ranks
    chosen.group_name = name
    return backend(store, rank, len(world_ranks), chosen)


def new_pool(library: str, allocate: str, free: str, device: torch.device) -> object:
    """Makes a ``torch.cuda.MemPool`` over two functions of a library, one tensor per segment."""
    with torch.cuda.device(device):
        return torch.cuda.MemPool(_allocator(library, allocate, free).allocator(), no_split=True)


@functools.cache  # Segments may outlive their pool, and need the allocator in order to be freed.
def _allocator(library: str, allocate: str, free: str) -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(library, allocate, free)


def use_pool(pool: Any, device: torch.device) -> AbstractContextManager[None]:
    return torch.cuda.use_mem_pool(pool, device)
