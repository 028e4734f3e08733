"""Puts a block's loads, stores and atomics in the terms that the race checker takes."""

import contextlib
import itertools
from contextlib import AbstractContextManager

import numpy as np

from ..._runtime.observers import KernelChecker, Strong
from . import polls
from .compat import Addresses, MemoryOp
from .memory import Memory, tags_of

#: Allocations begin on pages, so the addresses of one page are in the same one.
_PAGE_SHIFT = 12
_FEW_WORDS = 32
_UNLOGGED = contextlib.nullcontext()


def checked(
    checker: KernelChecker, memory: Memory, operation: MemoryOp, pointers: Addresses
) -> AbstractContextManager[None]:
    """Logs the operation made inside. ``pointers`` are tagged, and exclude those masked out."""
    verb, size, stores = operation.verb, operation.itemsize, operation.stores
    if not pointers.size:
        return _UNLOGGED
    if operation.order:
        how = Strong(operation.instruction, operation.order, operation.scope, polls.is_polling())
        return checker.atomic(verb, _words(memory, pointers), size, how)
    if pointers.size == 1 or (pointers[1:] - pointers[:-1] == size).all():
        checker.access(verb, stores, [memory.real(int(pointers[0]))], [pointers.size * size])
        return _UNLOGGED
    for addresses in _by_allocation(memory, pointers):
        apart = np.diff(addresses) > size
        firsts, lasts = addresses[np.append(True, apart)], addresses[np.append(apart, True)]
        lengths = lasts - firsts + np.uint64(size)
        checker.access(verb, stores, firsts.tolist(), lengths.tolist())
    return _UNLOGGED


def _words(memory: Memory, pointers: Addresses) -> list[list[int]]:
    """Like ``_by_allocation``. Most atomics have few words, and for those NumPy is too slow."""
    if pointers.size > _FEW_WORDS:
        return [each.tolist() for each in _by_allocation(memory, pointers)]
    addresses = sorted(set(map(memory.real, pointers.tolist())))
    return [list(page) for _, page in itertools.groupby(addresses, lambda at: at >> _PAGE_SHIFT)]


def _by_allocation(memory: Memory, pointers: Addresses) -> list[Addresses]:
    """Each allocation's real addresses, ascending and without repeats."""
    pointers = np.unique(pointers)
    tags = tags_of(pointers)
    owners = np.where(tags != 0, ~tags, pointers >> np.uint64(_PAGE_SHIFT))
    return np.split(memory.to_real(pointers), np.flatnonzero(np.diff(owners)) + 1)
