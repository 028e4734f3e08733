"""Which buffer a tensor's storage is: a symmetric allocation, or a followed ordinary one."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable

import torch

from .._base import _C, compat
from .._runtime.context import context

_ordinary_ids = itertools.count(-1, -1)


class TrackedStorage(weakref.ref[torch.UntypedStorage]):
    """What is known of one storage. torch keeps a storage's Python object while the memory lives,
    so this reference dies with the memory.
    """

    __slots__ = ("borrowed", "id", "key", "nbytes", "unwaited")

    key: int
    #: An allocation's id, or a negative number for an ordinary storage.
    id: int
    nbytes: int
    #: The functional collective that wrote it, until that is waited on.
    unwaited: str | None
    #: Followed only for as long as ``unwaited`` is set.
    borrowed: bool


#: By the ``id`` of the storage object.
tracked: dict[int, TrackedStorage] = {}


@dataclasses.dataclass(frozen=True)
class Place:
    """The buffer that a storage holds."""

    buffer: int
    #: Such as "a peer view of rank 1"; empty for the allocation's own data.
    kind: str


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """``None`` for a sparse, fake or wrapper tensor, which has no memory of its own."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    read = compat.TensorBase.untyped_storage
    try:
        storage: torch.UntypedStorage = read(tensor)
    except (RuntimeError, ValueError):
        return None
    return storage


def place_of(storage: torch.UntypedStorage) -> Place | None:
    """``None`` outside symmetric memory."""
    try:
        address = storage.data_ptr()
    except RuntimeError:
        return None
    if own := _C.locate(address):
        return Place(own.id, "")
    for heap in [] if storage.resizable() else context.heaps.matching():  # A view never is.
        if view := _C.diagnostics.find_view(heap, address):
            allocation, rank, pad = view
            return Place(allocation, f"a {'signal-pad' if pad else 'peer'} view of rank {rank}")
    return None


def identify(storage: torch.UntypedStorage) -> Place | None:
    """As ``place_of``, for a followed ordinary storage too."""
    known = tracked.get(id(storage))
    return Place(known.id, "") if known is not None and known.id < 0 else place_of(storage)


def new_ordinary_id() -> int:
    return next(_ordinary_ids)


def follow(
    storage: torch.UntypedStorage, identity: int, died: Callable[[TrackedStorage], None]
) -> TrackedStorage:
    known = TrackedStorage(storage, died)
    known.key, known.id, known.nbytes = id(storage), identity, storage.nbytes()
    known.unwaited, known.borrowed = None, False
    tracked[known.key] = known
    return known
