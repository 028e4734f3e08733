"""An output of a call, as its Work remembers it."""

import weakref

import torch
from torch import Tensor

from ...._base import _C, compat
from ...._base.errors import SymmemError


class Result:
    """An output. It can give it for as long as a tensor or the request's pin keeps its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._storage: weakref.ref[torch.UntypedStorage] | None = None
        self.symmetric = False
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized):
            storage = tensor.untyped_storage()
            self._storage, self._nbytes = weakref.ref(storage), storage.nbytes()
            self._address, self._dtype = tensor.data_ptr(), tensor.dtype
            self._offset, self._shape = int(tensor.storage_offset()), tensor.shape
            self._strides = tensor.stride()
            self._flags = tensor.is_neg(), tensor.is_conj()
            self.symmetric = _C.engine.is_symmetric(self._address or storage.data_ptr())

    def find(self) -> Tensor | None:
        if (tensor := self._tensor()) is not None:
            return tensor
        storage = self._storage() if self._storage else None
        if storage is None or storage.nbytes() < self._nbytes:  # FSDP frees by resizing.
            return None
        return self._view_of(storage, self._offset)

    def recall(self, request: _C.engine.Work | None) -> Tensor:
        """Once the request has ended."""
        if (found := self.find()) is not None:
            return found
        if self.symmetric and request:
            storage = torch.empty_strided(
                self._shape, self._strides, dtype=self._dtype, device="cpu"
            ).untyped_storage()
            nbytes = storage.nbytes()
            if not nbytes or request.copy_pinned(storage.data_ptr(), self._address, nbytes):
                return self._view_of(storage, 0)
        raise SymmemError(
            "the result has been freed, since a Work keeps no tensor alive after wait(); "
            "keep the tensor, or call get_future() before wait()"
        )

    def _view_of(self, storage: torch.UntypedStorage, offset: int) -> Tensor:
        view = torch.empty(0, dtype=self._dtype, device="cpu")
        view.set_(storage, offset, self._shape, self._strides)
        negated, conjugated = self._flags
        view = view.conj() if conjugated else view
        return compat.negated_view(view) if negated else view
