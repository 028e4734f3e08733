"""Which GPU a tensor is on. Every tensor is really on the CPU, and its storage has a label.

Views, ``.data`` and autograd's saved tensors share their storage, and so their device. A storage
with no label is the host's.

torch's C++ code cannot see labels, so what it makes "on the same device" looks like a tensor for
the host. Such a storage gets a *guess*, which conflicts with no device, and which the first
operator that writes it from a known device replaces.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._base import compat as base
from . import compat
from .card import HOST

_LABEL = "symmem_label"

_is_functorch_wrapper = compat.find("is_functorch_wrapper")
_unwrap_functorch = compat.find("unwrap_functorch")
_real_device = base.TensorBase.device.__get__


@dataclasses.dataclass
class Usage:
    """The bytes of one device's labelled storages."""

    current: int = 0
    peak: int = 0


usage: collections.defaultdict[int, Usage] = collections.defaultdict(Usage)


class Label:
    """One storage's device. It lives as long as the storage, whose bytes it counts."""

    __slots__ = ("_nbytes", "_usage", "index", "is_guess", "is_lifted", "is_pinned")

    def __init__(self, index: int, *, is_guess: bool = False, is_pinned: bool = False) -> None:
        self.index, self.is_guess, self.is_pinned = index, is_guess, is_pinned
        #: Whether torch has made the tensor from Python's values, as for a list of indices.
        self.is_lifted = False
        self._usage, self._nbytes = usage[index], 0

    def count(self, nbytes: int) -> None:
        used = self._usage
        used.current += nbytes - self._nbytes
        used.peak, self._nbytes = max(used.peak, used.current), nbytes

    def __del__(self) -> None:
        self._usage.current -= self._nbytes


UNLABELLED = Label(HOST)


def real_device(tensor: Tensor) -> torch.device:
    with base.without_torch_function():
        return _real_device(tensor)  # type: ignore[no-any-return]


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """Finds the storage that has the tensor's label, if the tensor is really on the CPU."""
    with base.without_torch_function():
        while _is_functorch_wrapper(tensor):
            tensor = _unwrap_functorch(tensor)
        if hasattr(tensor, "__tensor_flatten__"):
            with contextlib.suppress(AttributeError, IndexError):  # It is still being made.
                return storage_of(base.inner_tensors(tensor)[0])
        if _real_device(tensor).type != "cpu" or tensor.is_mkldnn:
            return None
        if tensor.layout not in (torch.strided, torch.jagged):
            with base.without_torch_dispatch(), torch.no_grad():
                tensor = base.sparse_values(tensor) if tensor.is_sparse else tensor.values()
        return base.TensorBase.untyped_storage(tensor)  # type: ignore[no-any-return]


def label_on(storage: torch.UntypedStorage | None) -> Label:
    return getattr(storage, _LABEL, UNLABELLED)


def label_of(tensor: Tensor) -> Label:
    return label_on(storage_of(tensor))


def put_label(storage: torch.UntypedStorage | None, label: Label, *, counted: bool = True) -> None:
    if storage is not None:
        vars(storage).pop(_LABEL, None)
        setattr(storage, _LABEL, label)
        if counted:
            label.count(storage.nbytes())


def place(tensor: Tensor, index: int) -> Tensor:
    storage = storage_of(tensor)
    label = label_on(storage)
    if label.index != index or label.is_guess:
        put_label(storage, Label(index))
    return tensor


def is_on_host(tensor: Tensor) -> bool:
    """Whether the tensor is known to be the host's."""
    storage = storage_of(tensor)
    label = label_on(storage)
    return storage is not None and label.index == HOST and not label.is_guess


class _Thread(threading.local):
    #: The device that the program has named, in the call that is under way.
    target: int | None = None
    #: The device of the latest operator. In a backward pass it is the best guess.
    latest = HOST
    #: Whether torch's code for the CPU is reading values which that for a GPU leaves there.
    checks_on_device = False
    #: Whether ``tensor[key] = number`` is under way. torch makes the number a tensor on the host.
    assigns_a_number = False


thread = _Thread()


@contextlib.contextmanager
def targeting(index: int) -> Iterator[None]:
    """Meanwhile, what this thread's operators make is on that device."""
    before, thread.target = thread.target, index
    try:
        yield
    finally:
        thread.target = before
