"""Tells whether peers can reach a tensor's memory without a call on this rank."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._base import _C, compat
from .._runtime.context import context


def _storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    """Yields the storages of the tensors among the values, also inside lists and subclasses."""
    for value in values:
        if isinstance(value, list):
            yield from _storages(value)
        elif not isinstance(value, Tensor):
            continue
        elif hasattr(value, "__tensor_flatten__"):
            yield from _storages(compat.inner_tensors(value))
        else:
            try:
                storage = value.untyped_storage()
                if storage.device.type == "meta":  # A fake tensor's storage is "meta" too.
                    continue
                storage.data_ptr()
            except RuntimeError:  # The tensor has no memory of its own, as when it is sparse.
                continue
            yield storage


def _is_joined(address: int) -> bool:
    """Whether an address is in an allocation that has had a rendezvous, or in its counterpart."""
    return any(_C.diagnostics.find_view(heap, address) for heap in context.heaps.matching())


def any_is_shared(values: Iterable[object]) -> bool:
    """Whether any value is a peer view, or a symmetric tensor that has had a rendezvous."""
    for storage in _storages(values):
        address = storage.data_ptr()
        # No peer view can be resized, which spares most tensors the search.
        if (not storage.resizable() or _C.locate(address)) and _is_joined(address):
            return True
    return False


def any_is_peer_view(values: Iterable[object]) -> bool:
    addresses = (each.data_ptr() for each in _storages(values))
    return any(_is_joined(each) and not _C.locate(each) for each in addresses)


def any_overlap(values: Iterable[object]) -> bool:
    """Whether two storages have memory in common, as a tensor and a handle's view of it have."""
    storages = {id(each): each for each in _storages(values) if each.nbytes()}
    spans = sorted((each.data_ptr(), each.nbytes()) for each in storages.values())
    return any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans))


def process_has_tensors() -> bool:
    """Whether any allocation is active. A program with none is spared any further search."""
    return any(heap.active_allocations() for heap in context.heaps.matching())


def process_shares_memory() -> bool:
    heaps = context.heaps.matching()
    return any(_is_joined(each.address) for heap in heaps for each in heap.snapshot())
