"""Tells which buffer a storage is: a symmetric allocation, or a followed ordinary tensor."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable

import torch

from .._base import _C, compat
from .._runtime.accounting import AllocationRecord
from .._runtime.context import context

_ordinary_ids = itertools.count(-1, -1)

_BY_ROW = ("crow_indices", "col_indices", "values")
_BY_COLUMN = ("ccol_indices", "row_indices", "values")
_COMPRESSED = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}

#: A plain tensor, and its storage.
Part = tuple[torch.Tensor, torch.UntypedStorage]


class TrackedStorage(weakref.ref[torch.UntypedStorage]):
    """What is known of one storage. torch keeps a storage's Python object while the memory lives,
    so this reference dies with the memory.
    """

    __slots__ = ("borrowed", "excused", "id", "key", "nbytes", "record", "unwaited")

    key: int
    #: An allocation's id, or a negative number for an ordinary storage.
    id: int
    nbytes: int
    #: The functional collective that wrote it, until that is waited on.
    unwaited: str | None
    #: Whether the storage is followed only for as long as ``unwaited`` is set.
    borrowed: bool
    #: Whether the checks leave it out.
    excused: bool
    #: The storage's description, if no operator showed it to a watcher.
    record: AllocationRecord | None


#: The followed storages, by the ``id`` of the storage object.
tracked: dict[int, TrackedStorage] = {}


@dataclasses.dataclass(slots=True)
class BufferRef:
    """The buffer that a storage holds."""

    buffer: int
    #: Words such as "a peer view of rank 1". They are empty for the allocation's own data.
    kind: str


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Returns ``None`` for a sparse, fake or wrapper tensor, which has no memory of its own."""
    if type(tensor) is not torch.Tensor and compat.dispatches_itself(type(tensor)):
        return None
    read = compat.TensorBase.untyped_storage
    try:
        storage: torch.UntypedStorage = read(tensor)
    except (RuntimeError, ValueError):
        return None
    return storage


def parts_of(tensor: torch.Tensor) -> list[Part]:
    """The tensor itself, or the indices and values of a sparse one. It runs no subclass's code."""
    if (storage := storage_of(tensor)) is not None:
        return [(tensor, storage)]
    inner: list[torch.Tensor] = []
    if not compat.dispatches_itself(type(tensor)):
        indices, values = compat.sparse_indices, compat.sparse_values
        with contextlib.suppress(RuntimeError), torch.no_grad():
            layout = compat.TensorBase.layout.__get__(tensor)
            if layout is torch.sparse_coo:
                inner = [indices(tensor), values(tensor)]
            elif layout in _COMPRESSED:
                inner = [getattr(compat.TensorBase, name)(tensor) for name in _COMPRESSED[layout]]
    return [part for each in inner for part in parts_of(each)]


def all_parts_of(tensor: torch.Tensor) -> list[Part]:
    """Like ``parts_of``, but it also asks a wrapper such as a DTensor for the tensors inside."""
    tensors = [tensor]
    for each in tensors:
        if hasattr(each, "__tensor_flatten__"):
            tensors += compat.inner_tensors(each)
    return [part for each in tensors for part in parts_of(each)]


def shape_and_dtype(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """Reads both without running a subclass's code. A nested tensor is given as flat."""
    base = compat.TensorBase
    is_nested = base.is_nested.__get__(tensor)
    shape = (base.numel(tensor),) if is_nested else tuple(base.size(tensor))
    return shape, base.dtype.__get__(tensor)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Reads ``tensor.grad`` without a subclass's code or torch's warning."""
    base = compat.TensorBase
    try:
        has_one = base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)
        return base.grad.__get__(tensor) if has_one else None
    except RuntimeError:
        return None


def place_of(storage: torch.UntypedStorage) -> BufferRef | None:
    """Finds the allocation that a storage holds, or returns ``None`` outside symmetric memory."""
    try:
        address = storage.data_ptr()
    except RuntimeError:
        return None
    if own := _C.locate(address):
        return BufferRef(own.id, "")
    for heap in [] if storage.resizable() else context.heaps.matching():  # No peer view resizes.
        if view := _C.diagnostics.find_view(heap, address):
            allocation, rank, pad = view
            return BufferRef(allocation, f"a {'signal-pad' if pad else 'peer'} view of rank {rank}")
    return None


def identify(storage: torch.UntypedStorage) -> BufferRef | None:
    """Like ``place_of``, but it finds a followed ordinary storage too."""
    known = tracked.get(id(storage))
    if known is None or known.id > 0:
        return place_of(storage)
    # A storage that is resized while a pool captures becomes symmetric.
    moved = known.nbytes != storage.nbytes() and place_of(storage)
    return moved or BufferRef(known.id, "")


def buffer_of(storage: torch.UntypedStorage) -> int:
    """The id that ``identify`` gives, or 0 for none. It is quicker."""
    known = tracked.get(id(storage))
    if known is not None and known.id < 0 and known.nbytes == storage.nbytes():
        return known.id
    return place.buffer if (place := identify(storage)) else 0


def ordinary_ids() -> set[int]:
    return {known.id for known in tracked.copy().values() if known.id < 0}


def new_ordinary_id() -> int:
    return next(_ordinary_ids)


def follow(
    storage: torch.UntypedStorage, identity: int, died: Callable[[TrackedStorage], None]
) -> TrackedStorage:
    known = TrackedStorage(storage, died)
    known.key, known.id, known.nbytes = id(storage), identity, storage.nbytes()
    known.unwaited = known.record = None
    known.borrowed = known.excused = False
    tracked[known.key] = known
    return known
