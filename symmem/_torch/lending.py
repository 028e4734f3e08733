"""Sends symmetric CPU tensors through ``multiprocessing`` where they are. Importing registers it.

torch's own way would move the sender's tensor into other shared memory, away from its peers.
"""

import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info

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
        #: With their addresses. One block may be borrowed several times.
        self._borrowed: weakref.WeakKeyDictionary[_C.Loan, int] = weakref.WeakKeyDictionary()
        self._inherited: list[range] | None = None if context.forked else []

    def is_anothers(self, address: int) -> bool:
        """Whether it is memory that this process has borrowed, or inherited from a fork."""
        with self._lock:
            if address in self._borrowed.values():
                return True
            # What was inherited is there from the start, but the list may have more that has gone.
            if self._inherited is None or any(address in each for each in self._inherited):
                self._inherited = _mapped_heaps()
            return any(address in each for each in self._inherited)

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
        with self._lock:
            self._borrowed[loan] = storage.data_ptr()
        return storage

    def finalize(self) -> None:
        with self._lock:
            if self._lender:
                self._lender.close()
            self._lender = self._borrower = None

    def disown(self) -> None:
        if self._lender:
            self._lender.disown()


def _mapped_heaps() -> list[range]:
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if b"/memfd:symmem-heap" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _rebuild(ticket: loans.Ticket) -> torch.UntypedStorage:
    return context.service(_Loans).borrow(ticket)


def _why_unsendable(address: int) -> str | None:
    heaps = context.heaps.matching()
    if _C.locate(address) is None:
        viewed = any(_C.diagnostics.find_view(heap, address) for heap in heaps)
        if viewed or context.service(_Loans).is_anothers(address):
            return "only its owner can send symmetric memory, and no signal pad"
    elif any(
        (options := heap.options) and options.collective and _C.nvshmem.contains(heap, address)
        for heap in heaps
    ):
        return "on CUDA, and with strict, only ranks can share symmetric memory"
    return None


def _check_sendable(address: int) -> None:
    if why := _why_unsendable(address):
        raise InvalidArgumentError(
            f"cannot send this tensor to another process: {why}; send a clone"
        )


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "cpu" and storage.nbytes():
        address = storage.data_ptr()
        _check_sendable(address)
        if allocation := _C.locate(address):
            ticket = context.service(_Loans).lender().offer(allocation, address, storage.nbytes())
            return _rebuild, (ticket,)
    return reductions.reduce_storage(storage)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.is_cuda:  # torch shares it without pickling its storage.
        _check_sendable(storage_address(tensor))
    elif get_worker_info() and _why_unsendable(storage_address(tensor)):
        # A DataLoader's sample is a value, and an error here would leave the loader waiting.
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return reductions.reduce_tensor(tensor)


ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
