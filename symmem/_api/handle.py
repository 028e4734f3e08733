"""Rendezvous, and the handle through which a rank reaches its peers' counterparts."""

from collections.abc import Sequence

import torch

from .._base import _C, arguments, compat, dtypes
from .._base.errors import InvalidArgumentError
from .._bootstrap import consensus
from .._runtime.context import context
from .._runtime.groups import GroupLike
from . import tracing, watching
from .tensors import not_symmetric, storage_address

_barrier = watching.watchable(_C.one_sided.barrier)
_put_signal = watching.watchable(_C.one_sided.put_signal)
_wait_signal = watching.watchable(_C.one_sided.wait_signal)


class Handle:
    """One allocation's counterparts in one group. ``rendezvous`` makes it.

    A handle does not keep memory alive, and neither does a raw pointer: keep the tensor. Tensors
    taken from a handle do. Once the allocation is released, methods and pointers raise
    ``StaleHandleError``.

    On CUDA, barriers and signals are queued on the current stream. One that times out there
    stops the device, and a later call raises the error.
    """

    __slots__ = ("__weakref__", "_native")
    __module__ = "symmem"

    def __init__(self, _native: _C.Handle) -> None:
        self._native = _native

    def __repr__(self) -> str:
        state = "" if self.is_valid else ", stale"
        return (
            f"<symmem.Handle rank {self.rank} of {self.world_size}, {self.buffer_size} bytes on "
            f"{self.device} from {self._native.site}{state}>"
        )

    @property
    def is_valid(self) -> bool:
        """Whether the allocation is still active on this rank."""
        return self._native.is_valid

    @property
    def rank(self) -> int:
        """This rank, in the group."""
        return self._native.rank

    @property
    def world_size(self) -> int:
        """The size of the group."""
        return self._native.world_size

    @property
    def device(self) -> torch.device:
        return torch.device(self._native.device)

    @property
    def buffer_size(self) -> int:
        """The whole allocation's size in bytes."""
        return self._native.buffer_size

    @property
    def offset(self) -> int:
        """Bytes from the allocation's start to the view that was passed to ``rendezvous``."""
        return self._native.offset

    @property
    def signal_pad_size(self) -> int:
        return self._native.pad_size

    @property
    def buffer_ptrs(self) -> list[int]:
        """Each counterpart's start; 0 for a peer that only the network reaches."""
        return self._native.buffers

    @property
    def buffer_ptrs_dev(self) -> int:
        """The address of ``buffer_ptrs`` as an array on the device."""
        return self._native.buffers_on_device

    @property
    def signal_pad_ptrs(self) -> list[int]:
        return self._native.pads

    @property
    def signal_pad_ptrs_dev(self) -> int:
        """The address of ``signal_pad_ptrs`` as an array on the device."""
        return self._native.pads_on_device

    @property
    def multicast_ptr(self) -> int:
        """0 if there is none, as on the CPU.

        On a machine with multicast, the first read for a subgroup's ranks is collective over them.
        """
        return self._native.multicast

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        """A view of ``rank``'s counterpart, ``storage_offset`` elements from its start."""
        peer = self._native.to_rank(rank, "rank")
        return self._view(False, peer, sizes, dtype, _in_bytes(storage_offset, dtype))

    def get_remote_tensor(
        self, peer: int, sizes: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        """A view of ``peer``'s counterpart, from ``offset``."""
        if self.offset % dtypes.checked(dtype).itemsize:
            raise InvalidArgumentError(
                f"dtype {dtype} cannot start at the handle's offset, {self.offset}"
            )
        return self._view(False, self._native.to_rank(peer, "peer"), sizes, dtype, self.offset)

    def get_signal_pad(
        self,
        rank: int,
        sizes: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        storage_offset: int = 0,
    ) -> torch.Tensor:
        """A view of ``rank``'s signal pad: by default the rest of it, as ``uint32``."""
        peer = self._native.to_rank(rank, "rank")
        dtype = torch.uint32 if dtype is None else dtype
        offset = _in_bytes(storage_offset, dtype)
        shape = arguments.shape(sizes, dtype, "sizes")
        rest = max(self.signal_pad_size - offset, 0) // dtype.itemsize
        return self._view(True, peer, shape or [rest], dtype, offset)

    def _view(
        self, pad: bool, rank: int, sizes: object, dtype: torch.dtype, offset: int
    ) -> torch.Tensor:
        shape = arguments.shape(sizes, dtype, "sizes")
        return dtypes.restored(self._native.view(pad, rank, shape, dtype, offset), dtype)

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        """Waits for all ranks of the group. A timeout of 0 means the configured one."""
        _barrier(self._native, channel, timeout_ms)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        """Signals ``dst_rank``, once it has taken the previous signal on this channel."""
        _put_signal(self._native, dst_rank, channel, timeout_ms)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        """Takes a signal from ``src_rank``. Its writes before the signal are visible afterwards."""
        _wait_signal(self._native, src_rank, channel, timeout_ms)


def _in_bytes(storage_offset: object, dtype: object) -> int:
    elements = arguments.extent(storage_offset, "storage_offset")
    return arguments.extent(elements * dtypes.checked(dtype).itemsize, "storage_offset")


def rendezvous(tensor: torch.Tensor, group: GroupLike = None) -> Handle:
    """Joins a symmetric tensor, or a view of one, with its counterparts in ``group``.

    Collective the first time for an allocation and a group, local afterwards.
    """
    if not _C.is_plain():
        tracing.refuse_tracing("rendezvous")
    members = _C.resolve_group(group)
    if not isinstance(tensor, torch.Tensor):
        error: Exception = TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    elif (address := storage_address(tensor)) and (
        native := context.rendezvous(
            address, int(tensor.storage_offset()) * tensor.itemsize, members
        )
    ):
        return Handle(native)
    else:
        error = not_symmetric("tensor")
    consensus.refuse(members, "rendezvous", error, context.heaps.timeout())


compat.keep_out_of_graphs(
    tracing.ORDERS_ACCESSES, Handle.barrier, Handle.put_signal, Handle.wait_signal
)
compat.keep_out_of_graphs(
    "symmem's handles reach memory that a compiler cannot see",
    rendezvous,
    Handle.get_buffer,
    Handle.get_remote_tensor,
    Handle.get_signal_pad,
)
