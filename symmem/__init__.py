"""Symmetric tensors for PyTorch that free themselves safely, and can prove it."""

from . import _bridge, _diagnostics, _distributed, ops, testing  # noqa: F401
from ._accounting import (
    AllocationRecord,
    MemoryStats,
    active_allocations,
    memory_stats,
    num_active_allocations,
    reset_peak_memory_stats,
)
from ._bridge import *  # noqa: F403
from ._diagnostics import *  # noqa: F403
from ._errors import (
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
from ._handle import Handle, rendezvous
from ._pool import MemPool, use_mem_pool
from ._runtime import (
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
from ._tensors import empty, empty_like, free, full, is_symm_mem_tensor, zeros
from .ops import get

__version__ = "0.1.0"

__all__ = [
    "AllocationRecord",
    "AsymmetryError",
    "BackendUnavailableError",
    "Handle",
    "InUseError",
    "InvalidArgumentError",
    "MemPool",
    "MemoryStats",
    "OutOfMemoryError",
    "PeerLostError",
    "PeerTimeoutError",
    "StaleHandleError",
    "SymmemError",
    "active_allocations",
    "collect",
    "empty",
    "empty_like",
    "enable_symm_mem_for_group",
    "finalize",
    "free",
    "full",
    "get",
    "get_backend",
    "get_signal_pad_size",
    "init",
    "is_nvshmem_available",
    "is_symm_mem_tensor",
    "memory_stats",
    "num_active_allocations",
    "ops",
    "rendezvous",
    "reset_peak_memory_stats",
    "set_backend",
    "set_signal_pad_size",
    "testing",
    "use_mem_pool",
    "zeros",
]
__all__ += _bridge.__all__
__all__ += _diagnostics.__all__
