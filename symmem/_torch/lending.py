"""Shares symmetric CPU tensors through ``multiprocessing`` where they are. Importing registers it.

torch's own way, in a message or in ``share_memory_()``, would move the tensor into other shared
memory, away from its peers.
"""

import functools
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info

from .._api.tensors import storage_address
from .._base import _C, compat
from .._base.errors import InvalidArgumentError, SymmemError
from .._bootstrap import loans
from .._runtime.context import Service, context


class _Loans(Service):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lender: loans.Lender | None = None
        #: Borrowing has its own endpoint, so loans outlast ``finalize`` and may come from here too.
        self._borrower: _C.Endpoint | None = None

    def lender(self) -> loans.Lender:
        with self._lock:
            if self._lender is None:
                self._lender = loans.Lender(
                    context.peer_monitor.endpoint(), context.heaps.timeout()
                )
            return self._lender

    def borrow(self, ticket: loans.Ticket) -> torch.UntypedStorage:
        with self._lock:
            endpoint = self._borrower = self._borrower or _C.Endpoint()
        return torch.frombuffer(loans.borrow(endpoint, ticket), dtype=torch.uint8).untyped_storage()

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


def _is_only_for_ranks(address: int) -> bool:
    """Whether an address is in an allocation of a collective heap, or in its counterpart."""
    return any(
        (options := heap.options)
        and options.collective
        and (_C.nvshmem.contains(heap, address) or _C.diagnostics.find_view(heap, address))
        for heap in context.heaps.matching()
    )


def _only_for_ranks() -> InvalidArgumentError:
    return InvalidArgumentError(
        "cannot send this tensor to another process: on CUDA, and with strict, only ranks can "
        "share symmetric memory; send a clone"
    )


def _raise(error: Exception) -> NoReturn:
    try:
        raise error
    finally:
        del error  # This breaks the error's cycle with its traceback, whose frames hold tensors.


def _refusal(error: Exception) -> Any:
    """A ``Queue`` pickles on a thread of its own, where an error would only lose the message. So
    from there the error travels in the tensor's place, and ``get`` raises it.
    """
    if compat.thread_drops_pickling_errors():
        return _raise, (error,)
    try:
        raise error
    finally:
        del error  # As in ``_raise``.


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not (nbytes := storage.nbytes()):
        return reductions.reduce_storage(storage)
    address = storage.data_ptr()
    if _is_only_for_ranks(address):
        return _refusal(_only_for_ranks())
    if not _C.is_in_a_cpu_heap(address):
        return reductions.reduce_storage(storage)
    try:
        lender = context.service(_Loans).lender()
        if allocation := _C.locate(address):
            return _rebuild, (lender.offer(allocation, address, nbytes),)
        return _rebuild, (lender.pass_on(address, nbytes),)
    except (SymmemError, OSError) as error:
        return _refusal(error)


def _is_anothers(address: int) -> bool:
    return _C.is_in_a_cpu_heap(address) and _C.locate(address) is None


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    # torch shares a CUDA tensor without pickling its storage.
    if tensor.is_cuda and _is_only_for_ranks(storage_address(tensor)):
        return _refusal(_only_for_ranks())
    if get_worker_info() and _is_anothers(storage_address(tensor)):
        # A DataLoader's sample is a value. It must not keep a whole data set pending.
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return reductions.reduce_tensor(tensor)


def _is_symmetric(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and _C.is_in_a_cpu_heap(storage.data_ptr())


def _count_as_shared() -> None:
    """Makes symmetric storages count as shared. torch has no hook for a kind other than its own."""
    move, is_torchs = torch.UntypedStorage.share_memory_, torch.UntypedStorage.is_shared

    @functools.wraps(move)
    def share_memory_(self: torch.UntypedStorage, *given: Any, **named: Any) -> Any:
        return self if _is_symmetric(self) else move(self, *given, **named)

    @functools.wraps(is_torchs)
    def is_shared(self: torch.UntypedStorage) -> bool:
        return is_torchs(self) or _is_symmetric(self)

    torch.UntypedStorage.share_memory_ = share_memory_  # type: ignore[method-assign]
    torch.UntypedStorage.is_shared = is_shared  # type: ignore[assignment]


_count_as_shared()
ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
