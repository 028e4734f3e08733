"""Symmetric tensors for PyTorch that free themselves safely, and can prove it."""

from . import _startup, ops, testing
from ._api.handle import Handle, rendezvous
from ._api.lifecycle import (
    collect,
    enable_symm_mem_for_group,
    finalize,
    get_backend,
    get_signal_pad_size,
    init,
    is_nvshmem_available,
    set_backend,
    set_signal_pad_size,
)
from ._api.pool import MemPool
from ._api.statistics import (
    MemoryStats,
    active_allocations,
    memory_stats,
    num_active_allocations,
    reset_peak_memory_stats,
)
from ._api.tensors import empty, empty_like, free, full, is_symm_mem_tensor, zeros
from ._base.errors import (
    AsymmetryError,
    BackendUnavailableError,
    InUseError,
    InvalidArgumentError,
    OutOfMemoryError,
    PeerLostError,
    PeerTimeoutError,
    StaleHandleError,
    SymmemError,
)
from ._leaks.explanations import explain
from ._leaks.stacks import capture_stacks
from ._runtime.accounting import AllocationRecord
from ._torch import exports as _exports  # noqa: F401  (it notes exports to NumPy and DLPack)
from ._torch import lending as _lending  # noqa: F401  (it registers with multiprocessing)
from ._torch import operators as _operators  # noqa: F401  (it defines torch.ops.symmem)
from ._torch import process_group as _process_group  # noqa: F401  (it registers the backend)
from ._torch.bridge import install
from ._torch.capture import use_mem_pool
from ._traces.phases import PeakMemory, report_peak_memory
from ._traces.recording import IdleBuffer, Trace, record
from .ops import get

__version__ = "0.1.0"

__all__ = [
    "AllocationRecord",
    "AsymmetryError",
    "BackendUnavailableError",
    "Handle",
    "IdleBuffer",
    "InUseError",
    "InvalidArgumentError",
    "MemPool",
    "MemoryStats",
    "OutOfMemoryError",
    "PeakMemory",
    "PeerLostError",
    "PeerTimeoutError",
    "StaleHandleError",
    "SymmemError",
    "Trace",
    "active_allocations",
    "capture_stacks",
    "collect",
    "empty",
    "empty_like",
    "enable_symm_mem_for_group",
    "explain",
    "finalize",
    "free",
    "full",
    "get",
    "get_backend",
    "get_signal_pad_size",
    "init",
    "install",
    "is_nvshmem_available",
    "is_symm_mem_tensor",
    "memory_stats",
    "num_active_allocations",
    "ops",
    "record",
    "rendezvous",
    "report_peak_memory",
    "reset_peak_memory_stats",
    "set_backend",
    "set_signal_pad_size",
    "testing",
    "use_mem_pool",
    "zeros",
]

_startup.obey_supervisors()
