"""Sends symmetric CPU tensors through ``multiprocessing`` where they are. Importing registers it.

torch's own way would move the sender's tensor into other shared memory, away from its peers.
"""

import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from .._api.tensors import storage_address
from .._base import _C
from .._base.errors import InvalidArgumentError
from .._bootstrap import loans
from .._runtime.context import Service, context


class _Loans(Service):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lender: loans.Lender | None = None
        #: Not the heap's own, so that loans outlast ``finalize`` and may come from this process.
        self._borrower: _C.Endpoint | None = None
        #: By address.
        self.borrowed: weakref.WeakValueDictionary[int, _C.Loan] = weakref.WeakValueDictionary()

    def lender(self) -> loans.Lender:
        with self._lock:
            if self._lender is None:
                self._lender = loans.Lender(
                    context.neighbourhood.endpoint(), context.heaps.timeout()
                )
            return self._lender

    def borrow(self, ticket: loans.Ticket) -> torch.UntypedStorage:
        with self._lock:
            endpoint = self._borrower = self._borrower or _C.Endpoint()
        loan = loans.borrow(endpoint, ticket)
        storage = torch.frombuffer(loan, dtype=torch.uint8).untyped_storage()
        self.borrowed[storage.data_ptr()] = loan
        return storage

    def finalize(self) -> None:
        with self._lock:
            if self._lender:
                self._lender.close()
            self._lender = self._borrower = None

    def disown(self) -> None:
        if self._lender:
            self._lender.disown()


def _rebuild(ticket: loans.Ticket) -> torch.UntypedStorage:
    return context.service(_Loans).borrow(ticket)


def _own_allocation(address: int) -> _C.Snapshot | None:
    """``None`` for ordinary memory. Raises for symmetric memory that cannot be sent."""
    allocation, heaps = _C.locate(address), context.heaps.matching()
    why = None
    if allocation is None:
        borrowed = address in context.service(_Loans).borrowed
        if borrowed or any(_C.diagnostics.find_view(heap, address) for heap in heaps):
            why = "only its owner can send symmetric memory, and no signal pad"
    elif any(
        (options := heap.options) and options.collective and _C.nvshmem.contains(heap, address)
        for heap in heaps
    ):
        why = "on CUDA, and with strict, only ranks can share symmetric memory"
    if why:
        raise InvalidArgumentError(
            f"cannot send this tensor to another process: {why}; send a clone"
        )
    return allocation


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "cpu" and storage.nbytes():
        address = storage.data_ptr()
        if allocation := _own_allocation(address):
            ticket = context.service(_Loans).lender().offer(allocation, address, storage.nbytes())
            return _rebuild, (ticket,)
    return reductions.reduce_storage(storage)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch shares a CUDA tensor without pickling its storage."""
    if tensor.is_cuda:
        _own_allocation(storage_address(tensor))
    return reductions.reduce_tensor(tensor)


ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
