"""Puts a block's loads, stores and atomics in the terms that the race checker takes."""

import contextlib
import itertools
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from ..._runtime.observers import KernelChecker, Runs, Strong
from . import attempts, needs, polls
from .compat import Addresses, MemoryOp
from .memory import Memory, tags_of

#: Allocations begin on pages, so the addresses of one page are in the same one.
_PAGE_SHIFT = 12
_FEW_WORDS = 32
#: A strong access to this many words is to a tile of data, unless it polls or signals. Flags
#: cost the check far more, since it follows each word's values.
_TILE_OF_FLOATS, _TILE_OF_INTEGERS = 16, 256
_UNLOGGED = contextlib.nullcontext()


def checked(
    checker: KernelChecker,
    memory: Memory,
    operation: MemoryOp,
    pointers: Addresses,
    threads: NDArray[np.bool_] | None,
) -> AbstractContextManager[None]:
    """Logs the operation made inside. ``pointers`` are tagged, and exclude those masked out.
    ``threads`` are the program's active ones, unless all are.
    """
    verb, size, stores = operation.verb, operation.itemsize, operation.stores
    if not pointers.size:
        return _UNLOGGED
    if not operation.order:
        return checker.access(verb, stores, _runs(memory, pointers, size), None)
    is_poll = polls.is_polling()
    purpose = is_poll, needs.thread.condition, attempts.current(threads)
    how = Strong(operation.instruction, operation.order, operation.scope, *purpose)
    tile = _TILE_OF_FLOATS if operation.is_float else _TILE_OF_INTEGERS
    if pointers.size >= tile and not is_poll and not _signals(operation):
        runs = _runs(memory, pointers, size)
        if sum(sum(lengths) for _, lengths in runs) >= tile * size:
            return checker.access(verb, stores, runs, how)
    return checker.atomic(verb, _words(memory, pointers), size, how)


def _signals(operation: MemoryOp) -> bool:
    """Whether it treats words as flags: it asks for order, or writes one integer to them all."""
    written = None if operation.is_float else operation.written
    return operation.asks_for_order or (
        written is not None and bool((written == written.flat[0]).all())
    )


def _runs(memory: Memory, pointers: Addresses, size: int) -> list[Runs]:
    if pointers.size == 1 or (pointers[1:] - pointers[:-1] == size).all():
        return [([memory.real(int(pointers[0]))], [pointers.size * size])]
    runs: list[Runs] = []
    for addresses in _by_allocation(memory, pointers):
        apart = np.diff(addresses) > size
        firsts, lasts = addresses[np.append(True, apart)], addresses[np.append(apart, True)]
        runs.append((firsts.tolist(), (lasts - firsts + np.uint64(size)).tolist()))
    return runs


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
