"""Puts a block's loads, stores and atomics in the terms that the race checker takes."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from ..._runtime.observers import KernelChecker
from .compat import Addresses, MemoryOp
from .memory import Memory, tags_of

#: Allocations begin on pages, so the addresses of one page are in the same one.
_PAGE_SHIFT = np.uint64(12)


def checked(
    checker: KernelChecker, memory: Memory, operation: MemoryOp, pointers: Addresses
) -> AbstractContextManager[None]:
    """Logs the operation made inside. ``pointers`` are tagged, and exclude those masked out."""
    verb, size, stores, order, _, _ = operation
    if order:
        words = [each.tolist() for each in _by_allocation(memory, pointers)]
        return checker.atomic(verb, words, size, stores, order)
    for addresses in _by_allocation(memory, pointers):
        apart = np.diff(addresses) > size
        firsts, lasts = addresses[np.append(True, apart)], addresses[np.append(apart, True)]
        lengths = lasts - firsts + np.uint64(size)
        checker.access(verb, stores, firsts.tolist(), lengths.tolist())
    return contextlib.nullcontext()


def _by_allocation(memory: Memory, pointers: Addresses) -> Iterator[Addresses]:
    """Yields each allocation's real addresses, ascending and without repeats."""
    if pointers.size:
        pointers = np.unique(pointers)
        tags = tags_of(pointers)
        owners = np.where(tags != 0, ~tags, pointers >> _PAGE_SHIFT)
        yield from np.split(memory.to_real(pointers), np.flatnonzero(np.diff(owners)) + 1)
